"""The process that task processes are forked from, so that one starts in milliseconds.

It runs none of the user's code, so it cannot hang, and they inherit nothing of the user's. When its parent is gone, it
ends them and all of their descendants.
"""

import asyncio
import gc
import importlib
import os
import signal
import socket
import traceback
from asyncio.subprocess import Process
from contextlib import suppress
from typing import NoReturn

import megatron_easyppo.tasks.math  # noqa: F401 (the default task, which every process would otherwise import)
from megatron_easyppo.cluster.channel import parent_connection, start_child
from megatron_easyppo.cluster.descendants import ending_descendants
from megatron_easyppo.config.secrets import keep_secrets_out_of_logs
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.tasks.processes.child import serve

_REQUEST_BYTES = 256  # the names of the libraries to import first; the new process's connection comes with them
# Some schedulers signal every process of a job. With SIGCHLD ignored, no child that ends is left as a zombie.
_IGNORED = (signal.SIGTERM, signal.SIGUSR1, signal.SIGCHLD)


class ProcessStarter:
    """Asks the starter process to fork task processes. It launches the starter on first use, and again if it dies."""

    def __init__(self, config: TaskConfig) -> None:
        self._config = config
        self._lock = asyncio.Lock()
        self._running: tuple[Process, socket.socket] | None = None

    async def start_process(self, libraries: list[str]) -> socket.socket:
        """Fork a task process that has `libraries` already imported, and return the connection to it."""
        ours, theirs = socket.socketpair()
        request = " ".join(libraries).encode().ljust(_REQUEST_BYTES)
        with theirs:
            async with self._lock:
                try:
                    socket.send_fds(await self._connection(), [request], [theirs.fileno()])
                except ConnectionError:  # the starter was killed
                    await self.close()
                    socket.send_fds(await self._connection(), [request], [theirs.fileno()])
        return ours

    async def close(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            connection.close()
            await process.wait()

    async def _connection(self) -> socket.socket:
        self._running = self._running or await start_child(__name__, self._config)
        return self._running[1]


def main() -> None:
    parent, config = parent_connection()
    keep_secrets_out_of_logs()
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    with ending_descendants(), suppress(ConnectionError):
        while True:
            request, descriptors, *_ = socket.recv_fds(parent, _REQUEST_BYTES, 1)
            if not descriptors:
                return
            for library in request.decode().split():
                with suppress(Exception):  # the user's own import then says what is wrong
                    importlib.import_module(library)
            gc.freeze()  # or a child's garbage collector would copy every page that it inherits
            with socket.socket(fileno=descriptors[0]) as connection:
                if os.fork() == 0:
                    parent.close()
                    _become_a_task_process(connection, config)


def _become_a_task_process(connection: socket.socket, config: TaskConfig) -> NoReturn:
    try:
        os.setsid()
        for number in _IGNORED:
            signal.signal(number, signal.SIG_DFL)
        connection.set_inheritable(False)
        serve(connection, config)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)  # a normal exit would wait for the user's threads


if __name__ == "__main__":
    main()
