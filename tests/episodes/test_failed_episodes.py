"""A failed episode does not count as a wrong answer, and no failure outside the trainer loses a finished step."""

import json
import os
import signal
from contextlib import asynccontextmanager
from functools import partial
from statistics import fmean

import psutil
import pytest
from support import tiny
from support.ranks import RankFailed, cli, layout, train
from support.runs import SCHEDULE, STEPS, assert_same_run, saved_steps, without_times
from support.tiny import overrides, read_jsonl
from support.updates import save_updates
from support.whole_runs import assert_trained_as_the_reference_does, batch_of

from megatron_easyppo.errors import ServerFailed

FAILS_A_THIRD = f"""
import zlib
{tiny.REWARD.replace("compute_score", "verdict")}

async def compute_score(solution_str):
    if zlib.crc32(solution_str.encode()) % 3 == 0:
        raise ValueError("the judge gave no verdict")
    return {{"score": verdict("", solution_str, ""), "length": len(solution_str)}}
"""


@pytest.fixture
def unreliable(settings, tmp_path):
    (tmp_path / "reward.py").write_text(FAILS_A_THIRD)
    return settings | {"rollout.prompts_per_step": 4, "task.max_error_fraction": 0.9, "task.workers": 1}


@pytest.mark.parametrize("changes", [layout(data=2), {"overlay": "grpo"}], ids=["easyppo", "grpo"])
def test_a_judge_that_fails_a_third_gives_the_gradient_of_the_batch_without_those(unreliable, changes, tmp_path):
    settings = unreliable | changes | {"eval.every": 0}
    rows = train(settings, save_updates)
    assert_trained_as_the_reference_does(settings, rows)
    for row in rows:
        lines = batch_of(settings["run.dir"], row["step"])
        scored = [line for line in lines if line["reward"] is not None]
        assert all((line["reward"] is None) == ("no verdict" in (line["error"] or "")) for line in lines)
        assert row["reward/errors"] == len(lines) - len(scored) > 0
        assert row["reward/mean"] == pytest.approx(fmean(line["reward"] for line in scored))
        assert row["reward/extra/length"] == pytest.approx(fmean(len(line["text"]) for line in scored))

    replayed = train(settings | {"run.dir": tmp_path / "replay", "run.replay": settings["run.dir"]})
    assert without_times(replayed) == [pytest.approx(row, abs=1e-6) for row in without_times(rows)]


def test_a_failure_reward_is_trained_on_and_the_failure_is_still_counted(unreliable):
    settings = unreliable | {"task.failure_reward": 0.25, "run.steps": 2, "eval.every": 0}
    rows = train(settings, save_updates)
    assert_trained_as_the_reference_does(settings, rows)
    lines = batch_of(settings["run.dir"], 2)
    assert [line["reward"] for line in lines if line["error"]] == [0.25] * rows[1]["reward/errors"] != []
    assert rows[1]["reward/mean"] == pytest.approx(fmean(line["reward"] for line in lines))


def test_an_evaluation_counts_its_failures_and_scores_the_rest(unreliable, cpu_environment):
    cli("eval", *overrides(unreliable | {"eval.samples_per_prompt": 8}), env=cpu_environment)
    summary = json.loads((unreliable["run.dir"] / "eval.json").read_text())
    by_problem = [result["rewards"] for result in read_jsonl(unreliable["run.dir"] / "eval/heldout.jsonl")]
    scored = [[reward for reward in rewards if reward is not None] for rewards in by_problem]
    assert summary["eval/heldout/errors"] == summary["scores"]["heldout"]["errors"] == 16 - sum(map(len, scored)) > 0
    assert summary["eval/heldout/reward"] == pytest.approx(fmean(reward for own in scored for reward in own))
    assert summary["scores"]["heldout"]["avg@8"]["mean"] == pytest.approx(fmean(map(fmean, scored)))


def test_a_batch_with_no_reward_at_all_is_not_trained_on(settings, tmp_path):
    (tmp_path / "reward.py").write_text("def compute_score(solution_str): return 1 / 0")
    with pytest.raises(RankFailed, match=r"no episode of step 1 has a reward to train on.*ZeroDivisionError"):
        train(settings | {"task.max_error_fraction": 1.0})


DOWN_WHILE_THE_SIGN_IS_UP = f"""
import os
{tiny.REWARD.replace("compute_score", "verdict")}

def compute_score(solution_str):
    if os.path.exists(os.path.dirname(__file__) + "/sign"):
        raise ConnectionError("the judge is down")
    return verdict("", solution_str, "")
"""


