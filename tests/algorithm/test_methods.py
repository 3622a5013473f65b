"""The overlays on real ranks: their gradients in any layout, their runs and what those store."""

import json
import math
import random
from dataclasses import replace
from statistics import fmean

import pytest
from support import formulas, reference, tiny
from support.batches import survivors, uneven_responses
from support.parity import assert_matches_reference, run_steps
from support.ranks import OVERLAYS, RankFailed, check_model, cli, config_from, layout, on_ranks, rank_count, train
from support.runs import assert_same_run
from support.tasks import CHATTER
from support.tiny import read_jsonl, write_jsonl
from support.updates import load_updates, save_updates

from megatron_easyppo.commands.starting_models import open_critic, starting_value_range
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.checkpoints import find_model
from megatron_easyppo.weights.convert import convert
from megatron_easyppo.weights.folder import ModelFolder

METHODS = {name: {"overlay": name} for name in OVERLAYS} | {
    "one_hot": {"critic.loss": "one_hot", "critic.filter_truncated": True},
    "two_hot": {"critic.loss": "two_hot", "actor.kl_in_reward": True, "actor.kl_coef": 0.3},
    "bernoulli": {"critic.loss": "bernoulli", "actor.epochs": 2, "actor.importance_cap": 1.1},
}
# Later mini-batches of the actor are clipped, and the limit is low enough for DAPO's penalty.
FAST = {"actor.lr": 5e-4, "critic.lr": 5e-4, "actor.lr_warmup_steps": 0, "critic.lr_warmup_steps": 0}
SMALL = FAST | {"rollout.max_response_tokens": 12, "model.micro_batch_tokens": 24, "advantage.vapo_alpha": 0.5}
LAYOUTS = {"one": layout(), "dp2": layout(data=2), "tp2-pp2": layout(tensor=2, pipeline=2)}


@pytest.fixture(scope="module")
def batches(model):
    """From a sampler that is close to the trainer for two responses in three."""
    policy, rng = reference.load_policy(model), random.Random(0)

    def sampled(response, drift):
        logprobs, _ = reference.logprobs_and_entropy(policy, response, tiny.TOKENS)
        return replace(response, sampler_logprobs=[min(0, q + rng.gauss(0, drift)) for q in logprobs.tolist()])

    return [[sampled(r, 0.1 if i % 3 else 3) for i, r in enumerate(uneven_responses(seed))] for seed in (0, 1)]


def run_each(world, folder, configs, batches):
    return {name: run_steps(world, folder, config, batches) for name, config in configs.items()}


def run_in(parallel, methods, model, batches):
    configs = {name: config_from(SMALL | settings | parallel) for name, settings in methods.items()}
    return on_ranks(rank_count(config_from(parallel)), run_each, model, configs, batches, timeout=600)


@pytest.fixture(scope="module", params=LAYOUTS)
def results(request, model, batches):
    return run_in(LAYOUTS[request.param], METHODS, model, batches)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_has_its_formulas_gradients_in_every_layout(results, model, batches, method):
    assert_matches_reference(results[method], model, config_from(SMALL | METHODS[method]), batches)
    _, metrics, _ = results[method]
    assert all(report["actor/grad_norm"] > 0.1 for report in metrics)


@pytest.fixture(scope="module")
def after_failures(model, batches):
    """Groups of 3, 1 and 2; then two lone episodes; then one, so that a rank and most mini-batches have none."""
    remaining = [survivors(batches[0], [0, 1, 2, 4, 6, 7]), survivors(batches[1], [2, 7]), survivors(batches[0], [4])]
    return run_in(layout(data=2), METHODS, model, remaining), remaining


@pytest.mark.parametrize("method", METHODS)
def test_every_method_has_its_formulas_gradients_on_what_failures_leave(after_failures, model, method):
    results, remaining = after_failures
    assert_matches_reference(results[method], model, config_from(SMALL | METHODS[method]), remaining)
    _, metrics, _ = results[method]
    assert all(math.isfinite(number) for report in metrics for number in report.values())


def test_whole_responses_and_bins_survive_context_parallelism(model, batches):
    methods = {name: METHODS[name] for name in ("gspo", "flash_reinforce", "easyppo_hl_gauss")}
    for name, result in run_in(layout(context=2), methods, model, batches).items():
        assert_matches_reference(result, model, config_from(SMALL | methods[name]), batches)


