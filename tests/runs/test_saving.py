"""Saves beside training: who writes what and when, and what a full disk or a failure leaves."""

import errno
import os
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
import torch
from support.ranks import RankFailed, cli, layout, train, wait_for
from support.requirements import unavailable
from support.runs import SCHEDULE, assert_same_run, saved_steps
from support.tiny import overrides

from megatron_easyppo.cluster.host_memory import free_host_bytes
from megatron_easyppo.runs import checkpoints
from megatron_easyppo.runs.folder import RunFolder


@pytest.fixture
def settings(settings):
    return settings | SCHEDULE


def hold_back_the_writing(job):
    """Step 2's save begins to write only once step 3 has changed both models."""
    snapshot = job.actor.optimizer.snapshot

    def held_back():
        write, step = snapshot(), job.critic.optimizer.updates
        return lambda folder: (wait_for(lambda: step != 2 or job.critic.optimizer.updates > 2, 60), write(folder))

    job.actor.optimizer.snapshot = held_back


def test_training_goes_on_beside_a_save_which_still_holds_its_own_step(settings, unbroken):
    settings |= layout(pipeline=2, data=2) | {"run.save_every": 2, "run.keep_last": 3}
    train(settings | {"run.steps": 4}, hold_back_the_writing)
    (settings["run.dir"] / "checkpoints/step_000004").rename(settings["run.dir"] / "aside")
    train(settings)
    assert_same_run(settings["run.dir"], unbroken, tolerance=1e-4)


def leave_one_rank_no_memory(job):
    if job.world.rank == 1:
        checkpoints.free_host_bytes = lambda: 0
    snapshot = job.critic.optimizer.snapshot

    def after_the_actor_is_on_disk():
        assert any(Path(job.config.run.dir).glob("checkpoints/*.partial/actor/.metadata"))
        return snapshot()

    job.critic.optimizer.snapshot = after_the_actor_is_on_disk


def test_with_little_memory_the_models_are_copied_one_at_a_time(settings, unbroken):
    train(settings | layout(pipeline=2) | {"run.save_every": 2}, leave_one_rank_no_memory)
    assert_same_run(settings["run.dir"], unbroken, tolerance=1e-4)


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "used", "prefix"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", ""),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_a_jobs_memory_limit_counts_but_its_page_cache_does_not(tmp_path, membership, folder, limit, used, prefix):
    group = f"sys/fs/cgroup/{folder}"
    stat = f"{prefix}active_file 100\n{prefix}inactive_file 200\n"
    files = {"proc/self/cgroup": membership, f"{group}/{limit}": "1000", f"{group}/{used}": "900"}
    files |= {f"{group}/memory.stat": stat, f"{group}/step/memory.stat": stat, f"{group}/step/{limit}": "max"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert free_host_bytes(tmp_path) == 400


def fail_during_a_slow_save(job):
    """The leader is still writing step 2's manifest when step 3 fails on every rank."""
    write_manifest = checkpoints.write_manifest
    predict_values = job.critic.predict_values
    checkpoints.write_manifest = lambda *given, **entries: (time.sleep(3), write_manifest(*given, **entries))
    job.critic.predict_values = lambda *given: 1 / 0 if job.critic.optimizer.updates == 2 else predict_values(*given)


def test_a_failure_lets_the_save_under_way_finish(settings):
    with pytest.raises(RankFailed, match="ZeroDivisionError"):
        train(settings | layout(pipeline=2) | {"run.save_every": 2}, fail_during_a_slow_save)
    assert saved_steps(settings["run.dir"]) == ["step_000002"]


def refuse_the_leaders_own_file(job):
    from megatron.core.dist_checkpointing import serialization

    def refuse(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    serialization.save_config = refuse


def test_a_write_that_fails_on_one_rank_does_not_leave_the_others_waiting(settings):
    with pytest.raises(RankFailed, match="Disk quota exceeded"):
        train(settings | layout(pipeline=2) | {"run.steps": 1}, refuse_the_leaders_own_file)


def overflow_a_weight(job):
    with job.actor.optimizer.on_device():
        next(iter(job.actor.optimizer.shares.values())).main.detach()[0] = torch.inf


def test_weights_that_are_not_finite_never_become_a_checkpoint(settings):
    with pytest.raises(RankFailed, match="is not finite, so this step is not saved"):
        train(settings | {"run.steps": 1, "model.dtype": "bfloat16"}, overflow_a_weight)
    assert not RunFolder(settings["run.dir"]).complete_checkpoints()


def log_writes(folder, job):
    log = (folder / f"writes_{job.world.rank}").open("w", buffering=1)

    def hook(event, arguments):
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            print(arguments[0], file=log)

    sys.addaudithook(hook)


def test_every_file_has_one_writer(settings, tmp_path):
    train(settings | layout(pipeline=2, data=2) | {"run.steps": 2}, partial(log_writes, tmp_path))
    writers = defaultdict(set)
    for rank in range(4):
        for path in (tmp_path / f"writes_{rank}").read_text().splitlines():
            if path.startswith(str(settings["run.dir"])):
                writers[path].add(rank)
    assert all(len(ranks) == 1 for ranks in writers.values())
    assert set.union(*writers.values()) == {0, 1, 2, 3} and any("tokenizer.json" in path for path in writers)


def fill_the_disk_for_step_3s_metrics(job):
    def write(step, metrics):
        if step == 3:
            file = RunFolder(Path(job.config.run.dir)).metrics
            file.unlink()
            file.symlink_to("/dev/full")
        type(job.metrics).write(job.metrics, step, metrics)

    if job.metrics:
        job.metrics.write = write


def test_metrics_that_cannot_be_written_end_the_job_with_its_step_saved(settings):
    with pytest.raises(RankFailed, match=r"RunError: cannot write the metrics .* quota full\?.*No space left"):
        train(settings | layout(pipeline=2) | {"run.save_every": 2}, fill_the_disk_for_step_3s_metrics)
    assert saved_steps(settings["run.dir"]) == ["step_000002", "step_000003"]


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=7M", "none", disk], capture_output=True).returncode:
        unavailable("needs the right to mount a small file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_leaves_the_last_checkpoint_whole(settings, unbroken, small_disk, cpu_environment):
    settings |= layout(pipeline=2) | {"run.dir": small_disk / "run", "run.save_every": 2, "run.keep_last": 1}
    error = cli("train", *overrides(settings), env=cpu_environment, status=1).stderr
    assert "step_000004" in error and "disk (0.0 GiB free)" in error and "step_000002 is whole" in error
    assert saved_steps(settings["run.dir"]) == ["step_000002"]
    subprocess.run(["mount", "-o", "remount,size=50M", small_disk], check=True)
    train(settings)
    assert_same_run(settings["run.dir"], unbroken, tolerance=1e-4)
