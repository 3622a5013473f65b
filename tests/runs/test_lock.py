"""One job at a time in a run folder, and the next one gets it however the last has ended."""

import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from megatron_easyppo.errors import UserError
from megatron_easyppo.runs import lock
from megatron_easyppo.runs.folder import RunFolder

LEASE_SECONDS, HEARTBEAT_SECONDS = 2.0, 0.1
HOLDER = f"""
import pathlib, socket, sys, time
from megatron_easyppo.runs import lock

lock.LEASE_SECONDS, lock.HEARTBEAT_SECONDS = {LEASE_SECONDS}, {HEARTBEAT_SECONDS}
socket.gethostname = lambda: sys.argv[2]
with lock.hold(pathlib.Path(sys.argv[1])):
    print(flush=True)
    time.sleep(60)
"""
HERE = socket.gethostname()


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", LEASE_SECONDS)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", HEARTBEAT_SECONDS)
    return RunFolder(tmp_path)


@contextmanager
def job_on(host, run):
    command = [sys.executable, "-c", HOLDER, run.lease, host]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline()
            yield job
        finally:
            job.kill()


@pytest.mark.parametrize(("host", "waits"), [(HERE, False), ("elsewhere", True)])
def test_a_live_jobs_folder_is_refused_and_a_killed_ones_is_taken_over(run, host, waits):
    with job_on(host, run) as job:
        assert run.is_in_use()
        with pytest.raises(UserError, match=rf"another job is running .*\(process {job.pid} on {host}\)"), run.locked():
            pass
    started = time.monotonic()
    with run.locked():
        assert (time.monotonic() - started >= LEASE_SECONDS) == waits
    assert not run.is_in_use() and not any(run.path.iterdir())


def test_a_job_that_was_suspended_on_this_node_keeps_its_folder(run):
    with job_on(HERE, run) as job:
        job.send_signal(signal.SIGSTOP)
        time.sleep(3 * HEARTBEAT_SECONDS)
        with pytest.raises(UserError, match="another job is running"), run.locked():
            pass


def test_a_job_that_stalled_and_was_overtaken_ends(run):
    with job_on("elsewhere", run) as job:
        job.send_signal(signal.SIGSTOP)
        time.sleep(3 * HEARTBEAT_SECONDS)
        with run.locked():
            job.send_signal(signal.SIGCONT)
            assert job.wait(20) == 1 and "another has taken over" in job.stderr.read()
            assert run.is_in_use()


def test_the_lock_file_that_a_killed_job_of_the_first_release_left_means_nothing(run):
    (run.path / ".lock").write_text(f"Slurm job 7 on elsewhere\n{time.time()}\n")
    assert not run.is_in_use()
    with run.locked():
        assert run.is_in_use()


def test_a_lease_that_a_crash_left_empty_expires_too(run):
    run.lease.touch()
    with run.locked():
        assert run.lease.read_text()