OWN_FUNCTIONS = """
import torch

def policy(logprobs, old_logprobs, advantages, clip_low, clip_high):
    ratio = (logprobs - old_logprobs).mean().exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)

def advantage(scores, groups):
    for group in groups.unique():
        scores[groups == group] -= scores[groups == group].mean()
    return scores

def critic(values, returns, **_):
    return (values - returns) ** 2 / 2

def errors(rewards, values, lengths):
    return torch.cat([r.flip(0).cumsum(0).flip(0) for r in rewards.split(lengths.tolist())]) - values
"""


def test_a_users_functions_need_no_knowledge_of_ranks(model, batches, tmp_path):
    """Each is a built-in one written another way: the policy loss is GSPO's sequence form."""
    (file := tmp_path / "own.py").write_text(OWN_FUNCTIONS)
    built_in = {"free": {"overlay": "gspo", "advantage.estimator": "dr_grpo"}, "critic": {"critic.value_clip": "null"}}
    own = {
        "free": {"overlay": "gspo", "actor.loss": f"{file}:policy", "advantage.estimator": f"{file}:advantage"},
        "critic": {"critic.loss": f"{file}:critic", "advantage.estimator": f"{file}:errors"},
    }
    for name, result in run_in(layout(pipeline=2, data=2), own, model, batches).items():
        assert_matches_reference(result, model, config_from(SMALL | built_in[name]), batches)


def test_a_users_function_is_checked_before_any_rank_starts(settings, tmp_path, cpu_environment):
    (tmp_path / "own.py").write_text("def loss(logprobs): return -logprobs.mean()")
    words = [*tiny.overrides(settings), "actor.loss=own:loss"]
    assert (
        "a number for each of the 5 actions" in cli("train", *words, status=2, cwd=tmp_path, env=cpu_environment).stderr
    )
    assert not settings["run.dir"].exists()


def require_only_an_actor(job):
    assert job.critic is None and job.actor.reference is None
    save_updates(job)


def test_a_run_without_critic_or_kl_builds_and_saves_neither(settings, model, tmp_path):
    settings |= {"overlay": "dr_grpo", "critic.only_steps": 30, "critic.path": "nowhere"}
    _, *rows = train(settings | {"run.dir": tmp_path / "unbroken"}, require_only_an_actor)
    trainer = reference.Trainer(model, config_from(settings), tiny.TOKENS, load_updates(tmp_path / "unbroken"))
    for row in rows:
        lines = read_jsonl(tmp_path / f"unbroken/rollouts/step_{row['step']:06}.jsonl")
        expected = trainer.step(reference.saved_responses(lines, 4))
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-4)
        assert not [name for name in row if "critic" in name or name == "actor/kl"]
    trainer.assert_same_updates()

    for steps in (2, 3):
        train(settings | {"run.steps": steps})
    assert_same_run(settings["run.dir"], tmp_path / "unbroken")
    assert not list(settings["run.dir"].glob("checkpoints/*/critic"))
    with pytest.raises(RankFailed, match="has no critic, but"):
        train(settings | {"overlay": "ppo", "critic.path": "null", "run.steps": 4})
    with pytest.raises(UserError, match="is from a method without a critic"):
        check_model(model, {"run.dir": tmp_path / "later", "critic.path": settings["run.dir"]})


def test_a_categorical_critic_resumes_exports_and_starts_a_later_run(settings, model, tmp_path):
    settings |= {"overlay": "easyppo_hl_gauss", "critic.bins": 11, "actor.kl_in_reward": True}
    run, config = settings["run.dir"], config_from(settings)
    assert "actor/kl" in train(settings | {"run.dir": tmp_path / "unbroken"})[-1]
    train(settings | {"run.steps": 2})
    train(settings | layout(tensor=2))
    assert_same_run(run, tmp_path / "unbroken", tolerance=1e-4)

    convert(find_model(str(run), critic=True), export := tmp_path / "export")
    critic, later = reference.load_exported_critic(export), {"run.dir": tmp_path / "later", "critic.path": export}
    assert list(map(float, critic.config.id2label.values())) == pytest.approx(formulas.centers(config))
    _, first = train(settings | later | {"run.steps": 1})
    errors = [
        formulas.decode(config, output) - response.reward
        for response in reference.saved_responses(read_jsonl(tmp_path / "later/rollouts/step_000001.jsonl"), 4)
        for output in reference.outputs_before_actions(critic, response)[0]
    ]
    assert first["critic/brier_score"] == pytest.approx(fmean(error**2 for error in errors), rel=1e-4)

    for change in ({"overlay": "easyppo"}, {"critic.bins": 12}, {"task.reward_range": [-1, 1]}):
        for origin in ({}, later | {"run.dir": tmp_path / "new"}):
            with pytest.raises(UserError, match="predicts 11 bins from"):
                check_model(model, settings | origin | change)


