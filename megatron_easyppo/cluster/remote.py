"""Channels between the processes of a job on different nodes. Each end first proves that it knows the job's secret."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import answer_challenge, deliver_challenge
from pathlib import Path

from megatron_easyppo.cluster.channel import Channel, ChannelClosed
from megatron_easyppo.cluster.nodes import authenticate

_HANDSHAKE_SECONDS = 60
_REFUSALS = (OSError, EOFError, AuthenticationError, AssertionError)  # the last is how Python refuses a malformed one


@dataclass(frozen=True)
class Listener:
    """The address, name and log of a process that accepts channels."""

    name: str
    host: str
    port: int
    log: Path

    async def connect(self, secret: str, handler: object, seconds: float) -> Channel:
        def shake_hands() -> socket.socket:
            connection = socket.create_connection((self.host, self.port), seconds)
            return _authenticated(connection, secret, seconds, answer_challenge, deliver_challenge)

        try:
            return await Channel.open(await asyncio.to_thread(shake_hands), handler)
        except _REFUSALS:
            raise ChannelClosed from None


async def accept_channels(listening: socket.socket, secret: str, handler: object) -> None:
    """Serve connections until cancelled. Nothing that a stranger sends is unpickled."""

    async def serve(connection: socket.socket) -> None:
        with suppress(*_REFUSALS):
            steps = deliver_challenge, answer_challenge
            proven = await asyncio.to_thread(_authenticated, connection, secret, _HANDSHAKE_SECONDS, *steps)
            await (await Channel.open(proven, handler)).receiving

    listening.setblocking(False)
    with listening:
        async with asyncio.TaskGroup() as connections:
            while True:
                connections.create_task(serve((await asyncio.get_running_loop().sock_accept(listening))[0]))


def _authenticated(connection: socket.socket, secret: str, seconds: float, *steps: Callable) -> socket.socket:
    link, _ = authenticate(connection, secret, *steps, seconds=seconds)
    with link:
        return socket.socket(fileno=socket.dup(link.fileno()))
