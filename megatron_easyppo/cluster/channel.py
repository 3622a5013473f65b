"""Calls between two processes of a job, in both directions and any number at once."""

import asyncio
import pickle
import socket
import sys
import traceback
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from contextvars import ContextVar
from itertools import count
from typing import Any, Self

from megatron_easyppo.errors import RunError

_LENGTH_BYTES = 8
_calling: ContextVar["Channel"] = ContextVar("calling")


class ChannelClosed(Exception):
    """The process at the other end has ended."""


class Channel:
    """A connection over which each of two processes can call the other's coroutines.

    The other end may call the coroutines of `handler`. It is a child process or knows the job's secret, so its pickles
    are trusted.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, handler: object) -> None:
        self._reader = reader
        self._writer = writer
        self._handler = handler
        self._numbers = count()
        self._awaited: dict[int, asyncio.Future[Any]] = {}  # our calls, by number
        self._answering: dict[int, asyncio.Task[None]] = {}  # the other end's calls, by number
        self.receiving = asyncio.create_task(self._receive())  # done once the channel has closed

    @classmethod
    async def open(cls, connection: socket.socket, handler: object) -> Self:
        return cls(*await asyncio.open_connection(sock=connection), handler)

    @staticmethod
    def calling() -> "Channel":
        """Return the channel that the current call came through. Only a handler's coroutine may call this."""
        return _calling.get()

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the other end's handler, and return its result.

        A RunError at the other end is raised here. Cancelling the call cancels it there too.
        """
        if self.receiving.done():
            raise ChannelClosed
        number = next(self._numbers)
        self._awaited[number] = asyncio.Future()
        try:
            self._send("call", number, (method, arguments))
            return await self._awaited[number]
        except asyncio.CancelledError:
            self._send("cancel", number, None)
            raise
        finally:
            del self._awaited[number]

    def close(self) -> None:
        self._writer.transport.abort()

    async def close_when_frozen(self, hang_timeout: float) -> None:
        """Close the channel once the other end stops answering. Its handler must have a coroutine `ping`."""
        with suppress(ChannelClosed, TimeoutError):
            await self.call("ping")  # no timeout, since the other end may still be importing
            while True:
                await asyncio.sleep(hang_timeout / 10)
                await asyncio.wait_for(self.call("ping"), hang_timeout / 2)
        self.close()

    def _send(self, kind: str, number: int, content: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(_framed(kind, number, content))

    async def _receive(self) -> None:
        try:
            while True:
                length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                self._handle(*pickle.loads(await self._reader.readexactly(length)))
        except (asyncio.IncompleteReadError, OSError):
            pass
        finally:
            self.close()
            for task in self._answering.values():
                task.cancel()
            for future in self._awaited.values():
                if not future.done():
                    future.set_exception(ChannelClosed())

    def _handle(self, kind: str, number: int, content: Any) -> None:
        if kind == "call":
            self._answering[number] = asyncio.create_task(self._answer(number, *content))
            self._answering[number].add_done_callback(lambda _: self._answering.pop(number))
        elif kind == "cancel":
            if number in self._answering:
                self._answering[number].cancel()
        elif (future := self._awaited.get(number)) and not future.done():
            (future.set_exception if kind == "error" else future.set_result)(content)

    async def _answer(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        _calling.set(self)
        try:
            self._send("result", number, await getattr(self._handler, method)(*arguments))
        except Exception as error:
            self._send("error", number, _picklable(error))


class Shortcut:
    """A stand-in for a Channel whose other end is in this same process. It calls the handler directly."""

    def __init__(self, handler: object) -> None:
        self._handler = handler

    async def call(self, method: str, *arguments: Any) -> Any:
        return await getattr(self._handler, method)(*arguments)


def answer_next_call(connection: socket.socket, handler: object) -> bool:
    """Answer one call from a Channel with a handler's plain methods. Return False once the channel has closed."""
    try:
        length = int.from_bytes(_receive_exactly(connection, _LENGTH_BYTES))
        kind, number, content = pickle.loads(_receive_exactly(connection, length))
        if kind == "call":  # a cancellation can only come too late
            method, arguments = content
            try:
                reply = _framed("result", number, getattr(handler, method)(*arguments))
            except Exception as error:
                reply = _framed("error", number, _picklable(error))
            connection.sendall(reply)
    except ConnectionError:
        return False
    return True


async def start_child(module: str, settings: object) -> tuple[Process, socket.socket]:
    """Start `module`, which must call `parent_connection`. Return its process and our end of the connection."""
    ours, theirs = socket.socketpair()
    with theirs:
        # -P: a file in the user's folder must not shadow a library. -u: nothing that it prints is lost if it is killed.
        command = [sys.executable, "-P", "-u", "-m", module, str(theirs.fileno())]
        # In a session of its own, it is spared the terminal's Ctrl-C.
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, pass_fds=[theirs.fileno()], start_new_session=True
        )
    assert process.stdin
    process.stdin.write(pickle.dumps(sys.path) + pickle.dumps(settings))
    process.stdin.close()
    return process, ours


def parent_connection() -> tuple[socket.socket, Any]:
    """In a child process, return its end of the connection and the settings that it was started with."""
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    sys.path[:] = pickle.load(sys.stdin.buffer)
    return connection, pickle.load(sys.stdin.buffer)


def _framed(kind: str, number: int, content: Any) -> bytes:
    message = pickle.dumps((kind, number, content), pickle.HIGHEST_PROTOCOL)
    return len(message).to_bytes(_LENGTH_BYTES) + message


def _picklable(error: Exception) -> Exception:
    """Return an error that can be pickled. Any error but a RunError is replaced, and its traceback is logged."""
    if isinstance(error, RunError):
        return error
    traceback.print_exception(error)
    return RuntimeError(f"{type(error).__name__}: {error}")


def _receive_exactly(connection: socket.socket, size: int) -> bytearray:
    received = bytearray()
    while len(received) < size:
        if not (piece := connection.recv(min(size - len(received), 2**20))):
            raise ConnectionResetError
        received += piece
    return received
