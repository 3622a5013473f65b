"""The guard on the study's real runs: one seed of each provoked collapse, and of the run that they are forked from."""

from importlib import import_module
from pathlib import Path

import pytest

from megatron_easyppo.commands.report.runs import read_runs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

FIRST = {
    "actor_rate": "reward",
    "critic_rate": "critic_gradient",
    "paid_truncation": "truncation",
    "many_epochs": "reward",
}


def test_each_provoked_collapse_is_named_and_its_parent_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    study = import_module("tools.study.__main__")
    study.prepare(tmp_path)
    study.run_arm(tmp_path, study.plan.EASYPPO, 0)
    (parent,) = read_runs([tmp_path / "runs"])
    assert study.findings.is_healthy(parent) and not (parent.folder.path / "alarms").exists()
    for cause, signal in FIRST.items():
        study.provoke(tmp_path, cause, 0)
        (run,) = read_runs([tmp_path / f"collapses/{cause}_seed0"])
        alarm, step = run.detector.alarms[0], study.plan.COLLAPSES[cause][0]
        assert not study.findings.is_healthy(run) and alarm.movements[0].signal == signal and alarm.step > step
        assert run.folder.alarm(alarm.step).exists()
