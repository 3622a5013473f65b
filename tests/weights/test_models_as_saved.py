"""Model folders as other tools and people leave them: each is the model that was meant, or is refused."""

import json
import re
import shutil
from codecs import BOM_UTF8
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import reference, tiny
from support.batches import to_batch, uneven_responses
from support.model_folders import convert_and_verify, edit_json, tensors_in
from support.parity import assert_parity
from support.ranks import config_from, on_ranks, train
from support.whole_runs import assert_each_step_sampled_from_the_last_update
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from megatron_easyppo.commands.starting_models import open_critic
from megatron_easyppo.errors import UserError
from megatron_easyppo.event_loop import WaitingThread
from megatron_easyppo.sampling.transformers_engine import TransformersEngine
from megatron_easyppo.weights.convert import convert
from megatron_easyppo.weights.folder import AnyModelFolder, ModelFolder
from megatron_easyppo.weights.tokenizer import end_of_turn_token

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 5e5}
CLASSIFIER = {"loader": transformers.AutoModelForSequenceClassification, "num_labels": 1}


@pytest.fixture
def copy(tmp_path, model):
    return shutil.copytree(model, tmp_path / "copy")


@pytest.fixture
def gpt2(tmp_path):
    """A family that can be sampled, but not trained."""
    config = transformers.GPT2Config(vocab_size=tiny.TOKENS, n_embd=16, n_layer=1, n_head=2, eos_token_id=tiny.EOS)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")
    tiny.make_tokenizer().save_pretrained(tmp_path / "gpt2")
    return tmp_path / "gpt2"


def assert_refused(folder, message, critics=(False, True)):
    """By every way of opening a model, and without reading its weights."""
    for kind in (ModelFolder, AnyModelFolder):
        for critic in critics:
            with pytest.raises(UserError, match=message):
                _ = kind.find(str(folder), critic, with_weights=False).tokenizer


@pytest.mark.parametrize("file", ["adapter_config.json", "lora/adapter_config.json", "a/b/adapter_model.safetensors"])
@pytest.mark.parametrize("alone", [False, True])
def test_an_adapter_is_refused_with_how_to_merge_it(copy, file, alone):
    (copy / file).parent.mkdir(parents=True, exist_ok=True)
    (copy / file).write_text("{}")
    if alone:
        (copy / "config.json").unlink()
    assert_refused(copy, re.escape(f'"{(copy / file).parent}").merge_and_unload()'))


def test_an_adapter_inside_the_weights_is_refused(copy):
    lora = {"model.layers.0.self_attn.o_proj.lora_A.default.weight": torch.zeros(2, 256)}
    save_file(tensors_in(copy) | lora, copy / "model.safetensors")
    with pytest.raises(UserError, match="merge_and_unload"):
        _ = ModelFolder(copy).weights


@pytest.mark.parametrize(
    ("changes", "ignored"),
    [
        ({"rope_parameters": PLAIN_ROPE, "rope_scaling": YARN}, "rope_parameters.rope_theta = 500000.0"),
        ({"rope_parameters": PLAIN_ROPE, "rope_theta": 2e6}, "ignore rope_theta = 2000000.0"),
        ({"rope_parameters": PLAIN_ROPE | {"type": "yarn", "factor": 4.0}}, "rope_type = 'yarn'"),
        ({"rope_parameters": YARN, "rope_scaling": YARN | {"factor": 2.0}}, "rope_parameters.factor = 4.0"),
    ],
)
def test_a_rope_setting_that_would_be_ignored_is_refused(copy, changes, ignored):
    edit_json(copy / "config.json", **changes)
    assert_refused(copy, ignored)


def test_the_rope_block_that_the_refusal_suggests_keeps_every_setting(copy):
    edit_json(copy / "config.json", rope_parameters=PLAIN_ROPE, rope_scaling=YARN)
    with pytest.raises(UserError) as refusal:
        ModelFolder(copy)
    edit_json(copy / "config.json", rope_parameters=json.loads(re.search("{.*}", str(refusal.value))[0]))
    for scaling in (None, YARN | {"rope_theta": 5e5}):  # two spellings may stay if they agree
        edit_json(copy / "config.json", rope_scaling=scaling)
        assert ModelFolder(copy).architecture.hf.rope_parameters == YARN | {"rope_theta": 5e5}


