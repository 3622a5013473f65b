"""Stop anywhere, resume in any layout, and get the same run."""

import os
import re
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
from support import tiny
from support.ranks import RankFailed, cli, layout, train
from support.runs import SCHEDULE, STEPS, assert_same_run, saved_steps
from support.tiny import read_jsonl, write_jsonl

from megatron_easyppo.errors import UserError
from megatron_easyppo.runs import checkpoints
from megatron_easyppo.runs.folder import RunFolder


@pytest.fixture
def settings(settings):
    return settings | SCHEDULE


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
    """Kill the rank during step 3's save, when the next batch has already been submitted."""

    def die_in(owner, name):
        original = getattr(owner, name)

        def hook(*arguments, **options):
            if any((Path(job.config.run.dir) / "checkpoints").glob("step_000003*")):
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments, **options)

        setattr(owner, name, hook)

    places = {
        "before the actor": (job.actor.optimizer, "snapshot"),
        "before the critic": (job.critic.optimizer, "snapshot"),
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
    assert [path.name for path in RunFolder(run).complete_checkpoints()] == [f"step_{survivor:06}"]
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 4, "rew')
    train(settings)
    assert_same_run(run, unbroken)
    assert saved_steps(run) == ["step_000005"]


@pytest.mark.parametrize("part", ["critic/.metadata", "actor/__0_0.distcp", "checkpoint.json"])
def test_a_missing_part_is_an_error_and_not_a_fresh_start(settings, unbroken, part):
    run = shutil.copytree(unbroken, settings["run.dir"])
    (run / "checkpoints/step_000005" / part).unlink()
    with pytest.raises((UserError, RankFailed)) as refusal:  # from the launcher, or from a rank
        train(settings | {"run.steps": 6})
    assert re.search(r"UserError: .*step_000005", refusal.exconly())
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


@pytest.fixture
def resumable(settings, unbroken):
    shutil.copytree(unbroken, settings["run.dir"])
    return settings | {"run.steps": STEPS + 1}


def rewrite_rows(path, change):
    write_jsonl(path, change(read_jsonl(path)))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("run.seed", 1, "run.seed was 0 and is now 1: the saved data position"),
        ("advantage.gamma", 0.9, "advantage.gamma was 1.0 and is now 0.9: the saved critic"),
        ("data.train", None, r"the prompts of data.train, or their order, have changed \(5 prompts before, 4 now\)"),
    ],
)
def test_a_change_that_voids_the_saved_state_is_refused_until_it_is_accepted(resumable, unbroken, key, value, message):
    if value is None:
        rewrite_rows(resumable[key], lambda rows: rows[1:])
    else:
        resumable[key] = value
    with pytest.raises(RankFailed, match=message):
        train(resumable)
    assert (resumable["run.dir"] / "config.yaml").read_bytes() == (unbroken / "config.yaml").read_bytes()
    assert train(resumable | {"run.accept_changes": f"[{key}]"})[-1]["step"] == STEPS + 1


def test_every_harmless_change_is_named(resumable, model, tmp_path, cpu_environment):
    rewrite_rows(resumable["data.train"], lambda rows: [row | {"answer": 7} for row in rows])
    moved = shutil.copytree(model, tmp_path / "moved")
    (moved / "chat_template.jinja").write_text(tiny.TEMPLATE + " ")
    changes = {"model.path": moved, "critic.lr": 0.5}
    output = cli("train", *tiny.overrides(resumable | changes), env=cpu_environment).stdout
    for change in (
        "answers of data.train",
        "chat_template.jinja has changed",
        "critic.lr was 0.001 and is now 0.5",
    ):
        assert change in output


def test_a_resume_with_another_vocabulary_is_refused(resumable, model, tmp_path):
    moved, tokenizer = shutil.copytree(model, tmp_path / "moved"), tiny.make_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(moved)
    with pytest.raises(RankFailed, match="another vocabulary"):
        train(resumable | {"model.path": moved})
