"""A short run, and what it takes for another to be the same run."""

import pytest
import torch

from megatron_easyppo.weights.folder import ModelFolder
from megatron_easyppo.weights.trainable import Trainable
from support.tiny import read_jsonl

# Two epochs, with both warm-ups, the critic-only steps and an epoch's edge all in the middle of the run.
STEPS = 5
SCHEDULE = {"run.steps": STEPS, "critic.only_steps": 1, "actor.lr_warmup_steps": 2, "critic.lr_warmup_steps": 3}


def without_times(rows):
    return [{name: value for name, value in row.items() if not name.startswith("time/")} for row in rows]


def saved_steps(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def final_state(run):
    """Both models' weights and Adam moments, without the padding that differs between layouts."""
    folder = ModelFolder(run / "checkpoints" / saved_steps(run)[-1])
    state = {}
    for name in folder.manifest.keys() & {"actor", "critic"}:
        model = ModelFolder(folder.path, name == "critic")
        trainable, read = model.base.trainable if model.base else Trainable(), model.saved_weights.read
        for prefix in ("", "optimizer.state.exp_avg.", "optimizer.state.exp_avg_sq."):
            state[name, prefix] = [row.split(read(prefix + row.key)) for row in filter(trainable.trains, model.rows)]
            state[name, prefix] += [read(prefix + key) for own in trainable.adapters(model.rows) for key in own.keys]
    return state


def assert_same_rollouts(run, unbroken):
    for path in (unbroken / "rollouts").iterdir():
        ours, theirs = (read_jsonl(folder / "rollouts" / path.name) for folder in (run, unbroken))
        for key in ("prompt_id", "response_tokens"):
            assert [line[key] for line in ours] == [line[key] for line in theirs]


def assert_same_run(run, unbroken, tolerance=0):
    ours, theirs = (without_times(read_jsonl(folder / "metrics.jsonl")) for folder in (run, unbroken))
    for row, other in zip(ours[:-1], theirs, strict=False):  # an extended run has also evaluated its earlier last steps
        if not any(name.startswith("eval/") for name in other):
            for name in [name for name in row if name.startswith("eval/")]:
                del row[name]
    assert ours == [pytest.approx(row, abs=tolerance, rel=tolerance) for row in theirs]
    assert_same_rollouts(run, unbroken)
    torch.testing.assert_close(final_state(run), final_state(unbroken), atol=tolerance, rtol=0)
