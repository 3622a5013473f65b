"""GLM-4.5, DeepSeek-V3, Moonlight and Kimi K2, in the forms in which they are released."""

import base64
import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import reference, released, tiny
from support.model_folders import edit_json, tensors_in
from support.parity import MODELS
from support.ranks import check_model, cli, train

from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.checkpoints import find_model
from megatron_easyppo.weights.architecture import Architecture
from megatron_easyppo.weights.convert import convert, export_adapter
from megatron_easyppo.weights.folder import AnyModelFolder, ModelFolder

FAMILIES = ["glm4_moe", "deepseek_v3"]


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_conversion_round_trips_bit_for_bit_with_the_mtp_layer(tmp_path, family):
    model = released.with_mtp_layer(tiny.make_model(tmp_path / "hf", dtype=torch.bfloat16, **MODELS[family]))
    cli("convert", model, tmp_path / "megatron", "--verify")
    convert(ModelFolder(tmp_path / "megatron"), tmp_path / "back")
    assert_identical(tensors_in(tmp_path / "back"), tensors_in(model))


@pytest.mark.parametrize("stacked", [False, True])
def test_block_scaled_fp8_is_read_as_bf16_whole_or_by_slices(tmp_path, stacked):
    model = tiny.make_model(tmp_path / "hf", "qwen3_5_moe" if stacked else "deepseek_v3", dtype=torch.bfloat16)
    plain = shutil.copytree(model if stacked else released.with_mtp_layer(model), tmp_path / "plain")
    save_file(expected := released.quantize(model), plain / "model.safetensors")
    quantized, dequantized = ModelFolder(model), ModelFolder(plain)
    for row in (row for row in quantized.rows if row.is_projection):
        for place in [(), (slice(5, 21), slice(3, 15))]:
            assert_identical(quantized.weights.read(row.key, place), dequantized.weights.read(row.key, place))

    convert(quantized, tmp_path / "megatron")
    convert(ModelFolder(tmp_path / "megatron"), tmp_path / "back")
    assert_identical(tensors_in(tmp_path / "back"), expected)
    assert "quantization" not in (tmp_path / "back/config.json").read_text()
    assert AnyModelFolder(model).architecture.is_foreign  # so `eval` scores it as it is stored


def test_verify_compares_an_fp8_release_with_transformers_own_dequantisation(tmp_path):
    released.quantize(model := tiny.make_model(tmp_path / "hf", "deepseek_v3", dtype=torch.bfloat16), block=(8, 8))
    cli("convert", model, tmp_path / "megatron", "--verify")


@pytest.mark.parametrize(
    ("scales", "message"), [(None, "its scales (model.layers.0.mlp.up_proj"), (torch.ones(1, 1), "calls for (5, 3)")]
)
def test_missing_or_misshapen_scales_are_named(tmp_path, scales, message):
    released.quantize(model := tiny.make_model(tmp_path, "glm4_moe"))
    tensors = load_file(model / "model.safetensors") | {"model.layers.0.mlp.up_proj.weight_scale_inv": scales}
    save_file({name: t.clone() for name, t in tensors.items() if t is not None}, model / "model.safetensors")
    with pytest.raises(UserError, match=re.escape(message)):
        _ = ModelFolder(model).weights


