"""The episode workers as their node sees them: which of them plays a group, and what becomes of one that dies."""

import asyncio
import logging
import socket
from asyncio.subprocess import Process
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace

from megatron_easyppo.cluster.channel import Channel, ChannelClosed, start_child
from megatron_easyppo.episodes.assignment import Assignment, WorkerSettings
from megatron_easyppo.errors import RunError

log = logging.getLogger(__name__)

_ATTEMPTS = 3  # to play a group


class _Slot:
    """Holds one worker process, and replaces it if it dies."""

    def __init__(self, settings: WorkerSettings, services: object) -> None:
        self._settings = settings
        self._services = services
        self._restarting = asyncio.Lock()
        self._running: tuple[Process, Channel, asyncio.Task[None]] | None = None
        self.groups = 0

    async def channel(self) -> Channel:
        async with self._restarting:
            if self._running and self._running[1].receiving.done():
                log.warning("an episode worker has died, so a new one runs its unfinished episodes again")
                await self.close()
            if not self._running:
                process, connection = await start_child("megatron_easyppo.episodes.worker", self._settings)
                channel = await Channel.open(connection, self._services)
                watching = asyncio.create_task(channel.close_when_frozen(self._settings.hang_timeout))
                self._running = process, channel, watching
            return self._running[1]

    async def close(self) -> None:
        if self._running:
            (process, channel, watching), self._running = self._running, None
            watching.cancel()
            channel.close()
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


class EpisodeWorkers:
    """A node's pool of episode workers. Its coroutines run on this process's long-lived event loop."""

    def __init__(self, size: int, settings: WorkerSettings, services: object) -> None:
        """The workers call the coroutines of `services`."""
        self._slots = [_Slot(settings, services) for _ in range(size)]
        self._slot_of: dict[int, _Slot] = {}  # by the number of each episode that is being played

    async def start(self) -> None:
        for slot in self._slots:
            await slot.channel()

    async def close(self) -> None:
        for slot in self._slots:
            await slot.close()

    async def play(self, assignment: Assignment, delivered: Container[int]) -> None:
        """Run a group on the least loaded worker.

        If that dies, its replacement runs the episodes that are not yet `delivered` again, from the same seeds.
        """
        slot = min(self._slots, key=lambda slot: slot.groups)
        slot.groups += 1
        self._slot_of |= dict.fromkeys(assignment.seeds, slot)
        try:
            for _ in range(_ATTEMPTS):
                seeds = {number: seed for number, seed in assignment.seeds.items() if number not in delivered}
                with suppress(ChannelClosed):
                    return await (await slot.channel()).call("play_group", replace(assignment, seeds=seeds))
        finally:
            slot.groups -= 1
            for number in assignment.seeds:
                del self._slot_of[number]
        raise RunError(
            f"an episode worker on {socket.gethostname()} died {_ATTEMPTS} times while it ran the episodes of "
            f"{assignment.prompt.id}, as happens when a node runs out of host memory. Its output is in the log of "
            "rank 0 if that is the head node, and otherwise in that node's episodes log"
        )

    async def move(self, number: int, server: int) -> bool:
        if slot := self._slot_of.get(number):
            with suppress(ChannelClosed):
                return await (await slot.channel()).call("move", number, server)
        return False
