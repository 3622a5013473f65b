"""The guard names what moved first, leaves healthy runs alone, and keeps what is needed to go back."""

import json
import math
import shlex
import shutil
from functools import partial

import numpy as np
import pytest
from support.curves import after, climbing, noisy
from support.ranks import RankFailed, cli, config_from, layout, train
from support.runs import saved_steps, without_times
from support.tiny import overrides, read_jsonl
from support.whole_runs import request_a_shutdown
from transformers import AutoTokenizer

from megatron_easyppo import event_loop
from megatron_easyppo.episodes import archive
from megatron_easyppo.episodes.episode import Episode, Segment
from megatron_easyppo.episodes.nodes import EpisodeNodes
from megatron_easyppo.errors import RunError
from megatron_easyppo.guard.alarms import CollapseDetector
from megatron_easyppo.runs.folder import RunFolder

FALL = {"reward": after(80, lambda value, _: value / 4)}
STALL = after(40, lambda value, since: value - 0.4 * 0.98**40 * (1 - 0.98**since))


def alarms(rows, **settings):
    return CollapseDetector(config_from({f"guard.{key}": value for key, value in settings.items()}), rows).alarms


def test_healthy_runs_raise_no_alarm():
    assert [seed for seed in range(30) if alarms(climbing(300, seed))] == []


def false_alarms(steps, standard_deviation, seeds):
    config = config_from({"guard.signals": "[reward]"})
    runs = (noisy(steps, lambda _: 0.35, standard_deviation, f"{standard_deviation} {seed}") for seed in range(seeds))
    return sum(bool(CollapseDetector(config, rows).alarms) for rows in runs)


def test_noise_is_no_collapse_in_a_long_run_or_at_its_start():
    assert false_alarms(3000, 0.05, 10) == 0 and false_alarms(25, 0.2, 1000) < 10


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_fewer_than_one_long_run_in_a_hundred_has_a_false_alarm():
    counts = {noise: false_alarms(3000, noise, 200) for noise in (0.02, 0.05, 0.1, 0.2)}
    print(counts)
    assert sum(counts.values()) < 8


def test_a_long_run_is_still_watched():
    (alarm,) = alarms(noisy(3000, lambda step: 0.35 if step < 2900 else 0.1))
    assert 2900 <= alarm.step <= 2905