def test_a_stored_checkpoint_opens_with_the_rope_settings_that_it_was_trained_with(tmp_path):
    checkpoint = shutil.copytree(
        Path(__file__).parents[1] / "fixtures/format_1/run/checkpoints/step_000004", tmp_path / "c"
    )
    edit_json(checkpoint / "config.json", rope_parameters=PLAIN_ROPE, rope_scaling=YARN)
    assert ModelFolder(checkpoint).architecture.hf.rope_parameters == YARN | {"rope_theta": 10_000}


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
@pytest.mark.parametrize("inside", [False, True])
def test_rope_settings_around_a_nested_config_are_not_ignored(tmp_path, family, inside):
    config = transformers.AutoConfig.for_model(family).to_dict()
    (tmp_path / "config.json").write_text(json.dumps(config))
    AnyModelFolder(tmp_path)
    (config["text_config"] if inside else config)["rope_theta"] = 123.0
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"ignore \S*rope_theta = 123.0.*inside text_config"):
        AnyModelFolder(tmp_path)


def template(turn, after_all=""):
    return "{% for m in messages %}" + turn + "{% endfor %}" + after_all + "{% if add_generation_prompt %}>{% endif %}"


@pytest.mark.parametrize(
    ("chat_template", "expected"),
    [
        (template("<begin>{{ m.role }}\n{{ m.content }}<end>\n"), "<end>"),
        (template("{{ m.role }}: {{ m.content }} <end>", after_all="</s>"), "<end>"),
        (template("{{ m.role }}<answer>{{ m.content }}</answer><end>"), "<end>"),
        (template("<begin>{{ m.role }}\n{{ m.content }}"), "<begin>"),
        (template("{{ m.content }}{{ '<end>' if loop.last else '<begin>' }}"), "<end>"),
        (template("{{ m.role }}: {{ m.content }}\n\n"), None),
        ("{{ raise_exception('a system message is required') }}", None),
        (None, None),
    ],
)
def test_the_token_that_ends_a_turn_is_read_from_the_template(chat_template, expected):
    tokenizer = tiny.make_tokenizer(chat_template)
    tokenizer.add_tokens(["<begin>", "<end>", "<answer>", "</answer>", "\n\n"])
    assert end_of_turn_token(tokenizer) == tokenizer.get_vocab().get(expected)


def test_a_turn_ends_at_an_undeclared_token_and_the_export_declares_it(tmp_path, copy):
    end = tiny.make_tokenizer().convert_tokens_to_ids("<|endoftext|>")
    (copy / "chat_template.jinja").write_text(template("{{ m.role }}{{ m.content }}<|endoftext|>"))
    (copy / "generation_config.json").unlink()
    tensors = tensors_in(copy)
    # The embeddings are tied, so a direction that they all share makes the token with the most of it likely.
    tensors["model.embed_tokens.weight"][:, 0] = 10
    tensors["model.embed_tokens.weight"][end, 0] = 10.7
    save_file(tensors, copy / "model.safetensors")
    settings = tiny.run_settings(tmp_path, copy) | {"run.steps": 1}
    train(settings)

    responses = [
        line["response_tokens"] for line in tiny.read_jsonl(settings["run.dir"] / "rollouts/step_000001.jsonl")
    ]
    assert any(tokens[-1] == end for tokens in responses) and not any(end in tokens[:-1] for tokens in responses)
    convert(ModelFolder(settings["run.dir"] / "checkpoints/step_000001"), tmp_path / "export")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "export").eos_token_id == [tiny.EOS, end]


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_a_text_only_qwen3_5_matches_transformers(tmp_path, family):
    assert_parity(tiny.make_model(tmp_path, family, tied=family == "qwen3_5_text"), {})


def test_a_text_only_qwen3_5_with_the_whole_models_tensor_names_trains_and_exports(tmp_path):
    whole, source = tiny.make_model(tmp_path / "whole", "qwen3_5", tied=False), tmp_path / "source"
    transformers.AutoModelForCausalLM.from_pretrained(whole).save_pretrained(source)
    tiny.make_tokenizer().save_pretrained(source)
    assert "model.language_model.norm.weight" in tensors_in(source)
    convert(ModelFolder(source), tmp_path / "megatron")
    convert(ModelFolder(tmp_path / "megatron"), tmp_path / "back")
    torch.testing.assert_close(tensors_in(tmp_path / "back"), tensors_in(source), atol=0, rtol=0)

    settings = tiny.run_settings(tmp_path, source) | {"run.steps": 2}
    train(settings)
    assert all(row["rollout/logprob_gap"] < 1e-4 for row in tiny.read_jsonl(settings["run.dir"] / "metrics.jsonl")[1:])
    for name in ("actor", "critic"):
        checkpoint = settings["run.dir"] / "checkpoints/step_000002"
        on_ranks(1, convert_and_verify, checkpoint, tmp_path / name, name == "critic")
    assert tensors_in(tmp_path / "actor").keys() == tensors_in(source).keys()


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_vllm_serves_a_text_only_qwen3_5_and_stays_in_step(tmp_path, vllm_environment, family):
    """vLLM's CPU kernels for Gated DeltaNet need bf16 and heads of 128."""
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = tiny.make_model(tmp_path / "model", family, tied=family == "qwen3_5_text", **heads)
    settings = tiny.run_settings(tmp_path, model) | {"model.dtype": "bfloat16"}
    assert_each_step_sampled_from_the_last_update(settings, vllm_environment, 0.03)


