"""Episodes that outgrow the context, one sample for each prompt, and asynchronous rollouts."""

import re
import time
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import fmean, pstdev
from types import SimpleNamespace

import pytest
from support import tiny
from support.ranks import RankFailed, config_from, layout, train
from support.runs import assert_same_rollouts
from support.tasks import CHATTER
from support.updates import save_updates
from support.whole_runs import assert_trained_as_the_reference_does, batch_of, swap_gate_and_up, tamper_with_the_sync

from megatron_easyppo.algorithm.sampler_check import SamplerCheck
from megatron_easyppo.episodes.fresh_samples import FreshSamples
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.prompts import Prompts

TURNS = 9
AHEAD = {"rollout.placement": "separate", "rollout.max_staleness_steps": 1}


@pytest.fixture
def long_settings(settings):
    tiny.write_jsonl(settings["data.train"], [{"prompt": "Go", "answer": role} for role in ("inline", "user")])
    del settings["task.reward"]
    return settings | {
        "task.name": CHATTER.replace("Chatter", "Paid"),
        "task.reward_range": [0, 1.5],
        "task.workers": 1,
        "task.max_turns": TURNS,
        "task.max_turn_tokens": 4,
        "task.max_observation_tokens": 7,
        "task.summary_request": "Sum",
        "rollout.samples_per_prompt": 2,
        "rollout.max_response_tokens": 2000,  # far beyond the model's 512 positions
        "advantage.gamma": 0.95,
        "advantage.lambda": 0.9,
        "actor.filter_truncated": False,
        "actor.lr": 3e-4,
        "critic.lr": 1e-4,
        "run.steps": 2,
        "eval.every": 0,
    }


@pytest.mark.parametrize(("compaction", "window"), [("drop_turns", 64), ("summary", 100)])
def test_an_episode_goes_on_in_segments_that_each_fit_the_window(long_settings, compaction, window):
    settings = long_settings | {"task.compaction": compaction, "task.max_context_tokens": window}
    rows, decode = train(settings, save_updates), tiny.make_tokenizer().decode
    assert_trained_as_the_reference_does(settings, rows)

    lines = batch_of(settings["run.dir"], 2)
    episodes = [[line, *line["later_segments"]] for line in lines]
    for line, segments in zip(lines, episodes, strict=True):
        assert len(segments) > 1 and all(len(s["prompt_tokens"] + s["response_tokens"]) <= window for s in segments)
        *paid, score = [reward for segment in segments for reward in segment["rewards"] if reward] + [0] * (
            not segments[-1]["rewards"][-1]
        )
        assert paid == [turn / 100 for turn in range(1, TURNS)] and line["reward"] == pytest.approx(sum(paid) + score)
        for before, after in pairwise(segments):
            prompt, kept = (after["prompt_tokens"][part] for part in (slice(20), slice(20, None)))
            assert prompt == line["prompt_tokens"]
            # What the model wrote last comes back with its own ids, and then the reply that it has not yet answered.
            last = before["response_tokens"][
                -before["action_mask"][::-1].index(0) if 0 in before["action_mask"] else 0 :
            ]
            assert any(kept[start : start + len(last) - 1] == last[:-1] for start in range(len(kept)))
            assert re.search(r"#\d< /s>(\[assistant\])?$", decode(kept))
            assert ("\n\nSum\n" in decode(before["response_tokens"])) == (compaction == "summary")

    lengths = [sum(len(segment["logprobs"]) for segment in segments) for segments in episodes]
    coverage = {"mean_segments": fmean(map(len, episodes)), "mean_turns": TURNS, "std_tokens": pstdev(lengths)}
    coverage |= {"max_tokens": max(lengths), "distinct_fraction": 1}
    assert {name: rows[1][f"response/{name}"] for name in coverage} == pytest.approx(coverage)
    assert 0.5 < rows[1]["response/distinct_calls_fraction"] <= 1


def test_compacted_single_samples_resume_in_another_layout(long_settings, tmp_path):
    settings = long_settings | {
        "overlay": "easyppo_hl_gauss",
        "critic.spread": "predicted",
        "critic.head_init_std": 0.5,
    }
    settings |= {"rollout.samples_per_prompt": 1, "critic.mini_batches": 2, "critic.bins": 11}
    settings |= {"task.compaction": "summary", "task.max_context_tokens": 100}
    tiny.write_jsonl(settings["data.train"], [{"prompt": p, "answer": "user"} for p in ("Go", "Run")])
    unbroken = settings | {"run.dir": tmp_path / "unbroken"}
    assert_trained_as_the_reference_does(unbroken, train(unbroken, save_updates))
    train(settings | {"run.steps": 1}, save_updates)
    assert_trained_as_the_reference_does(settings, train(settings | layout(pipeline=2, data=2), save_updates))
    assert_same_rollouts(settings["run.dir"], tmp_path / "unbroken")


def test_the_length_limit_counts_every_segment_and_takes_back_the_turns_rewards(long_settings):
    limits = {"task.max_context_tokens": 64, "rollout.max_response_tokens": 60, "task.truncated_reward": 0.5}
    (row,) = train(long_settings | limits | {"run.steps": 1})
    assert row["response/truncated_fraction"] == 1 and row["response/mean_segments"] > 1
    assert 1 < row["response/max_turns"] < TURNS and row["reward/mean"] == 0.5


