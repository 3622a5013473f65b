"""Real vLLM samples from the families with latent attention, sigmoid routers and windows, and reports its routing."""

import json

import pytest
import torch
from support import released, tiny
from support.parity import MODELS, MOONLIGHT, SOME_LAYERS_SLIDE
from support.ranks import cli
from support.tasks import CHATTER
from support.tiny import overrides, read_jsonl
from support.whole_runs import assert_each_step_sampled_from_the_last_update

pytestmark = pytest.mark.vllm

TURNS = {"task.name": CHATTER, "task.max_turns": 2, "rollout.max_response_tokens": 40}
# On a CPU, vLLM's own latent attention has one size and no prefix cache, without which it reports no routing.
EXPANDED_KEYS = {"VLLM_MLA_DISABLE": "1"}


def metric(settings, name):
    return [line[name] for line in read_jsonl(settings["run.dir"] / "metrics.jsonl") if name in line]


def test_glm_stays_in_step_and_its_choices_are_the_trainers(tmp_path, vllm_environment):
    settings = tiny.run_settings(tmp_path, tiny.make_model(tmp_path / "model", **MODELS["glm4_moe"])) | TURNS
    assert_each_step_sampled_from_the_last_update(settings, vllm_environment, 1e-4)
    assert metric(settings, "routing/mismatch_fraction") == [0, 0, 0]


def test_an_fp8_kimi_release_stays_in_step_with_asynchronous_rollouts(tmp_path, vllm_environment):
    options = MODELS["deepseek_v3"] | {"rms_norm_eps": 1e-2}
    released.quantize(model := released.with_mtp_layer(tiny.make_model(tmp_path / "model", **options)))
    settings = tiny.run_settings(tmp_path, released.as_kimi(model)) | TURNS | {"rollout.engine": "vllm", "run.steps": 4}
    settings |= {"rollout.placement": "separate", "rollout.max_staleness_steps": 1, "actor.lr": 3e-3}
    settings["actor.importance_cap"] = 2
    cli("train", *overrides(settings), env=vllm_environment | EXPANDED_KEYS)
    assert len(gaps := metric(settings, "rollout/fresh_logprob_gap")) == 4 and max(gaps) < 1e-4
    first, *_, last = metric(settings, "routing/mismatch_fraction")
    assert first == 0 < last  # the last batch is routed as the weights that sampled it did


@pytest.mark.slow
@pytest.mark.parametrize("options", [MODELS["deepseek_v3"], MOONLIGHT], ids=["deepseek_v3", "moonlight"])
def test_vllms_latent_cache_follows_each_update(tmp_path, vllm_environment, options):
    """It multiplies two of the weights in advance, and must do so again after each sync."""
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
    settings = tiny.run_settings(tmp_path, tiny.make_model(tmp_path / "model", **options, **sizes))
    assert_each_step_sampled_from_the_last_update(settings | {"actor.routing_replay": False}, vllm_environment, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [MODELS["mistral"], *({"family": family} | SOME_LAYERS_SLIDE for family in ("qwen2", "qwen3", "qwen3_moe"))],
    ids=lambda options: options["family"],
)
def test_a_window_is_the_same_in_vllm(tmp_path, vllm_environment, options):
    settings = tiny.run_settings(tmp_path, tiny.make_model(tmp_path / "model", **options))
    assert_each_step_sampled_from_the_last_update(settings, vllm_environment, 1e-4)


def assert_replay_narrows_the_gap(tmp_path, environment):
    """The same saved batch is trained on twice, so nothing but the replay differs."""
    experts = {"n_routed_experts": 32, "num_experts_per_tok": 4, "num_hidden_layers": 4, "moe_intermediate_size": 64}
    model = tiny.make_model(tmp_path / "model", dtype=torch.bfloat16, **MODELS["glm4_moe"], **experts)
    settings = tiny.run_settings(tmp_path, model) | {"model.dtype": "bfloat16", "run.steps": 1, "critic.only_steps": 0}
    settings |= {"rollout.max_response_tokens": 64, "rollout.samples_per_prompt": 32, "eval.every": 0}
    cli("train", *overrides(settings | {"rollout.engine": "vllm"}), env=environment)
    without = settings | {"run.dir": tmp_path / "without", "run.replay": settings["run.dir"]}
    cli("train", *overrides(without | {"actor.routing_replay": False}), env=environment)
    (gap,), (gap_without,) = (metric(run, "rollout/logprob_gap") for run in (settings, without))
    print(json.dumps({"with": gap, "without": gap_without, "mismatch": metric(settings, "routing/mismatch_fraction")}))
    assert gap < 0.9 * gap_without


def test_in_bfloat16_replay_narrows_the_gap(tmp_path, vllm_environment):
    assert_replay_narrows_the_gap(tmp_path, vllm_environment)


@pytest.mark.gpu
def test_on_a_gpu_replay_narrows_the_gap(tmp_path):
    pytest.importorskip("vllm")
    assert_replay_narrows_the_gap(tmp_path, None)


@pytest.mark.gpu
def test_on_a_gpu_vllms_latent_attention_reports_its_routing(tmp_path):
    pytest.importorskip("vllm")
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    model = tiny.make_model(tmp_path / "model", num_attention_heads=16, num_key_value_heads=16, **MOONLIGHT, **sizes)
    settings = tiny.run_settings(tmp_path, model) | {"model.dtype": "bfloat16"}
    assert_each_step_sampled_from_the_last_update(settings, None, 0.05)
    assert max(metric(settings, "routing/mismatch_fraction")) < 0.2
