"""Lost, frozen and slow processes and nodes, on launchers that are started by hand."""

import asyncio
import os
import signal
import socket
import time
from contextlib import ExitStack
from functools import partial

import psutil
import pytest
from support.ranks import (
    RankFailed,
    cli,
    has_reached,
    layout,
    processes_of,
    running,
    started,
    train,
    two_nodes,
    wait_for,
)
from support.runs import SCHEDULE, assert_same_run
from support.tiny import overrides

HOST = socket.gethostname()


def rank_1(run):
    (pid,) = processes_of(run / "logs/rank_1.log")
    return pid


@pytest.mark.parametrize(
    ("victim", "number", "message"),
    [
        (
            "rank",
            signal.SIGKILL,
            f"trainer rank 1 on {HOST} was killed by SIGKILL, as happens when a job runs out of host memory. "
            "From its log, {run}/logs/rank_1.log",
        ),
        (
            "rank",
            signal.SIGSTOP,
            f"trainer rank 1 on {HOST} has been frozen for 10 s. Its log is {{run}}/logs/rank_1.log",
        ),
        pytest.param(
            "launcher",
            signal.SIGSTOP,
            f"the launcher on node 1 ({HOST}) has not answered for 10 s",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["killed rank", "frozen rank", "frozen node"],
)
def test_a_loss_on_one_node_ends_the_job_on_both_and_is_named(settings, cpu_environment, victim, number, message):
    settings |= layout(pipeline=2) | {"run.steps": 10_000, "run.hang_timeout_seconds": 20}
    run = settings["run.dir"]
    with two_nodes(settings, cpu_environment) as launchers:
        wait_for(partial(has_reached, run, 2), 200)
        os.kill(rank_1(run) if victim == "rank" else launchers[1].pid, number)
        for launcher in launchers if victim == "rank" else launchers[:1]:
            assert launcher.wait(40) == 1
            assert message.format(run=run) in launcher.stderr.read()
    wait_for(lambda: not processes_of(run), 10)
    assert "most recent call first" in (run / "logs/rank_0.log").read_text()


def test_nodes_with_different_settings_are_refused_and_a_stranger_cannot_join(settings, cpu_environment):
    (run := settings["run.dir"]).mkdir()
    (run / ".invitation").write_text('{"port": 0, "key": "of an earlier job"}')
    flags = ["--nodes=2", "--head=127.0.0.1"]
    with started("train", *overrides(settings), *flags, "--node-rank=0", env=cpu_environment) as head:
        wait_for(lambda: psutil.Process(head.pid).net_connections(), 60)
        time.sleep(0.5)
        assert (run / ".invitation").stat().st_mode & 0o077 == 0
        with socket.create_connection(psutil.Process(head.pid).net_connections()[0].laddr) as stranger:
            stranger.sendall(b"\0\0\0\5guess")
        other = overrides(settings | {"actor.lr": 0.5})
        error = cli("train", *other, *flags, "--node-rank=1", env=cpu_environment, status=2).stderr
        assert f"actor.lr is 0.001 on {HOST}, but 0.5 on {HOST}" in error and head.wait(30) == 2
    assert not (run / ".invitation").exists()


def hang_rank_1(owner, method, job):
    if job.world.rank == 1:
        original = getattr(getattr(job, owner), method)
        setattr(getattr(job, owner), method, lambda *given: (method == "update" and original(*given), time.sleep(1000)))


@pytest.mark.parametrize(
    ("owner", "method", "message"),
    [
        ("critic", "predict_values", "Timed out"),
        ("batches", "prefetch", "Ranks 1 failed"),
        ("critic", "update", "Ranks 1 failed"),
    ],
)
def test_a_rank_that_never_reaches_a_collective_ends_the_job(settings, owner, method, message):
    with pytest.raises(RankFailed, match=message):
        train(settings | layout(pipeline=2) | {"run.hang_timeout_seconds": 5}, partial(hang_rank_1, owner, method))


def sample_slowly(job):
    async def slow(prompts, samples, params, occasion, *others):
        await asyncio.sleep(8 * (occasion == "train/2"))
        return await original(prompts, samples, params, occasion, *others)

    if sampler := job.sampling.sampler:
        original, sampler.sample = sampler.sample, slow


@pytest.mark.parametrize("placement", ["colocated", "separate"])
def test_a_rollout_may_outlast_the_collectives_timeout(settings, unbroken, placement):
    settings |= SCHEDULE | layout(pipeline=2) | {"run.hang_timeout_seconds": 5, "rollout.placement": placement}
    assert train(settings, sample_slowly)[2]["time/rollout"] > 5
    assert_same_run(settings["run.dir"], unbroken, tolerance=1e-4)


def test_a_job_keeps_to_its_cores_and_its_folder_and_dies_with_its_launcher(settings, cpu_environment):
    run, cores = settings["run.dir"], os.sched_getaffinity(0)
    environment = {name: value for name, value in cpu_environment.items() if name != "OMP_NUM_THREADS"}
    with ExitStack() as stack:
        os.sched_setaffinity(0, {min(cores)})
        stack.callback(os.sched_setaffinity, 0, cores)
        launcher = stack.enter_context(running(settings, environment))
        os.sched_setaffinity(0, cores)
        (rank,) = psutil.Process(launcher.pid).children()
        assert rank.environ()["OMP_NUM_THREADS"] == "1"
        modules = sorted(child.cmdline()[-2].removeprefix("megatron_easyppo.") for child in rank.children())
        assert modules == ["episodes.worker", "tasks.processes.starter"]

        error = cli("train", *overrides(settings), env=cpu_environment, status=2).stderr
        assert f"another job is running in {run} (process {launcher.pid} on {HOST})" in error
        launcher.kill()
    wait_for(lambda: not processes_of(run), 20)