def test_nothing_is_summarised_while_the_rest_of_the_episode_fits(long_settings):
    limits = {"task.max_context_tokens": 100, "rollout.max_response_tokens": 80, "task.compaction": "summary"}
    train(long_settings | limits | {"run.steps": 1})
    for line in batch_of(long_settings["run.dir"], 1):
        assert len(line["response_tokens"]) > 50 and "Sum" not in tiny.make_tokenizer().decode(line["response_tokens"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task.max_context_tokens": 30}, "drop_turns needs 35: the longest prompt"),
        ({"task.max_context_tokens": 40, "task.compaction": "summary"}, "summary needs 49"),
        ({"task.max_context_tokens": 600}, "exceeds the model's max_position_embeddings"),
        ({"task.max_context_tokens": 64, "task.max_turn_tokens": "null"}, "needs task.max_turn_tokens"),
        ({}, "task.max_context_tokens lets an episode outgrow"),
        ({"critic.spread": "predicted"}, "predicts a distribution"),
        ({"rollout.samples_per_prompt": 1, "critic.mini_batches": 1}, "critic.spread=predicted"),
        ({"rollout.max_staleness_steps": 1}, "rollout.placement=separate"),
        (AHEAD, "needs a correction"),
        (AHEAD | {"overlay": "impala", "rollout.dynamic_sampling": True}, "dynamic_sampling=false"),
        ({"overlay": "impala", "actor.importance_cap": 2}, "already corrects"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(long_settings, changes, message):
    with pytest.raises(UserError, match=message):
        Prompts(config_from(long_settings | changes), tiny.make_tokenizer(), tiny.TOKENS, 512, with_eval=False)


def prompts_of(run, steps):
    return [[line["prompt_id"] for line in batch_of(run, step)] for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    ("method", "bound", "parallel"),
    [
        ({"overlay": "impala"}, 2, layout(pipeline=2)),
        ({"actor.importance_cap": 2}, 1, layout()),
        pytest.param(
            {"overlay": "flash_reinforce", "actor.gate_divergence": 1e-4}, 1, layout(data=2), marks=pytest.mark.slow
        ),
    ],
    ids=["vtrace", "importance sampling", "gate"],
)
def test_stale_batches_are_corrected_and_a_resume_loses_no_prompt(settings, unbroken, method, bound, parallel):
    settings |= AHEAD | method | parallel | {"rollout.max_staleness_steps": bound, "critic.only_steps": 0}
    settings |= {"actor.lr": 3e-4, "critic.lr": 1e-4, "eval.every": 0}
    train(settings | {"run.steps": 3}, save_updates)
    rows = train(settings | {"run.steps": 5}, save_updates)
    assert_trained_as_the_reference_does(settings, rows, on_policy=False)
    assert prompts_of(settings["run.dir"], 5) == prompts_of(unbroken, 5)

    for row in rows:
        lags = [
            row["step"] - 1 - v for line in batch_of(settings["run.dir"], row["step"]) for v in line["weight_versions"]
        ]
        assert (row["rollout/mean_staleness"], row["rollout/max_staleness"]) == pytest.approx((fmean(lags), max(lags)))
        assert 0 <= min(lags) <= max(lags) <= bound and row["rollout/fresh_logprob_gap"] < 1e-4
        assert (row["rollout/logprob_gap"] > 1e-3) == (max(lags) > 0)
    assert any(row["rollout/max_staleness"] for row in rows)


def test_a_faulty_sync_is_not_taken_for_staleness(settings):
    with pytest.raises(RankFailed, match="log-probs differ from the trainer's"):
        train(settings | AHEAD | {"overlay": "impala"}, partial(tamper_with_the_sync, swap_gate_and_up))


def spoil_one_of_eight_servers(job):
    """Make one server's log-prob gap exceed the limit, while the mean of all eight does not."""
    sampling = job.sampling
    of_eight = FreshSamples(job.config, sampling.leader, job.prompts, sampling.engine, 8, lambda: None)

    def spoilt(progress):
        batch = of_eight.collect(progress)
        assert len(batch.groups.unique()) == 8
        batch.sampler_logprobs[batch.for_each_action(batch.groups == 5)] += 0.2
        return batch

    samples = SimpleNamespace(prefetch=of_eight.prefetch, collect=spoilt)
    return replace(job, sampler_check=SamplerCheck(job.config, job.actor, samples))


def test_one_faulty_server_of_many_is_noticed(settings):
    with pytest.raises(RankFailed, match=r"differ from the trainer's by 0\.2 "):
        train(settings | AHEAD | {"overlay": "impala", "rollout.max_logprob_gap": 0.1}, spoil_one_of_eight_servers)


def hold_the_sampler_for_a_while(job):
    if engine := job.sampling.engine:
        load = engine.load
        engine.load = lambda *arguments: (time.sleep(20), load(*arguments))


@pytest.mark.slow
def test_a_sync_may_wait_for_the_sampler_beyond_the_timeout_of_a_collective(settings):
    changes = {"overlay": "impala", "run.hang_timeout_seconds": 10, "run.steps": 1, "eval.every": 0}
    assert len(train(settings | AHEAD | layout(tensor=2) | changes, hold_the_sampler_for_a_while)) == 1
