"""A command's launcher in the test's own process, for refusals that come before it starts any other."""

import signal

import pytest

from megatron_easyppo.cluster.nodes import Allocation
from megatron_easyppo.commands.train import train
from megatron_easyppo.errors import UserError
from support.ranks import config_from


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")} if folder.exists() else None


def refusal_of(settings, command=train):
    """Its message. The run folder must be left exactly as it was."""
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    before = contents(settings["run.dir"])
    try:
        with pytest.raises(UserError) as refusal:
            command(config_from(settings), Allocation())
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)
    assert contents(settings["run.dir"]) == before
    return str(refusal.value)
