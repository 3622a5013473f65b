"""Failures that are reported as a message, with no traceback."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self


class RunError(Exception):
    """The run cannot safely continue."""

    exit_status = 1


class UserError(RunError):
    """A mistake in the user's input. The message names the file, row or key."""

    exit_status = 2


class Fault(RunError):
    """A node or a process has died or hangs. Nothing suggests that the same job would fail again."""


class ServerFailed(RunError):
    """A vLLM server has failed. The trainer's models are unharmed, so they can still be saved."""


class ServerLost(ServerFailed, Fault):
    """A vLLM server has died or hangs, as opposed to giving a wrong answer."""


class NoRoomToWake(RunError):
    """The trainer holds GPU memory that vLLM needs. Its models are unharmed, so they can still be saved."""


class Stopped(RunError):
    """The job ended on a shutdown request, or ahead of its time limit. The same command resumes the run."""

    exit_status = 75  # EX_TEMPFAIL


class Collapsed(RunError):
    """The collapse guard has raised an alarm, and is set to stop the run."""

    exit_status = 3


def is_a_fault(error: BaseException) -> bool:
    """Whether a library's error comes from the GPU hardware, the network, or a rank that missed a collective."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    is_from_outside = kinds & {"DistError", "AcceleratorError"} or re.search(
        "/gloo/|monitoredBarrier|NCCL error", str(error)
    )
    return bool(is_from_outside) and not would_recur(str(error))


def would_recur(message: str) -> bool:
    """Whether a GPU error comes from the job's own sizes or indices, so that a restart would meet it again."""
    return "out of memory" in message or "device-side assert" in message


@contextmanager
def writing(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {what}: is the disk or your quota full? The error was: {error}") from None


class PostponedError:
    """A context manager that catches a RunError, and keeps it in `error` for the caller to raise later."""

    error: RunError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        self.error = error if isinstance(error, RunError) else None
        return self.error is not None


def attempt[T](compute: Callable[[], T]) -> T | RunError:
    """Return the result of `compute` or its RunError, as a value that can be sent to other processes."""
    try:
        return compute()
    except RunError as error:
        return error


def unwrap[T](outcome: T | RunError) -> T:
    if isinstance(outcome, RunError):
        raise outcome
    return outcome