def critic_values(world, folder, config):
    from megatron_easyppo.algorithm.critic import Critic
    from megatron_easyppo.trainer.groups import create_groups
    from megatron_easyppo.trainer.trunk import Trunk

    trunk = Trunk(ModelFolder(folder, critic=True), config.model, create_groups(config, config.parallel, world.device))
    critic = Critic(trunk, config)
    trunk.load()
    return critic.predict_values(to_batch(uneven_responses()))[0]


@torch.no_grad()
def test_a_reward_model_starts_the_critic_with_its_own_scores(tmp_path, model):
    folder = tiny.make_model(tmp_path, seed=1, **CLASSIFIER)
    config = config_from({"critic.path": folder})
    assert open_critic(config, ModelFolder(model), on_gpus=False).has_value_head
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = [
        classifier(torch.tensor([tokens[:position]])).logits[0, 0]
        for response in uneven_responses()
        for tokens, mask in response.segments
        for position, is_action in enumerate(mask)
        if is_action
    ]
    torch.testing.assert_close(on_ranks(1, critic_values, folder, config), torch.stack(expected), atol=1e-4, rtol=0)


def test_a_critic_that_began_as_a_reward_model_resumes_and_exports(tmp_path, settings):
    folder = tiny.make_model(tmp_path / "reward_model", "llama", **CLASSIFIER)
    train(settings | {"critic.path": folder, "run.steps": 1})
    train(settings | {"critic.path": folder, "run.steps": 2})
    convert(ModelFolder(settings["run.dir"] / "checkpoints/step_000002", critic=True), tmp_path / "export")
    head = reference.load_exported_critic(tmp_path / "export").score
    assert head.bias.item() != 0
    torch.testing.assert_close(head.weight.data, tensors_in(folder)["score.weight"], atol=0.02, rtol=0)


def test_a_classifier_is_refused_for_what_it_is(tmp_path, gpt2):
    assert_refused(tiny.make_model(tmp_path / "one", **CLASSIFIER), "reward model.*can be critic.path", [False])
    for outputs in (2, 3):
        folder = tiny.make_model(tmp_path / str(outputs), **CLASSIFIER | {"num_labels": outputs})
        assert_refused(folder, f"a classifier with {outputs} outputs", [True])
    edit_json(folder / "config.json", architectures=["Qwen2ForProcessRewardModel"])
    assert_refused(folder, "a head of its own design", [True])
    # Its embeddings are tied, so transformers would load it as a language model with nothing missing.
    edit_json(gpt2 / "config.json", architectures=["GPT2ForSequenceClassification"])
    with pytest.raises(UserError, match="no head that writes text"):
        AnyModelFolder(gpt2)


def test_a_byte_level_tokenizer_that_names_llamas_class_keeps_its_spaces(copy):
    edit_json(copy / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    expected = Tokenizer.from_file(str(copy / "tokenizer.json")).encode("Is 3 + 4 = 7?", add_special_tokens=False).ids
    assert ModelFolder(copy).tokenizer.encode("Is 3 + 4 = 7?", add_special_tokens=False) == expected


def test_a_tokenizer_that_loses_text_is_refused(copy):
    transformers.LlamaTokenizer.from_pretrained(copy).save_pretrained(copy)  # as an older release would save it
    assert_refused(copy, "loses text.*'whatisthesumof3and4'")


def test_a_tokenizer_may_normalise_text_and_have_few_letters(copy):
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate("▁0123456789+ast")}, []))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(copy)
    loaded = ModelFolder(copy).tokenizer
    assert loaded.decode(loaded.encode("SAT 3+4")) == "sat 3+4"


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "tokenizer.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_transformers_cannot_decode_is_named(copy, name, encoding):
    (copy / name).write_text((copy / name).read_text(), encoding)
    assert_refused(copy, f"/{name}: save it as UTF-8 without a byte-order mark")