def test_a_run_from_a_kimi_release_exports_its_bias_and_its_mtp_layer_unchanged(tmp_path):
    model = released.with_mtp_layer(tiny.make_model(tmp_path / "hf", **MODELS["deepseek_v3"]))
    before = released.quantize(model)
    released.as_kimi(model)
    settings = tiny.run_settings(tmp_path, model) | {"parallel.tensor": 2, "parallel.expert": 2}
    assert max(line["rollout/logprob_gap"] for line in train(settings | {"run.steps": 2})[1:]) < 1e-5
    for critic in (False, True):
        convert(find_model(str(settings["run.dir"]), critic), export := tmp_path / f"export_{critic}")
        after = tensors_in(export)
        kept = {name for name in after.keys() & before.keys() if torch.equal(after[name].float(), before[name].float())}
        assert kept == {name for name in before if name.startswith("model.layers.2.") or name.endswith("_bias")}
        assert {"tiktoken.model", "tokenization_kimi.py", "modeling_deepseek.py"} <= {p.name for p in export.iterdir()}
        assert ModelFolder(export, critic).weights


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_loads_the_adapter_of_a_lora_run(tmp_path, family):
    import peft

    settings = tiny.run_settings(tmp_path, model := tiny.make_model(tmp_path / "hf", **MODELS[family]))
    train(settings | {"actor.lora_rank": 4, "actor.lora_alpha": 256, "critic.own_layers": 1, "run.steps": 2})
    export_adapter(find_model(str(settings["run.dir"])), tmp_path / "adapter")
    convert(find_model(str(settings["run.dir"])), tmp_path / "merged")
    convert(find_model(str(settings["run.dir"]), critic=True), tmp_path / "critic")
    adapted = peft.PeftModel.from_pretrained(reference.load_policy(model), tmp_path / "adapter")
    tokens = torch.arange(0, 200, 5)[None]
    merged, base = (reference.load_policy(folder)(tokens).logits for folder in (tmp_path / "merged", model))
    torch.testing.assert_close(adapted(tokens).logits, merged, atol=1e-4, rtol=0)
    assert (merged - base).abs().mean() > 0.01


def test_a_tiktoken_vocabulary_gives_tiktokens_own_ids(tmp_path):
    tiktoken = pytest.importorskip("tiktoken")
    model = released.as_kimi(tiny.make_model(tmp_path, "deepseek_v3"))
    words = [b"th", b"he", b"the", b" the", b"12", b"123", b"1234", b"eT", b"\xe4\xb8", "中".encode(), "中a".encode()]
    ranks = {token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *words])}
    (model / "tiktoken.model").write_bytes(b"".join(base64.b64encode(t) + b" %d\n" % r for t, r in ranks.items()))
    special = {"</s>": len(ranks), "<s>": len(ranks) + 3}
    added = {number: {"content": token, "special": True} for token, number in special.items()}
    edit_json(model / "tokenizer_config.json", added_tokens_decoder=added)
    text = "<s>theThe 1234 the中a中文  é\n\n</s>"
    encoding = tiktoken.Encoding("", pat_str="|".join(released.PATTERN), mergeable_ranks=ranks, special_tokens=special)
    tokenizer = ModelFolder(model).tokenizer
    assert tokenizer.encode(text) == encoding.encode(text, allowed_special="all")
    assert tokenizer.decode(tokenizer.encode(text)) == text

    (model / "tokenization_kimi.py").unlink()
    with pytest.raises(UserError, match="needs the pattern"):
        _ = ModelFolder(model).tokenizer


@pytest.mark.parametrize(
    "changes",
    [
        {"scoring_func": "softmax"},
        {"topk_method": "greedy"},
        {"moe_layer_freq": 2},
        {"norm_topk_prob": False},
        {"n_shared_experts": 0},
        {"topk_group": 2, "n_group": 4},
        {"rope_interleave": False},
        {"attention_bias": True},
        {"num_key_value_heads": 4},
        {"quantization_config": {"quant_method": "compressed-tensors"}},
    ],
    ids=str,
)
def test_an_option_that_is_not_honoured_is_refused_by_name(tmp_path, changes):
    (tmp_path / "config.json").write_text(json.dumps(released.CONFIGS["DeepSeek-V3"] | changes))
    with pytest.raises(UserError, match=next(iter(changes))):
        Architecture.read(tmp_path)


@pytest.mark.parametrize("name", released.CONFIGS)
def test_the_tables_cover_the_released_configs(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(released.CONFIGS[name]))
    architecture = Architecture.read(tmp_path)
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(architecture.hf)
    expected = {key: tuple(tensor.shape) for key, tensor in reference.by_expert(built.state_dict()).items()}
    assert {key: shape for row in architecture.policy_rows() for key, shape in row.parts.items()} == expected
    assert sum(row.size for row in architecture.policy_rows()) == released.PARAMETERS[name]


@pytest.mark.parametrize("family", FAMILIES)
def test_tied_embeddings_which_vllm_would_ignore_are_refused(tmp_path, family):
    with pytest.raises(UserError, match="vLLM ignores tie_word_embeddings"):
        check_model(tiny.make_model(tmp_path, family, tied=True), {"rollout.engine": "vllm"})
