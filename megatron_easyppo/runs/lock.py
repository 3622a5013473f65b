"""A lock that ends with its process, however that ends, and that holds across nodes on any shared file system.

Cluster file systems are often mounted with no locks, or with locks that each node keeps to itself. So the holder also
keeps rewriting the file, and a newcomer that cannot trust `flock` watches it for a while.
"""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from megatron_easyppo.errors import UserError

BEAT_SECONDS = 2.0
_BEATS_WATCHED = 5


def is_held(path: Path) -> bool:
    """By the heartbeat alone, with room for clocks that differ and a file system that caches."""
    return path.exists() and bool(path.read_text()) and time.time() - path.stat().st_mtime < 30 * BEAT_SECONDS


@contextmanager
def hold(file: IO[str], refusal: str) -> Iterator[None]:
    path, host = Path(file.name), socket.gethostname()
    last_beat = path.read_text()
    holder = last_beat.partition("\n")[0]
    refused = UserError(f"{refusal} ({holder})" if holder else refusal)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        proven = holder.endswith(f" on {host}")
    except BlockingIOError:
        raise refused from None
    except OSError:
        proven = False
    for _ in range(_BEATS_WATCHED if holder and not proven else 0):
        time.sleep(BEAT_SECONDS)
        if path.read_text() != last_beat:
            raise refused

    job = os.environ.get("SLURM_JOB_ID")
    owner = f"{f'Slurm job {job}' if job else f'process {os.getpid()}'} on {host}"
    released = threading.Event()

    def write(text: str) -> None:
        """In place, so that a reader never finds the file empty while it is held."""
        with suppress(OSError), path.open("r+") as beat:  # a full disk is reported by whatever meets it next
            beat.write(text)
            beat.truncate()

    def keep_beating() -> None:
        while not released.wait(BEAT_SECONDS):
            write(f"{owner}\n{time.time()}\n")

    write(f"{owner}\n")
    (beating := threading.Thread(target=keep_beating, daemon=True)).start()
    try:
        yield
    finally:
        released.set()
        beating.join()
        write("")
