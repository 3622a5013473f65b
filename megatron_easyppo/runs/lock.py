"""One job at a time in a run folder.

Cluster file systems are often mounted with no locks, or with locks that each node keeps to itself. So a job holds a
lease: a file that it keeps touching, and that the next job takes over once that has stopped.
"""

import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import SoftFileLease, Timeout

from megatron_easyppo.errors import RunError, UserError

# filelock refuses to wait for a lease of another duration, so all releases must agree on this one.
LEASE_SECONDS = 30.0
HEARTBEAT_SECONDS = 2.0


def is_held(path: Path) -> bool:
    """Whether a job holds the lease, judged by its heartbeat, with a margin for clock skew and file system caches."""
    return time.time() - _last_heartbeat(path) < 2 * LEASE_SECONDS


@contextmanager
def hold(path: Path) -> Iterator[None]:
    """Hold the lease during the block.

    The lease of a job that was killed is taken over at once on its own node, and on other nodes when it expires.
    """

    def exit_if_overtaken(_: object) -> None:
        """Exit without saving if another job has taken the lease, since the two would corrupt each other's files."""
        if (owner := lease.owner) and owner.token != lease.token:
            print(f"error: this job stalled, and another has taken over {path.parent}", file=sys.stderr, flush=True)
            os._exit(RunError.exit_status)  # the ranks end with this process

    def holder_is_alive() -> bool:
        # filelock never breaks a lease that names no owner, as a crash just after the file's creation leaves it.
        if not lease.owner and 0 < _last_heartbeat(path) < time.time() - LEASE_SECONDS:
            path.unlink(missing_ok=True)
        return _last_heartbeat(path) not in (first_heartbeat, 0) or _holder_is_suspended(lease)

    lease = SoftFileLease(
        path,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=HEARTBEAT_SECONDS,
        on_compromise=exit_if_overtaken,
        thread_local=False,  # the heartbeat's thread reads the token
    )
    first_heartbeat = _last_heartbeat(path)
    try:
        lease.acquire(timeout=2 * LEASE_SECONDS, poll_interval=HEARTBEAT_SECONDS / 10, cancel_check=holder_is_alive)
    except Timeout:
        holder = f" (process {owner.pid} on {_host_of(owner.hostname)})" if (owner := lease.owner) else ""
        raise UserError(f"run.dir: another job is running in {path.parent}{holder}") from None
    except OSError as error:
        raise UserError(f"run.dir: cannot write to {path.parent}: {error.strerror}") from None
    try:
        yield
    finally:
        lease.release()


def _last_heartbeat(path: Path) -> float:
    """Return the time at which the lease was last touched, or 0 if nobody holds it."""
    with suppress(OSError), path.open("rb") as file:  # only opening a file makes NFS refresh its attributes
        return os.fstat(file.fileno()).st_mtime
    return 0


def _holder_is_suspended(lease: SoftFileLease) -> bool:
    """Whether the holder was suspended on this node, as by Ctrl-Z. It has no heartbeat, but its ranks still write."""
    if not (owner := lease.owner) or _host_of(owner.hostname) != socket.gethostname():
        return False
    with suppress(psutil.Error):
        return psutil.Process(owner.pid).status() == psutil.STATUS_STOPPED
    return False


def _host_of(recorded_name: str) -> str:
    """Return the host's name without the process namespace, which filelock adds to it in a container."""
    return recorded_name.partition("?")[0]
