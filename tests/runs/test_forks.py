"""A fork goes on as its parent did, and a replay needs no sampler."""

import json
import shutil

import pytest
from support.ranks import cli, config_from, layout, train
from support.runs import SCHEDULE, assert_same_run, saved_steps, without_times
from support.tiny import overrides, read_jsonl, write_jsonl

from megatron_easyppo.episodes.replay import require_saved_batches
from megatron_easyppo.episodes.saved_lines import read_batch
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.resume import ResumePoint
from megatron_easyppo.weights.folder import ModelFolder


@pytest.fixture
def fork(settings, unbroken):
    return settings | SCHEDULE | {"run.fork": unbroken / "checkpoints/step_000002"}


def test_a_fork_with_nothing_changed_repeats_its_parent_and_outlives_it(fork, unbroken, tmp_path):
    parent = shutil.copytree(unbroken, tmp_path / "parent")
    fork["run.fork"] = tmp_path / "best"
    fork["run.fork"].symlink_to(parent / "checkpoints/step_000002")
    fork["run.fork"].chmod(0o555)
    train(fork | {"run.steps": 3, "run.keep_last": 5})
    assert (fork["run.dir"] / "checkpoints/step_000002").stat().st_mode & 0o200
    fork["run.fork"].chmod(0o755)
    shutil.rmtree(parent)
    shutil.rmtree(fork["run.dir"] / "checkpoints/step_000003")
    train(fork)
    for step in (1, 2):
        shutil.copy(unbroken / f"rollouts/step_{step:06}.jsonl", fork["run.dir"] / "rollouts")
    assert_same_run(fork["run.dir"], unbroken)


@pytest.mark.parametrize("change", [{"critic.lr": 0.1} | layout(tensor=2), {"overlay": "grpo"}])
def test_a_changed_fork_meets_the_same_prompts_and_leaves_its_parent_alone(fork, unbroken, change):
    before = {path: path.read_bytes() for path in unbroken.rglob("*") if path.is_file()}
    ours, theirs = without_times(train(fork | change)), without_times(read_jsonl(unbroken / "metrics.jsonl"))
    assert ours[:3] == theirs[:3] and ours[3]["reward/mean"] == theirs[3]["reward/mean"]
    assert ours[3].get("critic/loss") != pytest.approx(theirs[3]["critic/loss"])
    prompts = [
        [line["prompt_id"] for step in (3, 4, 5) for line in read_jsonl(run / f"rollouts/step_{step:06}.jsonl")]
        for run in (fork["run.dir"], unbroken)
    ]
    assert prompts[0] == prompts[1]
    assert {path: path.read_bytes() for path in unbroken.rglob("*") if path.is_file()} == before


def test_a_run_folder_stands_for_its_latest_checkpoint(fork, unbroken, model):
    assert ResumePoint.find(config_from(fork | {"run.fork": unbroken}), ModelFolder(model)).progress.step == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"run.dir": "{parent}"}, "already holds a run that was not forked from"),
        ({"run.fork": "{parent}/checkpoints/step_000009"}, "that run has step_000001, step_000002"),
        ({"run.seed": 1}, r"(?s)cannot fork.*run.accept_changes=\[run.seed\]"),
    ],
)
def test_a_fork_that_makes_no_sense_is_refused(fork, unbroken, model, change, message):
    change = {key: str(value).format(parent=unbroken) for key, value in change.items()}
    with pytest.raises(UserError, match=message):
        ResumePoint.find(config_from(fork | change), ModelFolder(model))


def test_a_replay_repeats_the_updates_with_no_sampler_and_no_reward(fork, unbroken, cpu_environment, tmp_path):
    (tmp_path / "reward.py").write_text("raise SystemExit")
    # vLLM could not start here, as this environment lacks its CPU kernels.
    replay = fork | {"run.replay": unbroken, "rollout.engine": "vllm"}
    assert "batches from" in cli("train", *overrides(replay), env=cpu_environment).stdout
    ours, theirs = (without_times(read_jsonl(run / "metrics.jsonl"))[3:] for run in (fork["run.dir"], unbroken))
    expected = [{name: value for name, value in row.items() if "eval/" not in name} for row in theirs]
    assert ours == [pytest.approx(row, abs=1e-4) for row in expected]
    assert saved_steps(fork["run.dir"]) == ["step_000002", "step_000005"]


def test_a_replay_takes_an_edited_batch_and_an_actor_that_has_changed(fork, unbroken, tmp_path):
    lines = read_jsonl(unbroken / "rollouts/step_000004.jsonl")
    edited = [line | {"reward": 0.5} for line in lines[4:]]
    write_jsonl(tmp_path / "edited/rollouts/step_000003.jsonl", edited)
    row = train(fork | {"run.replay": tmp_path / "edited", "run.steps": 3})[-1]
    assert row["reward/mean"] == 0.5 and row["rollout/logprob_gap"] > 1e-3


@pytest.mark.parametrize(
    ("change", "first_step", "message"),
    [
        ({"run.steps": 9}, 3, "no batch of step 6: set run.steps=5"),
        ({"run.steps": 9}, 7, "no batch of step 7: set run.fork"),
        ({"run.replay": "/absent"}, 1, "is not a folder"),
        ({"run.replay": "a", "run.dir": "a"}, 1, "own folder"),
    ],
)
def test_a_replay_is_refused_before_it_starts(unbroken, change, first_step, message):
    with pytest.raises(UserError, match=message):
        require_saved_batches(config_from({"run.replay": unbroken} | change), first_step)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda lines: lines[1:], r"samples_per_prompt \(4\) lines"),
        (lambda lines: [], r"samples_per_prompt \(4\) lines"),
        (lambda lines: [lines[0], {"reward": 1}], "line 2, is not a saved response: it has no 'later_segments'"),
        (lambda lines: [lines[0] | {"logprobs": []}], "do not agree"),
        (lambda lines: [lines[0] | {"prompt_tokens": [999]}], "not among the model's 259"),
        (lambda lines: [lines[0] | {"reward": json.loads("NaN")}], "not finite"),
    ],
)
def test_a_damaged_batch_is_named(unbroken, tmp_path, spoil, message):
    path = write_jsonl(tmp_path / "batch.jsonl", spoil(read_jsonl(unbroken / "rollouts/step_000001.jsonl")))
    with pytest.raises(UserError, match=message):
        read_batch(path, 4, 259)
