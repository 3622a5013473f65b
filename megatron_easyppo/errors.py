"""Failures that are reported as a message, with no traceback."""


class RunError(Exception):
    """The run cannot safely go on."""

    exit_status = 1


class UserError(RunError):
    """A mistake in the user's input. The message names the file, row or key."""

    exit_status = 2


class ServerFailed(RunError):
    """A vLLM server has. The trainer's models are unharmed, so they can still be saved."""


class Stopped(RunError):
    """The job ended on request, or ahead of its time limit. The same command goes on from there."""

    exit_status = 75  # EX_TEMPFAIL