def raise_the_sign_in_step_4(sign, job):
    update = job.actor.update

    def update_and_raise(*arguments):
        if job.critic.optimizer.updates == 3:
            sign.touch()
        return update(*arguments)

    job.actor.update = update_and_raise


def test_an_outage_in_an_evaluation_loses_no_step_and_the_next_job_makes_it_up(settings, unbroken, tmp_path):
    (tmp_path / "reward.py").write_text(DOWN_WHILE_THE_SIGN_IS_UP)
    settings |= SCHEDULE | {"run.save_every": 0, "task.retries": 0}
    with pytest.raises(RankFailed, match=r"the judge is down\nStep 4 is saved"):
        train(settings, partial(raise_the_sign_in_step_4, tmp_path / "sign"))
    assert saved_steps(settings["run.dir"]) == ["step_000004"]
    (tmp_path / "sign").unlink()
    train(settings)
    assert_same_run(settings["run.dir"], unbroken)


def kill_the_workers_as_step_2_is_sampled(job):
    sampling, killed = job.sampling.engine.sampling, []

    class KillsAfterItsFirstReply:
        def __init__(self, stream):
            self.stream, self.server, self.close = stream, None, stream.close

        async def generate(self, request):
            completion = await self.stream.generate(request)
            if job.critic.optimizer.updates == 1 and not killed:
                killed.extend(psutil.Process().children(recursive=True))
                assert len(killed) >= 5  # two episode workers, and two reward processes with their starter
                for process in killed:
                    os.kill(process.pid, signal.SIGKILL)
            return completion

    @asynccontextmanager
    async def deadly():
        async with sampling() as open_stream:
            yield lambda *options: KillsAfterItsFirstReply(open_stream(*options))

    job.sampling.engine.sampling = deadly


def test_killed_workers_are_replaced_and_change_nothing(settings, unbroken):
    train(settings | SCHEDULE | {"task.workers": 2}, kill_the_workers_as_step_2_is_sampled)
    assert_same_run(settings["run.dir"], unbroken, tolerance=1e-5)


def lose_the_sampler_in_the_last_step(job):
    push = job.sampling.weight_sync.push

    def push_or_fail(weights, step):
        if step == job.config.run.steps:
            raise ServerFailed("the server is gone")
        push(weights, step)

    job.sampling.weight_sync.push = push_or_fail


def test_the_last_step_syncs_only_for_an_evaluation_and_is_saved_if_that_fails(settings, tmp_path):
    settings |= {"run.save_every": 0, "run.steps": 2}
    assert "critic/loss" in train(settings | {"eval.every": 0}, lose_the_sampler_in_the_last_step)[-1]
    with pytest.raises(RankFailed, match=r"the server is gone\nThe last step is saved"):
        train(settings | {"run.dir": tmp_path / "evaluated"}, lose_the_sampler_in_the_last_step)
    assert saved_steps(settings["run.dir"]) == saved_steps(tmp_path / "evaluated") == ["step_000002"]


def fail_in_step_3(where, job):
    """Raise an error in step 3, before either optimizer has stepped."""
    owner, method = {"values": (job.critic, "predict_values"), "sampler": (job.sampler_check, "on_batch")}[where]
    original = getattr(owner, method)
    setattr(owner, method, lambda *given: 1 / (job.critic.optimizer.updates - 2) and original(*given))


@pytest.mark.parametrize("where", ["values", "sampler"])
def test_an_unforeseen_error_on_all_ranks_saves_the_step_before_it(settings, unbroken, where):
    settings |= SCHEDULE | layout(pipeline=2) | {"run.save_every": 0, "model.offload": True}
    with pytest.raises(RankFailed, match="ZeroDivisionError"):
        train(settings, partial(fail_in_step_3, where))
    assert saved_steps(settings["run.dir"]) == ["step_000002"]
    assert len(train(settings)) == 1 + STEPS
    assert_same_run(settings["run.dir"], unbroken, tolerance=1e-4)


def break_the_sampler_in_an_evaluation(job):
    if job.world.is_leader:
        sample = job.sampling.sampler.sample_rows
        job.sampling.sampler.sample_rows = lambda *given: 1 / (given[-1] != "eval/heldout/2") and sample(*given)


def test_an_unforeseen_error_in_sampling_on_rank_0_alone_loses_no_step(settings):
    with pytest.raises(RankFailed, match=r"sampling failed with ZeroDivisionError.*\n.*\nStep 2 is saved"):
        train(settings | layout(pipeline=2) | {"run.save_every": 0}, break_the_sampler_in_an_evaluation)
    assert saved_steps(settings["run.dir"]) == ["step_000002"]
