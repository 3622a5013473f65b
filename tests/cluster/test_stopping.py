"""Signals, time limits and SIGKILL: whenever a job ends, the same command finishes the same run."""

import os
import random
import signal
import time
from types import SimpleNamespace

import psutil
import pytest
from support.ranks import RankFailed, cli, layout, processes_of, running, started, train, wait_for
from support.runs import SCHEDULE, assert_same_run, saved_steps
from support.tiny import overrides, read_jsonl

from megatron_easyppo.cluster.deadline import Deadline
from megatron_easyppo.errors import Stopped

# A real signal is sent from inside the phase in question, so that it cannot miss.
SIGNALLER = """
import os, signal, sys, time
from pathlib import Path

def install():
    from megatron_easyppo.cluster.mailbox import Mailbox
    import megatron_easyppo.train as loop
    train = loop.train

    def signalling(job):
        owner, method, updates = {
            "generation": (job.sampling.engine, "sampling", 1),
            "update": (job.actor.optimizer, "step", 2),
            "evaluation": (job.sampling.evaluation, "run", 3),
            "saving": (job.critic.optimizer, "snapshot", 3),
        }[os.environ["PHASE"]]
        original = getattr(owner, method)

        def hook(*arguments):
            if job.critic.optimizer.updates == updates:
                os.kill(os.getppid(), int(os.environ["SIGNAL"]))
                while not Mailbox(Path(sys.orig_argv[-1]).parent).stop_is_requested():
                    time.sleep(0.05)
            return original(*arguments)

        setattr(owner, method, hook)
        train(job)

    loop.train = signalling

if sys.orig_argv[-1].endswith("launch_0"):
    install()
"""


@pytest.fixture
def settings(settings):
    return settings | SCHEDULE


@pytest.fixture(autouse=True, scope="module")
def signals_reach_the_launcher():
    """Under `nohup pytest &` it would inherit these as ignored. A handler that does nothing is not inherited."""
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.mark.parametrize(
    ("phase", "number", "status", "saved"),
    [
        ("generation", signal.SIGTERM, 143, 1),
        pytest.param("update", signal.SIGINT, 130, 3, marks=pytest.mark.slow),
        pytest.param("evaluation", signal.SIGUSR1, 75, 4, marks=pytest.mark.slow),
        ("saving", signal.SIGHUP, 129, 3),
    ],
)
def test_a_signal_in_any_phase_stops_all_ranks_at_a_saved_step(
    settings, unbroken, cpu_environment, tmp_path, phase, number, status, saved
):
    (tmp_path / "sitecustomize.py").write_text(SIGNALLER)
    environment = cpu_environment | {
        "PYTHONPATH": f"{tmp_path}:{cpu_environment['PYTHONPATH']}",
        "PHASE": phase,
        "SIGNAL": str(int(number)),
    }
    settings |= layout(pipeline=2) | {"run.save_every": 3, "model.offload": True}
    run = settings["run.dir"]
    assert f"Step {saved} is saved" in cli("train", *overrides(settings), env=environment, status=status).stderr
    assert saved_steps(run)[-1] == f"step_{saved:06}" and not processes_of(run)
    last = read_jsonl(run / "metrics.jsonl")[-1]
    assert last["step"] == saved and "eval/heldout/reward" not in last  # step 4's is left to the next job
    train(settings)
    assert_same_run(run, unbroken, tolerance=1e-4)


def test_a_stop_before_training_does_not_wait_for_the_start_up(settings, cpu_environment, tmp_path):
    (stop := tmp_path / "stop").touch()
    result = cli("train", *overrides(settings), f"--stop-file={stop}", env=cpu_environment, status=75)
    assert result.stderr == "stopped before training began\n"


def test_a_time_limit_that_allows_no_step_is_an_error_and_not_a_reason_to_requeue(settings, cpu_environment):
    result = cli("train", *overrides(settings), f"--deadline={time.time() + 25}", env=cpu_environment, status=1)
    assert "the time limit is too short" in result.stderr


