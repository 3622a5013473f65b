"""Failures that are reported as a message, with no traceback."""


class RunError(Exception):
    """The run cannot safely go on."""

    exit_status = 1


class UserError(RunError):
    """A mistake in the user's input. The message names the file, row or key."""

    exit_status = 2
