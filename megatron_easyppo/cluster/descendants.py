"""Finding the processes that a user's code has started, to tell whether they are busy and to end all of them."""

import ctypes
import os
import signal
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_MARK = "MEGATRON_EASYPPO_ANCESTOR"
_GRACE_SECONDS = 1
_KILL_TIMEOUT_SECONDS = 10


def adopt_orphans() -> None:
    """Make this process the new parent of any descendant whose parent ends, so that it can still be found."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


@contextmanager
def ending_descendants() -> Iterator[None]:
    """When the block ends, end every process that was started in it, even one that has left its session."""
    adopt_orphans()
    earlier = _children_by_parent()[os.getpid()]
    try:
        yield
    finally:
        _end_descendants(but=earlier)


def own_children() -> set[int]:
    """Return the ids of this process's children, including those that have ended but have not been waited for."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # much cheaper than a look at every process
    except ChildProcessError:
        return set()
    return {child.pid for child in psutil.Process().children()}


def kill_tree(leader: int) -> None:
    """Kill a process group's leader and its descendants. If the leader has died, its group still holds most of them."""
    for pid in (*_live_descendants(leader), -leader):
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def mark_descendants() -> None:
    """The programs that this process starts from now on inherit a mark, by which `kill_marked` finds them."""
    os.environ[_MARK] = str(os.getpid())


def kill_marked(ancestor: int) -> None:
    """Kill the processes that carry the mark of `ancestor`, which has called `mark_descendants`.

    Once the ancestor has crashed, this is the only way to find those that have left its process group.
    """
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get(_MARK) == str(ancestor):
            with suppress(psutil.Error):
                process.kill()


def more_are_at_work(pids: list[int], than: int) -> bool:
    """Whether more than `than` of the processes are busy, either themselves or through a descendant.

    A busy process is computing, waiting for a core or reading from a disk. CPU time would show only the first.
    """
    at_work: set[int] = set()
    for pid in pids:  # first, as it is much cheaper than finding their descendants
        if _has_a_running_thread(pid):
            at_work.add(pid)
            if len(at_work) > than:
                return True
    children = _children_by_parent()
    at_work |= {pid for pid in pids if any(map(_has_a_running_thread, _descendants(pid, children)))}
    return len(at_work) > than


def _end_descendants(but: list[int]) -> None:
    started = time.monotonic()
    while (left := _live_descendants(os.getpid(), but)) and time.monotonic() - started < _KILL_TIMEOUT_SECONDS:
        ending = signal.SIGTERM if time.monotonic() - started < _GRACE_SECONDS else signal.SIGKILL
        for pid in left:
            with suppress(OSError):
                os.kill(pid, ending)
        time.sleep(0.02)


def _live_descendants(ancestor: int, but: Collection[int] = ()) -> list[int]:
    children = _children_by_parent()
    children[ancestor] = [child for child in children[ancestor] if child not in but]
    return _descendants(ancestor, children)


def _descendants(ancestor: int, children: dict[int, list[int]]) -> list[int]:
    found = list(children[ancestor])
    for pid in found:
        found += children[pid]
    return found


def _children_by_parent() -> dict[int, list[int]]:
    """Map each process id to the ids of its live children, for all processes on the node."""
    children = defaultdict(list)
    for pid in filter(str.isdecimal, os.listdir("/proc")):  # noqa: PTH208 (there may be thousands)
        with suppress(OSError, ValueError):
            state, parent, _ = _status(f"/proc/{pid}")
            if state != b"Z":
                children[int(parent)].append(int(pid))
    return children


def _has_a_running_thread(pid: int) -> bool:
    try:
        return any(_status(thread)[0] in (b"R", b"D") for thread in Path(f"/proc/{pid}/task").iterdir())
    except OSError:  # it, or one of its threads, has just ended
        return True


def _status(folder: str | Path) -> list[bytes]:
    """Return a process's or a thread's state, its parent's id, and the rest of its `stat` file after its name."""
    with open(f"{folder}/stat", "rb", buffering=0) as file:  # noqa: PTH123
        return file.read().rpartition(b") ")[2].split(maxsplit=2)
