"""Reading and converting models: nothing is dropped, invented or overwritten."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import reference, tiny
from support.batches import to_batch, uneven_responses
from support.model_folders import convert_and_verify, edit_json, tensors_in
from support.ranks import RankFailed, build_models, cli, config_from, layout, on_ranks, rank_count, train
from support.runs import assert_same_run
from torch.multiprocessing.reductions import StorageWeakRef

from megatron_easyppo.errors import UserError
from megatron_easyppo.weights.architecture import Architecture
from megatron_easyppo.weights.convert import convert
from megatron_easyppo.weights.folder import ModelFolder
from megatron_easyppo.weights.table import Row

TOOLS = Path(__file__).parents[2] / "tools"


@pytest.fixture
def copy(tmp_path, model):
    return shutil.copytree(model, tmp_path / "copy")


@pytest.mark.parametrize(
    ("family", "tied", "dtype"),
    [
        ("llama", False, torch.bfloat16),
        ("qwen2", False, torch.float32),
        ("qwen3", True, torch.float32),
        ("qwen3_moe", False, torch.bfloat16),
        ("qwen3_5_moe", False, torch.bfloat16),
        ("qwen3_5_text", True, torch.bfloat16),
        ("qwen3_5_moe_text", False, torch.float32),
    ],
)
def test_a_round_trip_returns_every_tensor_and_file(tmp_path, family, tied, dtype):
    source = tiny.make_model(tmp_path / "source", family, tied, dtype=dtype)
    tensors = tensors_in(source)
    routers = {name: tensor.float() + 1e-4 for name, tensor in tensors.items() if name.endswith("mlp.gate.weight")}
    save_file(tensors | routers, source / "model.safetensors", metadata={"format": "pt"})
    (source / "preprocessor_config.json").write_text("{}")
    convert(ModelFolder(source), tmp_path / "megatron")
    convert(ModelFolder(tmp_path / "megatron"), export := tmp_path / "export", shard_bytes=100_000)

    assert len(list(export.glob("*.safetensors"))) > 1
    torch.testing.assert_close(tensors_in(export), tensors_in(source), atol=0, rtol=0)
    built = getattr(transformers, transformers.AutoConfig.from_pretrained(source).architectures[0])
    _, report = built.from_pretrained(export, output_loading_info=True)
    assert not any(report.values()) and (export / "model.safetensors.index.json").exists()
    for path in source.iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            assert (export / path.name).read_bytes() == path.read_bytes()
    assert ModelFolder(export).fingerprint == ModelFolder(source).fingerprint


def trainer_outputs(world, folder, config, checkpoint=None):
    actor, critic = build_models(world, folder, config)
    batch = to_batch(uneven_responses())
    if checkpoint:
        for name, part in {"actor": actor, "critic": critic}.items():
            part.optimizer.restore(checkpoint / name, (saved := ModelFolder(checkpoint).manifest)[name])
            dtypes = {row.key: row.dtype_in(saved["dtype"]) for row in part.network.rows}
            for shard in part.network.shards:  # as an export rounds them
                shard.parameter.data.copy_(shard.parameter.to(dtypes[shard.key]))
    return actor.network.forward(batch, batch.episode_mask())[:, 0], critic.predict_values(batch)[0]


@torch.no_grad()
def transformers_outputs(policy, critic):
    responses = uneven_responses()
    logprobs = [reference.logprobs_and_entropy(policy, response, tiny.TOKENS)[0] for response in responses]
    return torch.cat(logprobs), torch.cat([reference.values_of(critic, response) for response in responses])


def test_a_converted_folder_is_the_same_model_in_any_layout(tmp_path, model):
    subprocess.run([sys.executable, TOOLS / "hf_to_megatron.py", model, tmp_path / "megatron"], check=True)
    config = config_from(layout(tensor=2, pipeline=2))
    outputs = on_ranks(rank_count(config), trainer_outputs, tmp_path / "megatron", config)
    expected = transformers_outputs(reference.load_policy(model), reference.load_critic(model, 0.02))
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=0)


def load_with_megatron(world, folder):
    from megatron.core import dist_checkpointing

    wanted = dist_checkpointing.ShardedTensor.from_rank_offsets("decoder.final_norm.weight", torch.empty(64))
    return dist_checkpointing.load({"norm": wanted}, str(folder))["norm"]


def test_conversion_holds_one_tensor_at_a_time_and_writes_what_megatron_reads(tmp_path, model):
    source, alive = ModelFolder(model), []
    read = source.weights.read

    def watched(key):
        assert sum(not storage.expired() for storage in alive) <= 1
        tensor = read(key)
        alive.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor

    source.weights.read = watched
    convert(source, tmp_path / "megatron")
    assert len(alive) == 18
    loaded = on_ranks(1, load_with_megatron, tmp_path / "megatron/actor")
    assert torch.equal(loaded, tensors_in(model)["model.norm.weight"])


@pytest.mark.parametrize(("family", "tied", "tensor"), [("qwen3", True, 1), ("llama", False, 2)])
def test_exports_of_a_run_give_the_trainers_logprobs_and_values(tmp_path, family, tied, tensor):
    source = tiny.make_model(tmp_path / "source", family, tied, dtype=torch.bfloat16)
    settings = tiny.run_settings(tmp_path, source) | layout(tensor, pipeline=2) | {"run.steps": 2}
    train(settings)
    checkpoint = settings["run.dir"] / "checkpoints/step_000002"
    subprocess.run([sys.executable, TOOLS / "megatron_to_hf.py", settings["run.dir"], tmp_path / "actor"], check=True)
    convert(ModelFolder(checkpoint, critic=True), tmp_path / "critic")

    exported, original = tensors_in(tmp_path / "actor"), tensors_in(source)
    assert {name: t.shape for name, t in exported.items()} == {name: t.shape for name, t in original.items()}
    assert not any(torch.equal(exported[name], original[name].float()) for name in original)
    # With no dtype named: an fp32 run's small updates must not be rounded away by the source's bf16.
    policy = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "actor")
    critic = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "critic")
    outputs = on_ranks(2 * tensor, trainer_outputs, source, config_from(settings), checkpoint)
    torch.testing.assert_close(transformers_outputs(policy, critic), outputs, atol=1e-4, rtol=0)


@pytest.fixture
def qwen3_5(tmp_path):
    """As released: bf16, with some tensors in fp32, and with weights for multi-token prediction."""
    folder = tiny.make_model(tmp_path / "source", "qwen3_5", tied=False, dtype=torch.bfloat16)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: t.float() + 1e-4 for name, t in tensors.items() if re.search(r"A_log|linear_attn.norm", name)}
    tensors |= {"mtp.fc.weight": torch.randn(8, 4).bfloat16(), "mtp.norm.weight": torch.randn(4)}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def test_qwen3_5_comes_back_whole_and_in_its_own_dtypes(tmp_path, qwen3_5):
    convert(ModelFolder(qwen3_5), tmp_path / "megatron")
    convert(ModelFolder(tmp_path / "megatron"), tmp_path / "export")
    torch.testing.assert_close(tensors_in(tmp_path / "export"), tensors_in(qwen3_5), atol=0, rtol=0)

    (tmp_path / "megatron/actor/untrained_0.safetensors").unlink()
    with pytest.raises(UserError, match=r"damaged: actor/untrained_0\.safetensors is missing"):
        convert(ModelFolder(tmp_path / "megatron"), tmp_path / "incomplete")


def test_a_qwen3_5_run_resumes_and_exports_without_its_starting_model(tmp_path, qwen3_5):
    settings = tiny.run_settings(tmp_path, qwen3_5) | layout(tensor=2, data=2) | {"model.dtype": "bfloat16"}
    settings |= {"model.offload": True, "run.steps": 4}
    train(settings | {"run.dir": tmp_path / "unbroken"})
    train(settings | {"run.steps": 2})
    train(settings)
    assert_same_run(settings["run.dir"], tmp_path / "unbroken")

    checkpoint, original = settings["run.dir"] / "checkpoints/step_000004", tensors_in(qwen3_5)
    outputs = on_ranks(2, trainer_outputs, qwen3_5, config_from(layout(pipeline=2)), checkpoint)
    shutil.rmtree(qwen3_5)
    convert(ModelFolder(checkpoint), tmp_path / "actor")
    convert(ModelFolder(checkpoint, critic=True), tmp_path / "critic")
    exported = tensors_in(tmp_path / "actor")
    assert {name: t.shape for name, t in exported.items()} == {name: t.shape for name, t in original.items()}
    for name, tensor in exported.items():
        if name.startswith(("mtp.", "model.visual.")):
            torch.testing.assert_close(tensor, original[name], atol=0, rtol=0)
        elif original[name].dtype == torch.float32:
            assert not torch.equal(tensor, tensor.bfloat16().float())
    critic = reference.load_exported_critic(tmp_path / "critic")
    expected = transformers_outputs(reference.load_policy(tmp_path / "actor"), critic)
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_a_run_with_experts_resumes_in_another_layout_and_exports_them_as_they_came(tmp_path, family):
    source = tiny.make_model(tmp_path / "source", family, tied=False)
    assert any(tensor.ndim == 3 and "experts" in n for n, tensor in tensors_in(source).items()) == ("3_5" in family)
    settings = tiny.run_settings(tmp_path, source) | {"actor.lr": 1e-4, "critic.lr": 1e-4}
    train(settings | {"run.dir": tmp_path / "unbroken"})
    train(settings | layout(data=2, tensor=2, expert=2) | {"run.steps": 2, "model.offload_optimizer": True})
    train(settings | layout(context=2, expert=2))
    assert_same_run(settings["run.dir"], tmp_path / "unbroken", 1e-4)

    on_ranks(1, convert_and_verify, settings["run.dir"] / "checkpoints/step_000003", tmp_path / "export")
    exported, original = tensors_in(tmp_path / "export"), tensors_in(source)
    assert {name: t.shape for name, t in exported.items()} == {name: t.shape for name, t in original.items()}


def reverse_the_mlps_rows(patch):
    """The same mistake in both directions would survive a round trip."""
    join = Row.join
    patch.setattr(Row, "join", lambda row, read: join(row, read).flip(0) if "fc1.w" in row.key else join(row, read))


def test_verification_passes_what_is_right_and_writes_nothing_that_is_wrong(tmp_path, qwen3_5, unbroken):
    assert "logits are within" in cli("convert", qwen3_5, tmp_path / "megatron", "--verify").stdout
    on_ranks(1, convert_and_verify, unbroken / "checkpoints/step_000002", tmp_path / "critic", True)
    with pytest.raises(RankFailed, match="Megatron's logits differ from transformers'"):
        on_ranks(1, convert_and_verify, qwen3_5, tmp_path / "wrong", False, reverse_the_mlps_rows)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["critic", "megatron", "source"]


def test_conversion_overwrites_nothing_and_leaves_nothing_half_done(tmp_path, copy):
    with pytest.raises(UserError, match="already exists"):
        convert(ModelFolder(copy), copy)
    assert "has no critic" in cli("convert", copy, tmp_path / "out", "--critic", status=2).stderr
    edit_json(copy / "config.json", hidden_size=32)
    with pytest.raises(UserError, match="has the shape"):
        convert(ModelFolder(copy), tmp_path / "out")
    assert list(tmp_path.iterdir()) == [copy]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "novel", "rope_theta": 1e4}}, "'novel'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "layer_types has 'chunked_attention'"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"tie_word_embeddings": False}, "lacks tensors that its config.json calls for: lm_head.weight"),
        ({"num_hidden_layers": 1, "layer_types": None}, "does not call for: model.layers.1."),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(copy, changes, message):
    edit_json(copy / "config.json", **changes)
    with pytest.raises(UserError, match=re.escape(message)):
        _ = ModelFolder(copy).weights


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", "{", "config.json cannot be read: Expecting"),
        ("model.safetensors", None, "holds no weights"),
        ("model.safetensors", "version https://git-lfs", "model.safetensors cannot be read"),
        ("tokenizer.json", None, "has no tokenizer"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "must be a token id"),
        ("checkpoint.json", '{"format_version": 99}', "format version 99"),
    ],
)
def test_a_missing_or_broken_file_is_named(copy, name, content, message):
    (copy / name).write_text(content) if content else (copy / name).unlink()
    with pytest.raises(UserError, match=message):
        _ = ModelFolder(copy).weights, ModelFolder(copy).stop_tokens


def test_a_tied_matrix_may_be_stored_twice_if_both_agree(copy):
    tensors = load_file(copy / "model.safetensors")
    (copy / "model.safetensors").unlink()
    embedding = tensors["model.embed_tokens.weight"]
    torch.save(tensors | {"lm_head.weight": embedding}, copy / "pytorch_model.bin")
    assert torch.equal(ModelFolder(copy).weights.read("embedding.word_embeddings.weight"), embedding)
    save_file(tensors | {"lm_head.weight": -embedding}, copy / "model.safetensors")
    with pytest.raises(UserError, match="differs from the embedding"):
        _ = ModelFolder(copy).weights


@pytest.mark.parametrize(
    "name", ["Llama-3.1-8B", "Qwen2.5-7B", "Qwen3-8B", "Qwen3-30B-A3B", "Qwen3.5-9B", "Qwen3.5-27B"]
)
def test_the_tables_cover_released_models(public_data, name):
    architecture = Architecture.read(public_data / "models" / name)
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(public_data / "models" / name)
        built = getattr(transformers, config.architectures[0])(config)
    table = {name: shape for row in architecture.policy_rows() for name, shape in row.parts.items()}
    assert table == {
        name: tuple(parameter.shape)
        for name, parameter in reference.by_expert(dict(built.named_parameters())).items()
        if not name.startswith(architecture.untrained)
    }