def test_a_stored_critic_keeps_its_bins_where_a_new_one_would_cover_the_penalty(settings, model):
    settings |= {"overlay": "hl_gauss", "advantage.overlong_buffer_fraction": 0.2, "run.steps": 1, "eval.every": 0}
    config = config_from(settings)
    assert config.value_support == pytest.approx((-1.2, 1.2))
    train(settings | {"critic.value_range": [0, 1]})
    open_critic(config, ModelFolder(model), on_gpus=False)
    assert starting_value_range(config) == [0, 1]


def test_dapo_refills_its_batches_and_resumes_at_the_right_prompt(settings, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def compute_score(solution_str, ground_truth, **_): return ground_truth % 2 * len(set(solution_str)) / 99"
    )
    settings |= {"overlay": "dapo", "rollout.placement": "separate", "eval.every": 0}
    rows = train(settings | {"run.dir": tmp_path / "unbroken"})
    for steps in (1, 3):
        train(settings | {"run.steps": steps})
    assert_same_run(settings["run.dir"], tmp_path / "unbroken")

    batches = [read_jsonl(path) for path in sorted((tmp_path / "unbroken/rollouts").iterdir())]
    for row, lines in zip(rows, batches, strict=True):  # two of the five prompts can earn a reward
        assert sorted(line["prompt_id"] for line in lines) == ["train:2"] * 4 + ["train:4"] * 4
        assert row["rollout/refills"] > 0 and row["reward/mean"] < fmean(line["reward"] for line in lines)
        penalties = [max(0, len(line["response_tokens"]) - 8) / 2 for line in lines]
        assert row["reward/overlong_penalty"] == pytest.approx(fmean(penalties))
    manifest = json.loads((settings["run.dir"] / "checkpoints/step_000003/checkpoint.json").read_text())
    assert 12 <= manifest["data_position"] <= 15


def test_targets_outside_the_support_are_warned_of_once(settings, tmp_path, cpu_environment):
    (tmp_path / "reward.py").write_text("def compute_score(**_): return -1")
    settings |= {"task.reward_range": [-1, 1], "critic.value_range": [0, 1]}
    output = cli("train", "algorithm/hl_gauss", *tiny.overrides(settings), env=cpu_environment).stdout
    assert output.count("targets lie outside its support [-0.1, 1.1]") == 1
    for row in read_jsonl(settings["run.dir"] / "metrics.jsonl")[1:]:
        assert row["critic/targets_outside_support"] == 8 * row["response/mean_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_overlay_raises_the_reward(settings, overlay):
    samples = config_from({"overlay": overlay}).rollout.samples_per_prompt
    batch = {"rollout.samples_per_prompt": samples, "rollout.prompts_per_step": 32 // samples}
    schedule = {"run.steps": 30, "eval.every": 30, "eval.samples_per_prompt": 32, "actor.lr": 2e-3}
    rows = train(settings | batch | schedule | {"overlay": overlay})
    before, after = (rows[index]["eval/heldout/reward"] for index in (0, -1))
    print(f"| `{overlay}` | {before:.2f} | {after:.2f} |")
    assert after > before + 0.3


def test_the_overlong_penalty_counts_observations_as_the_length_limit_does(settings):
    write_jsonl(settings["data.train"], [{"prompt": "Go", "answer": role} for role in ("inline", "user")])
    del settings["task.reward"]
    settings |= {"task.name": CHATTER, "task.max_turns": 50, "task.max_turn_tokens": 2, "task.workers": 1}
    settings |= {"rollout.max_response_tokens": 40, "advantage.overlong_buffer_fraction": 0.2}
    (row,) = train(settings | {"run.steps": 1, "eval.every": 0})
    # Every episode runs into the limit, and most of its tokens are observations.
    assert row["response/max_tokens"] < 20 and row["response/truncated_fraction"] == 1
    assert row["reward/overlong_penalty"] == 1
