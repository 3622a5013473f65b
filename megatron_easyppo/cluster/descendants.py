"""Ending every process that a user's code has started, even one that has left its parent and its session."""

import ctypes
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS, _PATIENCE_SECONDS, _POLL_SECONDS = 1, 10, 0.1


@contextmanager
def ending_descendants() -> Iterator[None]:
    """The processes that are started meanwhile end with the block. Orphans become our children, so none is missed."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    earlier = psutil.Process().children()
    try:
        yield
    finally:
        _end_descendants(but=earlier)


def continue_under_a_guardian(connection: socket.socket) -> None:
    """Fork, and return in the child alone, which keeps the connection.

    The parent runs none of the user's code, so it cannot hang. When the child ends, or standard input closes, it ends
    the child and all of its descendants, and exits with the child's status as a shell would give it.
    """
    status = 0
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if (child := os.fork()) == 0:
        os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
        return
    connection.close()
    for number in (signal.SIGTERM, signal.SIGUSR1):  # some schedulers signal every process of a job
        signal.signal(number, signal.SIG_IGN)
    while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        ended, wait_status = os.waitpid(-1, os.WNOHANG)
        if ended == child:
            status = os.waitstatus_to_exitcode(wait_status)
            break
    _end_descendants(but=[])
    os._exit(status if status >= 0 else 128 - status)


def _end_descendants(but: list[psutil.Process]) -> None:
    started = time.monotonic()
    while (left := _live_descendants(but)) and time.monotonic() - started < _PATIENCE_SECONDS:
        ending = signal.SIGTERM if time.monotonic() - started < _GRACE_SECONDS else signal.SIGKILL
        for process in left:
            with suppress(psutil.Error):
                process.send_signal(ending)
        time.sleep(0.02)


def _live_descendants(but: list[psutil.Process]) -> list[psutil.Process]:
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child not in but and child.status() != psutil.STATUS_ZOMBIE:
                found += [child, *child.children(recursive=True)]
    return found