def test_a_byte_order_mark_reaches_neither_prompts_nor_exports(tmp_path, model, copy):
    for name in ("chat_template.jinja", "generation_config.json"):
        (copy / name).write_bytes(BOM_UTF8 + (copy / name).read_bytes())
    folder = ModelFolder(copy)
    assert folder.tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "<s>[user]Hi"
    assert folder.stop_tokens == tiny.STOP_TOKENS
    convert(folder, tmp_path / "converted")
    assert (tmp_path / "converted/chat_template.jinja").read_bytes() == (model / "chat_template.jinja").read_bytes()


def test_an_emptied_template_and_a_quoted_length_are_refused(copy):
    (copy / "chat_template.jinja").write_text("")
    assert_refused(copy, "chat_template.jinja is empty")
    edit_json(copy / "tokenizer_config.json", model_max_length="4096")
    assert_refused(copy, "model_max_length must be a number")


def test_a_setting_pasted_in_above_the_same_key_is_refused(copy):
    edit_json(copy / "config.json", rope_scaling=None)
    path = copy / "config.json"
    path.write_text(path.read_text().replace("{", f'{{"rope_scaling": {json.dumps(YARN)}, ', 1))
    assert_refused(copy, "gives rope_scaling twice")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Holds two revisions of a hub model, and no other is within reach."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--some--tiny"
    for seed, (names, commit) in enumerate([(["main"], "a" * 40), (["v1.0", "refs/pr/1"], "b" * 40)]):
        tiny.make_model(repository / "snapshots" / commit, seed=seed)
        for path in (repository / "refs" / name for name in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(commit)
    return repository / "snapshots"


def test_a_revision_pins_a_hub_model_also_offline(cache):
    assert ModelFolder.find("some/tiny").path == cache / ("a" * 40)
    for revision in ("v1.0", "refs/pr/1", "b" * 40):
        assert ModelFolder.find(f"some/tiny@{revision}").path == cache / ("b" * 40)
    config = config_from({"critic.path": "some/tiny@v1.0"})
    assert open_critic(config, ModelFolder.find("some/tiny"), on_gpus=False).path == cache / ("b" * 40)
    with pytest.raises(UserError, match="hf download some/tiny --revision v2"):
        ModelFolder.find("some/tiny@v2")
    with pytest.raises(UserError, match="lacks its revision"):
        ModelFolder.find("some/tiny@")


def test_a_cached_model_that_may_have_lost_its_chat_template_is_refused(cache):
    (cache / ("b" * 40) / "chat_template.jinja").unlink()
    with pytest.raises(UserError, match=f"(?s)lacks chat_template.jinja.*{'b' * 40}"):
        ModelFolder.find("some/tiny@v1.0")


def plant_code(folder, marker):
    """Every hook by which transformers imports a model's own code. Any of them would create `marker`."""
    (folder / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (folder / name).write_text(f"open({str(marker)!r}, 'w')\n")
    classes = ["AutoConfig", "AutoModel", "AutoModelForCausalLM"]
    edit_json(folder / "config.json", auto_map=dict.fromkeys(classes, "own.Own"))
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})


def test_code_in_a_models_folder_is_never_run(tmp_path, copy, gpt2, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "y")  # should transformers ask whether to trust it
    marker = tmp_path / "marker"
    for folder in (copy, gpt2):
        plant_code(folder, marker)
        opened = AnyModelFolder(folder)
        assert tiny.EOS in opened.stop_tokens
        TransformersEngine(opened, torch.float32, torch.device("cpu"), WaitingThread())
    on_ranks(1, convert_and_verify, copy, tmp_path / "converted")
    edit_json(gpt2 / "config.json", model_type="novel")
    with pytest.raises(UserError, match="needs code from its own folder"):
        AnyModelFolder(gpt2)
    edit_json(copy / "config.json", attn_implementation="someone/kernel")
    assert_refused(copy, "names code on the hub")
    assert not marker.exists()


def test_a_pickle_in_a_models_weights_is_never_run(tmp_path, copy, gpt2):
    class CreatesMarker:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    for folder in (copy, gpt2):
        torch.save(load_file(folder / "model.safetensors") | {"extra": CreatesMarker()}, folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match="objects other than tensors"):
        _ = ModelFolder(copy).weights
    with pytest.raises(UserError, match="transformers cannot load"):
        TransformersEngine(AnyModelFolder(gpt2), torch.float32, torch.device("cpu"), WaitingThread())
    assert not (tmp_path / "marker").exists()
