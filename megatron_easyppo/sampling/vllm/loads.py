"""Which vLLM server samples each episode."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import NoReturn

import numpy as np

from megatron_easyppo.errors import ServerFailed
from megatron_easyppo.sampling.vllm.server import Server

_WAITING = "vllm:num_requests_waiting"
_PAUSE_SECONDS = 1
_EMPTY_QUEUES = 4  # among the fullest servers, after which the emptier ones are taken to have none either


class ServerLoads:
    """A server's load is the number of its unfinished episodes for each of its devices."""

    def __init__(self, servers: list[Server]) -> None:
        self.servers = servers
        self._widths = np.array([server.width for server in servers])
        self._counts = np.zeros(len(servers), int)
        self._episodes: list[set[int]] = [set() for _ in servers]  # their numbers
        self._server_of: dict[int, int] = {}
        self._watching = asyncio.Lock()

    def place(self, numbers: Iterable[int], together: int = 1) -> dict[int, int]:
        """The least loaded server for each episode, or for each run of so many that are to share a prefix cache."""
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

    async def drain_queues(self, move: Callable[[int, int], Awaitable[None]]) -> NoReturn:
        """Keep calling `move(episode, server)` for episodes that wait at one server while another has room."""
        async with self._watching:  # one watch is enough, however many batches are being sampled
            while True:
                await asyncio.sleep(_PAUSE_SECONDS)
                empty_queues = 0
                for server in np.argsort(-self._counts / self._widths).tolist():
                    if empty_queues == _EMPTY_QUEUES or not self._has_room_elsewhere(server, self._counts[server] - 1):
                        break
                    empty_queues += not await self._drain(server, move)

    async def _drain(self, server: int, move: Callable[[int, int], Awaitable[None]]) -> bool:
        """A request's priority is its episode's number, so the latest ones wait. Returns whether any has moved."""
        waiting = 0
        with suppress(ServerFailed):  # which its episodes will report
            waiting = int((await self.servers[server].statistics(_WAITING)).get(_WAITING, 0))
        running, moves = self._counts[server] - waiting, []
        for number in sorted(self._episodes[server], reverse=True)[:waiting]:
            if self._has_room_elsewhere(server, running):
                target = self._least_loaded()
                self.release(number)
                self._add(number, target)
                moves.append(move(number, target))
        await asyncio.gather(*moves)
        return bool(moves)

    def _has_room_elsewhere(self, server: int, running: int) -> bool:
        """Whether another server could take one more episode, if it can run as many per device as this one does."""
        return bool(((self._counts + 1) / self._widths).min() <= running / self._widths[server])

    def _least_loaded(self) -> int:
        return int(((self._counts + 1) / self._widths).argmin())

    def _add(self, number: int, server: int) -> None:
        self._server_of[number] = server
        self._episodes[server].add(number)
        self._counts[server] += 1
