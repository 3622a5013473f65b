"""Which vLLM server samples each episode."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import NoReturn

import numpy as np

from megatron_easyppo.errors import ServerFailed
from megatron_easyppo.sampling.vllm.server import AskServers, Server

_RUNNING, _WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"
_SERVERS_ASKED_IN_A_SECOND = 128  # so that the watch costs the head the same in a larger job

type Move = Callable[[int, int], Awaitable[bool]]  # of an episode's number and a server; whether the episode has moved


class ServerLoads:
    """Balances episodes over the servers. A server's load is its number of unfinished episodes per device."""

    def __init__(self, servers: list[Server]) -> None:
        self.servers = servers
        self._widths = np.array([server.width for server in servers])
        self._counts = np.zeros(len(servers), int)
        self._episodes: list[set[int]] = [set() for _ in servers]  # their numbers
        self._server_of: dict[int, int] = {}
        self._watching = asyncio.Lock()

    def place(self, numbers: Iterable[int], together: int = 1) -> dict[int, int]:
        """Give each episode the least loaded server.

        Each run of `together` episodes shares one, for its prefix cache.
        """
        placed: dict[int, int] = {}
        for index, number in enumerate(numbers):
            if index % together == 0:
                server = self._least_loaded()
            self._add(number, server)
            placed[number] = server
        return placed

    def release(self, number: int) -> None:
        if (server := self._server_of.pop(number, None)) is not None:
            self._episodes[server].remove(number)
            self._counts[server] -= 1

    async def drain_queues(self, ask: AskServers, move: Move) -> NoReturn:
        """Keep moving episodes that wait at one server to another that has room."""
        async with self._watching:  # one watch is enough, however many batches are being sampled
            while True:
                await asyncio.sleep(max(1, len(self.servers) / _SERVERS_ASKED_IN_A_SECOND))
                with suppress(ServerFailed):  # which its episodes will report
                    reports = await ask(self.servers, "statistics", _RUNNING, _WAITING)
                    running, waiting = (
                        np.array([own.get(name, 0) for own in reports]) for name in (_RUNNING, _WAITING)
                    )
                    for server in np.flatnonzero(waiting).tolist():
                        await self._drain(server, running, waiting, move)

    async def _drain(self, server: int, running: np.ndarray, waiting: np.ndarray, move: Move) -> None:
        """Move the episodes that wait at `server` to others that run fewer requests per device.

        A request's priority is its episode's number, so the latest episodes are the likeliest to wait.
        """
        to_move = waiting[server]
        for number in sorted(self._episodes[server], reverse=True):
            loads = np.where(waiting > 0, np.inf, (running + 1) / self._widths)
            if not to_move or loads[target := int(loads.argmin())] > running[server] / self._widths[server]:
                return
            if await move(number, target) and number in self._server_of:  # it may have ended meanwhile
                self.release(number)
                self._add(number, target)
                running[target] += 1
                to_move -= 1

    def _least_loaded(self) -> int:
        return int(((self._counts + 1) / self._widths).argmin())

    def _add(self, number: int, server: int) -> None:
        self._server_of[number] = server
        self._episodes[server].add(number)
        self._counts[server] += 1