def test_a_second_ctrl_c_does_not_wait_for_the_step(settings, cpu_environment):
    with running(settings, cpu_environment) as launcher:
        for pid in processes_of(settings["run.dir"]):
            os.kill(pid, signal.SIGSTOP)
        for _ in range(2):
            assert launcher.poll() is None
            launcher.send_signal(signal.SIGINT)
            time.sleep(1)
        assert launcher.wait(30) == 130
    assert not processes_of(settings["run.dir"])


def stopwatch(step, **phases):
    return SimpleNamespace(elapsed=lambda: step, seconds=lambda phase: phases.get(phase, 0))


def test_the_deadline_allows_for_the_longest_step_two_saves_and_the_actors_first_update():
    def fits(seconds, check, *arguments):
        deadline = Deadline(time.time() + seconds, lambda: False)
        deadline.record_save(50)
        deadline.record_step(stopwatch(900, rollout=400, eval=300, critic=100), actor_trained=False)
        deadline.record_step(stopwatch(10, rollout=5), actor_trained=True)
        try:
            check(deadline, *arguments)
        except Stopped:
            return False
        return True

    for needed, *call in [
        (400 + 400 + 100, Deadline.require_time_for_a_step, False),
        (400 + 400 + 300 + 100, Deadline.require_time_for_a_step, True),
        (400 + 100, Deadline.require_time_for_the_updates),
    ]:
        assert fits(1.25 * needed + 35, *call) and not fits(1.25 * needed + 25, *call)


def take_1000_seconds_over_step_2(job):
    record = job.deadline.record_step

    def slow(watch, actor_trained):
        record(stopwatch(1000, rollout=1000) if job.critic.optimizer.updates == 2 else watch, actor_trained)

    job.deadline.record_step = slow


def test_a_step_that_would_not_fit_is_not_begun(settings, unbroken):
    settings |= layout(pipeline=2) | {"run.save_every": 0}
    with pytest.raises(RankFailed, match=r"Stopped: stopped \d+ s before the time limit"):
        train(settings, take_1000_seconds_over_step_2, deadline=time.time() + 1200)
    assert saved_steps(settings["run.dir"]) == ["step_000001", "step_000002"]  # the first one timed a save
    assert not (settings["run.dir"] / "rollouts/step_000003.jsonl").exists()
    train(settings)
    assert_same_run(settings["run.dir"], unbroken, tolerance=1e-4)


def kill_at_random_moments(settings, environment, tmp_path, kills):
    """The launcher, a rank or every process; in a save, at a random time in a step, or during the start-up."""
    settings |= layout(pipeline=2) | {"run.steps": 4 * kills, "run.save_every": 1, "run.keep_last": 1}
    run, words, chance = settings["run.dir"], overrides(settings), random.Random(kills)
    for kill in range(kills):
        saved = max((int(path.name[5:]) for path in run.glob("checkpoints/step_??????")), default=0)
        with started("train", *words, env=environment) as launcher:
            if kill % 5 == 4:
                time.sleep(chance.uniform(0, 15))
            elif kill % 2:
                # Not the next step's draft, which the last kill may have left.
                draft = f"checkpoints/step_{saved + 2:06}*/critic"
                wait_for(lambda draft=draft: any(run.glob(draft)), 120, 0.002)
                time.sleep(chance.uniform(0, 0.4))
            else:
                wait_for((run / f"checkpoints/step_{saved + 1:06}").exists, 120, 0.01)
                time.sleep(chance.uniform(0, 0.8))
            everyone = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
            ranks = [process for process in everyone if process.ppid() == launcher.pid]
            for victim in [everyone, everyone[:1], ranks[-1:] or everyone][kill % 3]:
                victim.kill()
            assert launcher.wait(60) != 0
        wait_for(lambda: not processes_of(run), 30)
        print(f"kill {kill} left {sorted(path.name for path in run.glob('checkpoints/*'))}")
    cli("train", *words, env=environment)
    cli("train", *overrides(settings | {"run.dir": tmp_path / "unbroken"}), env=environment)
    assert_same_run(run, tmp_path / "unbroken")


def test_sigkill_at_3_random_moments_changes_nothing(settings, cpu_environment, tmp_path):
    kill_at_random_moments(settings, cpu_environment, tmp_path, 3)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_sigkill_at_20_random_moments_changes_nothing(settings, cpu_environment, tmp_path):
    kill_at_random_moments(settings, cpu_environment, tmp_path, 20)
