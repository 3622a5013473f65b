"""Stop anywhere, resume in any layout, and get the same run."""

import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from support import tiny
from support.ranks import RankFailed, layout, train
from support.tiny import read_jsonl

from megatron_easyppo.models.folder import ModelFolder
from megatron_easyppo.models.storage import MegatronWeights
from megatron_easyppo.runs import checkpoints

# Two epochs, with both warm-ups, the critic-only steps and an epoch's edge all in the middle of the run.
STEPS = 5
SCHEDULE = {"run.steps": STEPS, "critic.only_steps": 1, "actor.lr_warmup_steps": 2, "critic.lr_warmup_steps": 3}


def without_times(rows):
    return [{name: value for name, value in row.items() if not name.startswith("time/")} for row in rows]


def saved_steps(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def final_state(run):
    """Both models' weights and Adam moments, without the padding that differs between layouts."""
    folder = ModelFolder(run / f"checkpoints/step_{STEPS:06}")
    hf, family, state = folder.architecture.hf, folder.architecture.family, {}
    for name, rows in {"actor": family.policy_rows(hf), "critic": family.critic_rows(hf)}.items():
        stored = MegatronWeights(folder.path / name)
        for prefix in ("", "optimizer.state.exp_avg.", "optimizer.state.exp_avg_sq."):
            state[name, prefix] = [row.split(stored.read(prefix + row.key)) for row in rows]
    return state


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, model):
    settings = tiny.run_settings(tmp_path_factory.mktemp("unbroken"), model) | SCHEDULE
    train(settings | {"run.save_every": 1, "run.keep_last": STEPS})
    return settings["run.dir"]


@pytest.fixture
def settings(settings):
    return settings | SCHEDULE


def assert_same_run(run, unbroken, tolerance=0):
    ours, theirs = (without_times(read_jsonl(folder / "metrics.jsonl")) for folder in (run, unbroken))
    assert ours == [pytest.approx(row, abs=tolerance, rel=tolerance) for row in theirs]
    for path in (unbroken / "rollouts").iterdir():
        ours, theirs = (read_jsonl(folder / "rollouts" / path.name) for folder in (run, unbroken))
        for key in ("prompt_id", "response_tokens"):
            assert [line[key] for line in ours] == [line[key] for line in theirs]
    torch.testing.assert_close(final_state(run), final_state(unbroken), atol=tolerance, rtol=0)


def test_resuming_after_every_step_gives_the_unbroken_run_bit_for_bit(settings, unbroken):
    for step in range(1, STEPS + 1):
        train(settings | {"run.steps": step})
    assert_same_run(settings["run.dir"], unbroken)
    assert saved_steps(settings["run.dir"]) == ["step_000004", "step_000005"]


def test_each_resume_may_change_the_layout(settings, unbroken):
    layouts = [
        layout(data=2),
        layout(tensor=2, pipeline=2),
        layout(data=3),
        layout(pipeline=2, data=2),
        layout(tensor=2),
    ]
    for step, parallel in enumerate(layouts, 1):
        train(settings | parallel | {"run.steps": step})
    assert_same_run(settings["run.dir"], unbroken, tolerance=1e-4)


def test_bfloat16_resumes_from_its_fp32_weights(settings, tmp_path):
    settings |= layout(data=2) | {"model.dtype": "bfloat16"}
    train(settings | {"run.dir": tmp_path / "unbroken"})
    train(settings | {"run.steps": 3})
    train(settings)
    assert_same_run(settings["run.dir"], tmp_path / "unbroken")


def die_while_saving(moment, job):
    """SIGKILL during step 3's save, when the next batch has already been submitted."""

    def die_in(owner, name):
        original = getattr(owner, name)

        def hook(*arguments, **options):
            if job.critic.optimizer.updates == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments, **options)

        setattr(owner, name, hook)

    places = {
        "before the actor": (job.actor.optimizer, "save"),
        "before the critic": (job.critic.optimizer, "save"),
        "before the manifest": (checkpoints, "write_manifest"),
        "before the commit": (Path, "rename"),
        "before the old one is deleted": (shutil, "rmtree"),
    }
    die_in(*places[moment])


@pytest.mark.parametrize(
    ("moment", "survivor"),
    [
        ("before the actor", 2),
        ("before the critic", 2),
        ("before the manifest", 2),
        ("before the commit", 2),
        ("before the old one is deleted", 3),
    ],
)
def test_a_kill_at_any_stage_of_a_save_loses_nothing(settings, unbroken, moment, survivor):
    settings |= {"run.save_every": 1, "run.keep_last": 1, "rollout.placement": "separate"}
    run = settings["run.dir"]
    with pytest.raises(RankFailed):
        train(settings, partial(die_while_saving, moment))
    assert [path.name for path in checkpoints.complete_checkpoints(run / "checkpoints")] == [f"step_{survivor:06}"]
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 4, "rew')
    train(settings)
    assert_same_run(run, unbroken)
    assert saved_steps(run) == ["step_000005"]


@pytest.mark.parametrize("part", ["critic/.metadata", "actor/__0_0.distcp", "checkpoint.json"])
def test_a_missing_part_is_an_error_and_not_a_fresh_start(settings, unbroken, part):
    run = shutil.copytree(unbroken, settings["run.dir"])
    (run / "checkpoints/step_000005" / part).unlink()
    with pytest.raises(RankFailed, match=r"UserError: .*step_000005"):
        train(settings | {"run.steps": 6})
    for name in ("metrics.jsonl", "config.yaml"):
        assert (run / name).read_bytes() == (unbroken / name).read_bytes()


def test_a_resume_from_another_model_is_refused(settings, unbroken, tmp_path):
    shutil.copytree(unbroken, settings["run.dir"])
    with pytest.raises(RankFailed, match="began from another model"):
        train(settings | {"run.steps": 6, "model.path": tiny.make_model(tmp_path / "other", seed=1)})


def remove_the_model_folder(job):
    shutil.rmtree(job.config.model.path)


def test_checkpoints_stay_whole_when_the_starting_model_has_gone(settings, unbroken, model, tmp_path):
    moved = shutil.copytree(model, tmp_path / "moved")
    train(settings | {"run.steps": 2, "model.path": moved}, remove_the_model_folder)
    train(settings)
    assert_same_run(settings["run.dir"], unbroken)
