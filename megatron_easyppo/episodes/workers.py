"""The episode workers as rank 0 sees them: which of them plays a group, and what they may ask of rank 0."""

import asyncio
import logging
from asyncio.subprocess import Process
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from megatron_easyppo.cluster.channel import Channel, ChannelClosed, start_child
from megatron_easyppo.episodes.assignment import Assignment, WorkerSettings
from megatron_easyppo.errors import RunError
from megatron_easyppo.sampling.engine import Stream
from megatron_easyppo.sampling.requests import Completion, Request
from megatron_easyppo.tasks.runner import TaskRunner

log = logging.getLogger(__name__)

_ATTEMPTS = 3  # to play a group


@dataclass(frozen=True)
class _Group:
    streams: list[Stream]
    on_delivery: Callable[[Any], None]
    delivered: dict[int, Any] = field(default_factory=dict)  # by place in the group


class _Services:
    """The workers call its coroutines."""

    def __init__(self, tasks: TaskRunner, groups: dict[int, _Group]) -> None:
        self.observe = tasks.observe
        self.score = tasks.score
        self.run_agent = tasks.run_agent
        self._groups = groups
        self._topics_warned_of: set[str] = set()

    async def warn_once(self, topic: str, warning: str) -> None:
        if topic not in self._topics_warned_of:
            self._topics_warned_of.add(topic)
            log.warning("%s", warning)

    async def generate(self, number: int, sample: int, request: Request) -> Completion:
        return await self._group(number).streams[sample].generate(request)

    async def close_stream(self, number: int, sample: int) -> None:
        self._group(number).streams[sample].close()

    async def deliver(self, number: int, episodes: dict[int, Any]) -> None:
        group = self._group(number)
        group.delivered.update(episodes)
        for episode in episodes.values():
            group.on_delivery(episode)

    def _group(self, number: int) -> _Group:
        if number not in self._groups:
            raise RunError("the group has been cancelled")  # and its worker is about to hear so
        return self._groups[number]


class _Slot:
    """A worker, and after its death its successor."""

    def __init__(self, settings: WorkerSettings, services: _Services, hang_timeout: float) -> None:
        self._settings = settings
        self._services = services
        self._hang_timeout = hang_timeout
        self._restarting = asyncio.Lock()
        self._running: tuple[Process, Channel, asyncio.Task[None]] | None = None
        self.groups = 0

    async def channel(self) -> Channel:
        async with self._restarting:
            if self._running and self._running[1].receiving.done():
                log.warning("an episode worker has died, so another plays its unfinished episodes again")
                await self.close()
            if not self._running:
                process, connection = await start_child("megatron_easyppo.episodes.worker", self._settings)
                channel = await Channel.open(connection, self._services)
                self._running = process, channel, asyncio.create_task(self._close_when_frozen(channel))
            return self._running[1]

    async def close(self) -> None:
        if self._running:
            (process, channel, watching), self._running = self._running, None
            watching.cancel()
            channel.close()
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _close_when_frozen(self, channel: Channel) -> None:
        with suppress(ChannelClosed, TimeoutError):
            await channel.call("ping")  # its imports have no time limit
            while True:
                await asyncio.sleep(self._hang_timeout / 10)
                await asyncio.wait_for(channel.call("ping"), self._hang_timeout / 2)
        channel.close()


class EpisodeWorkers:
    """Its coroutines run on this process's lasting event loop."""

    def __init__(self, size: int, settings: WorkerSettings, tasks: TaskRunner, hang_timeout: float) -> None:
        self._groups: dict[int, _Group] = {}  # those that are being played
        self._numbers = count()
        services = _Services(tasks, self._groups)
        self._slots = [_Slot(settings, services, hang_timeout) for _ in range(size)]

    async def start(self) -> None:
        for slot in self._slots:
            await slot.channel()

    async def close(self) -> None:
        for slot in self._slots:
            await slot.close()

    async def play(
        self, assignment: Assignment, streams: list[Stream], on_delivery: Callable[[Any], None]
    ) -> list[Any]:
        """The group's episodes, in order. They are PlayedEpisodes if the job's own reward model is to score them.

        If the worker dies, another plays the unfinished episodes again, from the same seeds.
        """
        number, slot = next(self._numbers), min(self._slots, key=lambda slot: slot.groups)
        group = self._groups[number] = _Group(streams, on_delivery)
        slot.groups += 1
        try:
            for _ in range(_ATTEMPTS):
                seeds = {sample: seed for sample, seed in assignment.seeds.items() if sample not in group.delivered}
                with suppress(ChannelClosed):
                    channel = await slot.channel()
                    await channel.call("play_group", number, replace(assignment, seeds=seeds))
                    return [group.delivered[sample] for sample in assignment.seeds]
        finally:
            slot.groups -= 1
            del self._groups[number]
        raise RunError(
            f"an episode worker died {_ATTEMPTS} times while it played {assignment.prompt.id}, as happens when a node "
            "runs out of host memory; what it printed is in the log of rank 0"
        )