@pytest.mark.parametrize("metric", ["reward", "finished", "truncation", "critic_gradient", "entropy", "sampler_gap"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_is_named_and_the_watch_goes_on(metric, value):
    rows = climbing(**FALL)
    (name,) = (name for name, own in climbing(1, **{metric: lambda *_: None})[0].items() if own is None)
    rows[29][name] = value
    detector = CollapseDetector(config_from({}), rows)
    assert detector.not_finite == {name: 30} and [alarm.movements[0].onset for alarm in detector.alarms] == [80]


def test_runs_that_solve_their_task_or_earn_their_length_raise_no_alarm():
    solved = {
        "reward": lambda _, step: min(1, step / 40),
        "entropy": lambda value, step: value * 0.9**step,
        "critic_gradient": lambda _, step: 0.5 if step < 30 or step % 25 == 0 else 1e-3,
    }
    longer = {"truncation": lambda _, step: step / 250, "finished": lambda value, step: value / (1 - step / 250)}
    assert not alarms(climbing(**solved)) and not alarms(climbing(**longer))


@pytest.mark.parametrize(
    ("signal", "onsets", "changes"),
    [
        ("reward", [80], FALL),
        ("critic_gradient", [80], {"critic_gradient": after(80, lambda value, since: value if since else 300)}),
        ("entropy", [80, 81], {"entropy": after(80, lambda value, since: value / 3 / (1 + since)), "reward": STALL}),
        ("sampler_gap", [83, 84], {"sampler_gap": after(80, lambda value, since: value + 1e-5 * since)}),
        ("truncation", range(80, 85), {"truncation": after(80, lambda value, since: min(0.9, value + since / 25))}),
    ],
)
def test_each_signal_is_named_with_its_onset(signal, onsets, changes):
    (alarm,) = alarms(climbing(**changes))
    assert alarm.movements[0].signal == signal and alarm.movements[0].onset in onsets and alarm.step < 100
    assert ("finished responses held" in str(alarm)) == (signal == "truncation")


def test_a_cause_too_small_for_an_alarm_is_still_named_first():
    spike = {"critic_gradient": lambda value, step: 145 if step == 72 else value}
    assert not alarms(climbing(**spike))
    (alarm,) = alarms(climbing(**spike, **FALL))
    assert [(move.signal, move.onset) for move in alarm.movements] == [("critic_gradient", 72), ("reward", 80)]
    assert alarm.last_healthy_step == 71


def test_what_a_collapse_drags_along_is_not_taken_for_its_cause():
    rows = climbing(**FALL, entropy=after(100, lambda value, _: value / 50))
    (alarm,) = alarms(rows)
    assert [move.signal for move in alarm.movements] == ["reward"] and alarm.later_movements[0][1].signal == "entropy"


def test_a_lasting_alarm_does_not_hide_a_later_collapse():
    first, second = alarms(climbing(**FALL, sampler_gap=after(30, lambda *_: 5e-4)))
    assert (first.movements[0].signal, second.movements[0].signal) == ("sampler_gap", "reward")


def test_a_critic_that_a_fork_has_dropped_is_not_blamed():
    rows = climbing(**FALL, critic_gradient=lambda value, step: 155 if step == 30 else value)
    for row in rows[30:]:
        del row["critic/grad_norm"]
    assert [move.signal for move in alarms(rows)[-1].movements] == ["reward"]


def test_the_settings_make_it_less_eager():
    rows = climbing(**FALL)
    assert not alarms(rows, tolerance=4.0) and not alarms(rows, signals=["entropy"])
    assert alarms(rows, window_steps=20)[0].step > alarms(rows)[0].step


# A judge that pays a little less from step 9, and nothing from step 13.
FAILING_REWARD = """
import pathlib
def compute_score(solution_str, **_):
    metrics = pathlib.Path({run!r}, "metrics.jsonl")
    step = 1 + len(metrics.read_text().splitlines()) if metrics.exists() else 1
    return 0.9 + len(solution_str) / 1000 if step < 9 else 0.8 if step < 13 else 0
"""


@pytest.fixture
def doomed(settings, tmp_path):
    (tmp_path / "reward.py").write_text(FAILING_REWARD.format(run=str(settings["run.dir"])))
    schedule = {"run.steps": 16, "run.save_every": 1, "run.keep_last": 2, "eval.every": 0, "guard.window_steps": 3}
    return settings | schedule | {"run.save_rollouts": False, "guard.signals": "[reward]"}


def test_a_collapse_stops_the_run_and_can_be_replayed_from_the_pinned_checkpoint(doomed, cpu_environment):
    run = doomed["run.dir"]
    result = cli("train", *overrides(doomed | {"guard.action": "stop"}), env=cpu_environment, status=3)
    assert "stopped by the guard in step 13. First, from step 9, reward fell" in result.stderr
    assert "Step 13 is saved" in result.stderr
    # Step 7 would have been deleted four steps before the alarm.
    assert saved_steps(run) == ["step_000007", "step_000012", "step_000013"]
    record = json.loads((run / "alarms/step_000013/alarm.json").read_text())
    assert (record["checkpoint"], record["suspect_steps"]) == ("step_000007", [8, 9])
    assert record["batches"] == list(range(8, 14))

    rows = train(doomed | {"guard.action": "stop"} | layout(pipeline=2))
    assert saved_steps(run) == ["step_000007", "step_000015", "step_000016"] and len(list(run.glob("alarms/*"))) == 1
    assert not (run / "recent").exists()

    *_, config, fork, folder = shlex.split(next(line for line in result.stdout.splitlines() if "run.fork=" in line))
    assert config == str(run / "config.yaml")
    replay = dict(word.split("=") for word in (fork, folder)) | {"run.replay": run / "alarms/step_000013"}
    assert without_times(train(doomed | replay | {"run.steps": 13})) == without_times(rows[:13])

    shutil.rmtree(run / "alarms")
    train(doomed | {"run.steps": 17})
    assert saved_steps(run) == ["step_000016", "step_000017"]


def test_a_stop_by_the_guard_overrules_one_that_would_requeue(doomed):
    with pytest.raises(RankFailed, match="Collapsed: stopped by the guard in step 13"):
        train(doomed | {"guard.action": "stop", "actor.filter_truncated": False}, partial(request_a_shutdown, 13))


def crash_in(step, job):
    """Between the actor's update and the critic's, where nothing can be saved."""
    update = job.critic.update
    job.critic.update = lambda *given: 1 / (job.critic.optimizer.updates + 1 - step) and update(*given)


def test_a_restart_loses_neither_the_watch_nor_the_batches(doomed):
    with pytest.raises(RankFailed, match="ZeroDivisionError"):
        train(doomed, partial(crash_in, 12))
    assert len(train(doomed)) == 16
    batches = doomed["run.dir"] / "alarms/step_000013/rollouts"
    assert [read_jsonl(batches / f"step_{step:06}.jsonl")[0]["reward"] for step in (9, 13)] == [0.8, 0]
    assert saved_steps(doomed["run.dir"])[0] == "step_000007"


def remember_two_batches(_):
    archive.RECENT_STEPS = 2


def test_the_suspect_batches_outlast_the_recent_ones(doomed):
    train(doomed | {"run.steps": 13}, remember_two_batches)
    record = json.loads((doomed["run.dir"] / "alarms/step_000013/alarm.json").read_text())
    assert (record["suspect_steps"], record["batches"]) == ([8, 9], [8, 9, 12, 13])


def episode_of_two_segments():
    def segment(rewards, versions):
        mask = np.array([False, True, True, False, True, True])
        return Segment(np.arange(6, dtype=np.int32), mask, np.array(rewards), -np.arange(4) / 7, np.array(versions))

    segments = [segment([0, 0.5, 0, 0], [3, 3, 4, 4]), segment([0.25, 0.25, 0, -1], [4, 4, 4, 4])]
    return Episode("p", 0, segments, False, "text")


def archive_in(folder, model, **settings):
    folder.mkdir(exist_ok=True)
    config = config_from({f"run.{key}": value for key, value in settings.items()})
    nodes = EpisodeNodes([], None)
    rows = event_loop.run(nodes.hold([episode_of_two_segments() for _ in range(2)]))
    return archive.Archive(config, RunFolder(folder), AutoTokenizer.from_pretrained(model), nodes), rows


def test_a_recent_batch_holds_what_a_saved_one_does(tmp_path, model):
    for name in ("saved", "recent"):
        kept, rows = archive_in(tmp_path / name, model, save_rollouts=name == "saved")
        kept.keep(1, rows)
    (tmp_path / "copy").mkdir()
    kept.copy_batches(RunFolder(tmp_path / "copy"), [1])
    copy, saved = (read_jsonl(RunFolder(tmp_path / name).rollouts(1)) for name in ("copy", "saved"))
    assert copy == saved and (copy[0]["rewards"], copy[0]["weight_versions"]) == ([0, 0.5, 0, 0], [3, 3, 4, 4])


def test_a_batch_that_could_not_be_written_ends_the_next_step(tmp_path, model):
    (tmp_path / "recent").mkdir()
    (tmp_path / "recent/step_000001.partial").symlink_to("/dev/full")
    kept, rows = archive_in(tmp_path, model)
    kept.keep(1, rows)
    with pytest.raises(RunError, match="cannot write the latest batch"):
        kept.keep(2, rows)


def test_an_ignored_collapse_costs_no_disk(doomed):
    train(doomed | {"guard.action": "ignore"})
    assert saved_steps(doomed["run.dir"]) == ["step_000015", "step_000016"]
    assert not (doomed["run.dir"] / "alarms").exists()
