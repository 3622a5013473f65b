"""The actor follows the sampler's choices of experts, and everything else its own."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import reference, tiny
from support.batches import to_batch, uneven_responses, with_random_routing
from support.parity import ALGORITHM, MODELS, assert_matches_reference, assert_parity, run_steps
from support.ranks import config_from, layout, on_ranks, rank_count, train
from support.runs import assert_same_run
from support.tasks import CHATTER
from support.tiny import read_jsonl

from megatron_easyppo.episodes.saved_lines import read_batch
from megatron_easyppo.errors import UserError
from megatron_easyppo.weights.architecture import Architecture

LAYERS = 4
ROUTED = with_random_routing(uneven_responses(), LAYERS)
RECOMPUTING = {"model.recompute_activations": True, "model.micro_batch_tokens": 24}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: tiny.make_model(tmp_path_factory.mktemp(name), num_hidden_layers=LAYERS, **MODELS[name])
        for name in ("qwen3_moe", "glm4_moe", "deepseek_v3")
    }


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {}),
        ("deepseek_v3", layout(tensor=2, pipeline=2, expert=2) | RECOMPUTING),
        ("glm4_moe", layout(context=2, data=2, expert=4) | {"model.micro_batch_tokens": 24}),
        ("glm4_moe", layout(pipeline=2, virtual_pipeline=2) | RECOMPUTING),
        ("deepseek_v3", layout(tensor=2, context=2) | {"model.offload_activations": True}),
        ("qwen3_moe", {"actor.lora_rank": 4, "critic.own_layers": 1}),
    ],
    ids=str,
)
def test_outputs_gradients_and_metrics_follow_the_given_choices_in_any_layout(models, family, settings):
    """The choices are random, so that a token which got another's would show."""
    config = config_from(ALGORITHM | {"actor.mini_batches": 1} | settings)
    _, (metrics,), updates = result = on_ranks(rank_count(config), run_steps, models[family], config, [ROUTED])
    assert_matches_reference(result, models[family], config, [ROUTED])
    if not config.actor.lora_rank:
        assert updates["actor"][0].gradient["model.layers.1.mlp.gate.weight"].abs().max() > 1e-3

    policy = reference.load_policy(models[family])
    for response in (response for response in ROUTED if not response.truncated):
        reference.outputs_before_actions(policy, response)
    assert metrics["routing/mismatch_fraction"] == pytest.approx(np.mean(policy.mismatches))


def test_it_can_be_switched_off(models):
    assert_parity(models["qwen3_moe"], {"actor.routing_replay": False}, [ROUTED])


def test_the_load_counts_each_sequences_tokens_and_no_padding(models):
    """All tokens go to the first two of four experts. The prompts are shared, and the pack is padded."""
    responses = [response for response in ROUTED[:-1] if response.segments[-1][1][-1]]
    responses = [replace(r, experts={n: own * 0 + [0, 1] for n, own in r.experts.items()}) for r in responses]
    config = config_from(ALGORITHM | layout(tensor=2))
    _, (metrics,), _ = on_ranks(2, run_steps, models["glm4_moe"], config, [responses])
    assert (metrics["routing/max_expert_load"], metrics["routing/unused_expert_fraction"]) == (2, 0.5)


def test_equal_tokens_with_other_choices_are_not_taken_for_each_other():
    response = ROUTED[0]
    other = replace(response, experts={0: (response.experts[0] + 1) % 4})
    assert len(set(to_batch([response, other, response]).segment_digests)) == 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], True),
        (["--no-enable-prefix-caching"], False),
        (["-pp", "2"], False),
        (["--pipeline-parallel-size=1"], True),
    ],
)
def test_it_is_on_wherever_vllm_can_report(arguments, expected):
    assert config_from({"rollout.vllm_args": json.dumps(arguments)}).replays_routing == expected


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    """Its episodes have several turns, and some go on in a second segment."""
    settings = tiny.run_settings(tmp_path_factory.mktemp("run"), models["deepseek_v3"])
    settings |= {"task.name": CHATTER, "task.max_turns": 6, "task.max_turn_tokens": 6, "task.max_context_tokens": 58}
    settings |= {"rollout.max_response_tokens": 200, "replay_buffer.steps": 2, "task.max_observation_tokens": 8}
    return settings, train(settings)


def test_a_run_replays_what_its_sampler_chose_in_every_turn_and_segment(run):
    settings, metrics = run
    assert [line["routing/mismatch_fraction"] for line in metrics[2:]] == [0, 0]
    path = settings["run.dir"] / "rollouts/step_000001.jsonl"
    episodes = read_batch(path, 4, tiny.TOKENS, Architecture.read(settings["model.path"]))
    assert max(len(episode.segments) for episode in episodes) > 1
    assert max(len(segment.turn_lengths) for episode in episodes for segment in episode.segments) > 1
    policy = reference.load_policy(settings["model.path"])
    for segment in (segment for episode in episodes for segment in episode.segments):
        with reference.routed_as(policy, segment.experts):
            policy(torch.tensor(segment.tokens)[None].long())
    assert len(policy.mismatches) > 1000 and not any(policy.mismatches)


def test_a_resume_restores_the_routers_bias_and_the_choices_in_the_replay_buffer(run, tmp_path):
    settings = run[0] | {"run.dir": tmp_path / "resumed"}
    train(settings | {"run.steps": 2})
    train(settings)
    assert_same_run(settings["run.dir"], run[0]["run.dir"])


def test_saved_rollouts_are_replayed_with_their_choices(run, tmp_path):
    settings, metrics = run
    again = train(settings | {"run.dir": tmp_path / "again", "run.replay": settings["run.dir"], "actor.lr": 0})
    assert again[-2]["actor/loss"] == pytest.approx(metrics[-2]["actor/loss"], abs=1e-6)
    # The first run's router had trained by its third step, and this one has not.
    assert again[-2]["routing/mismatch_fraction"] == 0 < again[-1]["routing/mismatch_fraction"]


def test_choices_that_do_not_fit_a_saved_line_are_refused(run, tmp_path):
    settings, _ = run
    lines = read_jsonl(settings["run.dir"] / "rollouts/step_000001.jsonl")
    lines[2]["prompt_tokens"].append(5)
    path = tiny.write_jsonl(tmp_path / "edited.jsonl", lines)
    with pytest.raises(UserError, match=r"line 3, .* its routed_experts are not"):
        read_batch(path, 4, tiny.TOKENS, Architecture.read(settings["model.path"]))
    assert read_batch(path, 4, tiny.TOKENS)[2].segments[0].experts is None
