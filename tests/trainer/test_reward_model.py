"""A reward model that the job runs itself gives the scores of plain transformers, or says why it cannot."""

import os

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import reference, tiny
from support.classifiers import TEMPLATE, exchange, make_classifier, plain_scores
from support.model_folders import edit_json
from support.ranks import config_from, layout, on_ranks

from megatron_easyppo.errors import UserError
from megatron_easyppo.trainer.reward_model import (
    BATCHED_MODEL_TYPES,
    RewardModel,
    open_reward_model,
    warn_if_episodes_may_be_too_long,
)

CONVERSATIONS = [
    *(exchange(f"Say {'la' * n}", "lo " * (n * 7 % 11) + "!") for n in range(9)),
    exchange("Say nothing.", ""),
    exchange("Où est la gare ?", "駅はあそこです。"),
    [{"role": "system", "content": "Be brief."}, *exchange("Hello?", "Hello."), *exchange("And now?", "Bye.")],
]
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
MODELS = {
    **{family: {"family": family} for family in BATCHED_MODEL_TYPES},
    "no pad token": {"pad_token_id": None},
    "no pad token or final EOS": {"pad_token_id": None, "template": tiny.TEMPLATE},  # its rows end in token 0, "!"
    "a pad token of -1": {"pad_token_id": -1},
    "EOS as the pad token": {"pad_token_id": tiny.EOS},
    "a decoder without a template": {"template": None},
    "LongRoPE": {"rope_parameters": LONGROPE},
    "no attention mask": {"family": "fnet"},
}


def scores_from(model, conversations):
    return model.score([len(str(each)) for each in conversations], lambda share: [conversations[n] for n in share])


def _scores(world, cases):
    """Each case has settings and conversations. The result has every rank's scores."""
    scores = [
        scores_from(RewardModel(config_from(settings), world), conversations) for settings, conversations in cases
    ]
    return world.on_all(lambda: scores)


def _edit_weights(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


def _open(folder, **options):
    return open_reward_model(config_from({"task.reward_model": folder}), **options)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {name: make_classifier(tmp_path_factory.mktemp("classifier"), **own) for name, own in MODELS.items()}
    # The tokenizer's own way of padding and truncating must have no part in a score.
    edit_json(made["llama"] / "tokenizer_config.json", padding_side="left", pad_token="</s>", model_max_length=8)
    return made


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(1, {}), (3, layout(pipeline=3) | {"model.micro_batch_tokens": 130, "model.offload": True})],
    ids=["one batch", "small batches on three ranks"],
)
def test_scores_are_those_of_unbatched_transformers(folders, ranks, settings):
    cases = [(settings | {"task.reward_model": folder}, CONVERSATIONS) for folder in folders.values()]
    first, *others = on_ranks(ranks, _scores, cases)
    assert all(other == first for other in others)
    for (name, folder), scores in zip(folders.items(), first, strict=True):
        expected = plain_scores(folder, CONVERSATIONS)
        assert max(expected) - min(expected) > 0.01, name
        assert scores == pytest.approx(expected, abs=1e-4), name


def test_glm_is_a_reward_model_although_transformers_has_no_such_class(tmp_path):
    """The score is the head's product with the language model's last hidden state."""
    folder = tiny.make_model(tmp_path, "glm4_moe")
    tokenizer, body = tiny.make_tokenizer(), reference.load_policy(folder).model
    head = torch.randn(1, 64)
    with torch.no_grad():
        inputs = [tokenizer.apply_chat_template(messages, return_tensors="pt") for messages in CONVERSATIONS]
        expected = [float(body(own["input_ids"]).last_hidden_state[0, -1] @ head[0]) for own in inputs]
    _edit_weights(folder, lambda tensors: tensors.update({"score.weight": head}))
    edit_json(folder / "config.json", architectures=["Glm4MoeForSequenceClassification"], id2label={"0": "reward"})
    ((scores,),) = on_ranks(1, _scores, [({"task.reward_model": folder}, CONVERSATIONS)])
    assert scores == pytest.approx(expected, abs=1e-4)


