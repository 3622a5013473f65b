"""Which ends of a job ask for another start, and how often."""

import pytest
import torch
from support.ranks import train
from support.runs import saved_steps

from megatron_easyppo.cluster.restarts import restarting_after_faults
from megatron_easyppo.errors import Collapsed, Fault, RunError, ServerFailed, ServerLost, Stopped, UserError, is_a_fault


def asks_for_a_restart(path, error, first_step=0, last_step=0, limit=2):
    step = first_step
    with pytest.raises(Exception, match="the cause"), restarting_after_faults(path, limit, lambda: step):
        step = last_step
        raise error("the cause")
    return path.exists()


@pytest.mark.parametrize("error", [Fault, ServerLost, UserError, RunError, ServerFailed, Collapsed, Stopped, KeyError])
def test_only_a_fault_asks_for_a_restart(tmp_path, error):
    assert asks_for_a_restart(tmp_path / "restart", error) == (error in (Fault, ServerLost))
    assert not asks_for_a_restart(tmp_path / "never", error, limit=0)


def test_the_libraries_errors_that_are_faults():
    faults = [torch.distributed.DistBackendError(), RuntimeError("NCCL error: unhandled system error")]
    faults += [torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")]
    others = [torch.OutOfMemoryError(), torch.AcceleratorError("CUDA error: device-side assert triggered"), KeyError()]
    assert all(map(is_a_fault, faults)) and not any(map(is_a_fault, others))


def test_the_limit_counts_only_restarts_that_save_nothing_new(tmp_path):
    attempts = [(0, 0), (0, 0), (0, 10), (10, 10), (10, 10)]
    assert [asks_for_a_restart(tmp_path / "restart", Fault, *steps) for steps in attempts] == [True] * 4 + [False]


def test_the_limit_holds_for_launchers_that_were_killed(tmp_path):
    unfinished = [restarting_after_faults(tmp_path / "restart", 2, lambda: 0) for _ in range(4)]
    for attempt in unfinished[:3]:
        attempt.__enter__()
    with pytest.raises(RunError, match=r"started again 2 time\(s\) without saving"):
        unfinished[3].__enter__()
    assert not (tmp_path / "restart").exists()


@pytest.mark.parametrize(("minutes", "steps"), [(1e-6, [1, 2, 3]), (60, [3])])
def test_a_run_also_saves_by_the_clock(settings, minutes, steps):
    train(settings | {"run.save_every": 0, "run.save_every_minutes": minutes, "run.keep_last": 3, "eval.every": 0})
    assert saved_steps(settings["run.dir"]) == [f"step_{step:06}" for step in steps]