def test_a_conversation_that_cannot_be_scored_gets_a_reason_and_the_others_their_scores(tmp_path, folders):
    no_system = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    strict = make_classifier(tmp_path / "strict", template=no_system + TEMPLATE, max_position_embeddings=64)
    broken = make_classifier(tmp_path / "broken")
    tilde = tiny.make_tokenizer().convert_tokens_to_ids("~")
    _edit_weights(broken, lambda tensors: tensors["model.embed_tokens.weight"][tilde].fill_(torch.nan))
    small = make_classifier(tmp_path / "small", vocab_size=258, pad_token_id=None)
    good = exchange("Hi?", "Hi.")
    # The template adds 20 tokens and a pair 3. RoBERTa's positions begin after its pad token, 258.
    fits, fits_roberta = exchange("?", "a" * 43), exchange("?", "a" * 249)
    cases = [
        (strict, [good, fits, exchange("?", "a" * 44), CONVERSATIONS[-1], exchange("?", "\ud83d")]),
        (folders["roberta"], [fits_roberta, exchange("?", "a" * 250)]),
        (broken, [good, exchange("?", "~"), good]),
        (small, [exchange("?", "<|endoftext|>")]),
        (strict, []),
    ]
    scores, _ = on_ranks(2, _scores, [({"task.reward_model": folder}, given) for folder, given in cases])
    assert scores[0][:2] == pytest.approx(plain_scores(strict, [good, fits]), abs=1e-4)
    assert scores[0][2] == "the conversation has 65 tokens, but the reward model takes at most 64"
    assert "no system role" in scores[0][3] and "tokenizer failed" in scores[0][4]
    assert scores[1][:1] == pytest.approx(plain_scores(folders["roberta"], [fits_roberta]), abs=1e-4)
    assert "at most 253" in scores[1][1]
    assert scores[2][::2] == pytest.approx(plain_scores(broken, [good, good]), abs=1e-4)
    assert scores[2][1] == "the reward model's score is nan"
    assert scores[3:] == [["the reward model has no embedding for its tokenizer's token '<|endoftext|>'"], []]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, "a language model .* would give a random head"),
        ({"architectures": ["LlamaForRewardModelWithGating"]}, "not one of transformers' sequence classifiers"),
        ({"architectures": ["OwnForSequenceClassification"]}, "not one of transformers' sequence classifiers"),
        ({"architectures": None}, "does not name its class"),
        ({"id2label": {0: "bad", 1: "good"}, "label2id": {"bad": 0, "good": 1}}, "a classifier with 2 outputs"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "never run"),
        ({"attn_implementation": "someone/kernel"}, "never run"),
        ({"quantization_config": {"quant_method": "fp8"}}, "serve it with vLLM"),
        ({"num_hidden_layers": 3}, "lacks tensors .* model.layers.2"),
        ({"num_hidden_layers": 1}, "does not call for: model.layers.1"),
        ({"intermediate_size": 32}, "other shapes .* model.layers.0.mlp"),
    ],
)
def test_another_kind_of_model_is_refused(tmp_path, changes, message):
    edit_json(make_classifier(tmp_path) / "config.json", **changes)
    with pytest.raises(UserError, match=message):
        _open(tmp_path)


def test_the_weights_must_be_whole_and_all_in_use(tmp_path):
    _edit_weights(make_classifier(tmp_path), lambda tensors: tensors.update({"lm_head.weight": torch.ones(2, 2)}))
    assert _open(tmp_path).max_tokens == 512
    _edit_weights(tmp_path, lambda tensors: tensors.update({"score.bias": torch.ones(1)}))
    with pytest.raises(UserError, match=r"does not call for: score.bias"):
        _open(tmp_path)
    _edit_weights(tmp_path, lambda tensors: tensors.pop("score.weight"))
    with pytest.raises(UserError, match=r"lacks tensors .* score.weight"):
        _open(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 10_000)
    with pytest.raises(UserError, match="may be damaged"):
        _open(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UserError, match="holds no weights"):
        _open(tmp_path)
    assert _open(tmp_path, with_weights=False).max_tokens == 512


class _MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_torchs_format_is_read_without_running_its_code(tmp_path):
    tensors = load_file(make_classifier(tmp_path) / "model.safetensors")
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert torch.equal(_open(tmp_path).load("float32").score.weight, tensors["score.weight"])
    torch.save(tensors | {"extra": _MakesAFolder(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="could run code"):
        _open(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('only queries') }}", "cannot score a short answer: .* only queries"),
        ("{{ messages[0].content }}", "leaves out"),
        ("{{ messages[-1].content }}", "leaves out"),
    ],
)
def test_a_template_that_cannot_show_an_exchange_is_refused(tmp_path, template, message):
    with pytest.raises(UserError, match=message):
        _open(make_classifier(tmp_path, template=template), with_weights=False)


def test_a_hub_model_is_pinned_and_found_offline_unless_its_template_may_be_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, commits = tmp_path / "models--some--judge", {"main": "a" * 40, "v1": "b" * 40}
    (repository / "refs").mkdir(parents=True)
    for name, commit in commits.items():
        make_classifier(repository / "snapshots" / commit)
        (repository / "refs" / name).write_text(commit)
    assert [_open(name).root.name for name in ("some/judge", "some/judge@v1")] == list(commits.values())
    (repository / "snapshots" / commits["v1"] / "chat_template.jinja").unlink()
    with pytest.raises(UserError, match="hf download some/judge --revision v1"):
        _open("some/judge@v1")


def test_limits_beyond_the_reward_models_length_draw_a_warning(folders, caplog):
    folder = _open(folders["llama"])
    for response_tokens, is_warned in ((412, False), (413, True)):
        config = config_from({"data.max_prompt_tokens": 100, "rollout.max_response_tokens": response_tokens})
        warn_if_episodes_may_be_too_long(config, folder)
        assert ("takes at most 512 tokens" in caplog.text) == is_warned


def _scores_and_resting_bytes(world, settings):
    torch.ones(8, 8, device=world.device) @ torch.ones(8, 8, device=world.device)  # cuBLAS keeps its workspace
    before = torch.cuda.memory_allocated()
    model = RewardModel(config_from(settings), world)
    scores = [scores_from(model, CONVERSATIONS) for _ in range(2)]
    return scores, torch.cuda.memory_allocated() - before


@pytest.mark.gpu
@pytest.mark.parametrize("placement", ["colocated", "separate"])
def test_on_a_gpu_the_weights_wait_in_host_memory_if_vllm_shares_it(folders, placement):
    folder = folders["llama"]
    settings = {"task.reward_model": folder, "rollout.placement": placement, "model.offload": False}
    (first, second), resting = on_ranks(1, _scores_and_resting_bytes, settings, gpus=True)
    assert first == second == pytest.approx(plain_scores(folder, CONVERSATIONS), abs=1e-4)
    weights = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    assert resting == 0 if placement == "colocated" else resting >= weights
