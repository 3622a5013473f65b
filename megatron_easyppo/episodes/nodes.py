"""The nodes that play and hold the episodes, as the head and the other ranks see them."""

import asyncio
import logging
import math
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, islice
from typing import Any

from megatron_easyppo import event_loop
from megatron_easyppo.cluster.channel import Channel, ChannelClosed, Shortcut
from megatron_easyppo.cluster.parallel_map import interleave
from megatron_easyppo.cluster.remote import Listener
from megatron_easyppo.episodes.assignment import Assignment, WorkerSettings
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.node import EpisodeNode
from megatron_easyppo.episodes.rows import EpisodeRow
from megatron_easyppo.errors import Fault, RunError, UserError
from megatron_easyppo.sampling.engine import Stream
from megatron_easyppo.sampling.requests import Completion, Request
from megatron_easyppo.sampling.vllm.plugin import SECRET_VARIABLE
from megatron_easyppo.sampling.vllm.server import START_TIMEOUT_SECONDS, Server

log = logging.getLogger(__name__)

type Location = tuple[int, int]  # the node that holds an episode, and the episode's number
type CallNode = Callable[..., Awaitable[Any]]  # with a node's index, a coroutine's name and its arguments


class _Services:
    """The coroutines of rank 0 that the nodes call."""

    def __init__(self) -> None:
        # Both are keyed by the number of each running episode.
        self.streams: dict[int, Stream] = {}
        self.receivers: dict[int, Callable[[EpisodeRow], None]] = {}
        self._topics_warned_of: set[str] = set()

    async def warn_once(self, topic: str, warning: str) -> None:
        if topic not in self._topics_warned_of:
            self._topics_warned_of.add(topic)
            log.warning("%s", warning)

    async def generate(self, number: int, request: Request) -> Completion:
        return await _unless_cancelled(self.streams, number).generate(request)

    async def close_stream(self, number: int) -> None:
        _unless_cancelled(self.streams, number).close()

    async def deliver(self, rows: list[EpisodeRow]) -> None:
        for row in rows:
            _unless_cancelled(self.receivers, row.number)(row)


class EpisodeNodes:
    """Rank 0's handle on all nodes, of which its own is the first. Its coroutines run on rank 0's event loop."""

    def __init__(self, others: Sequence[Listener], main_thread: Executor) -> None:
        self.own = EpisodeNode(0, main_thread)
        self._others = others
        self._links: list[Channel | Shortcut] = [Shortcut(self.own)]
        self._watching: list[asyncio.Task[None]] = []
        self._services = _Services()
        self._numbers = count()
        self._loads: list[int] = []  # the unfinished episodes of each node that plays any
        self._node_of: dict[int, int] = {}  # by the number of each episode that is being played

    async def start(self, settings: WorkerSettings) -> None:
        """Start the nodes. Each that runs episodes takes a share of the groups, and of `task.concurrency`."""
        channels = await event_loop.gather(*(_connect(n, self._services, START_TIMEOUT_SECONDS) for n in self._others))
        self._links += channels
        self._watching = [asyncio.create_task(each.close_when_frozen(settings.hang_timeout)) for each in channels]
        shares = settings.task.divided_among(len(self._links))
        self._loads = [0] * len(shares)
        most_groups = math.ceil(settings.most_groups / len(shares))
        first, *others = (replace(settings, task=share, most_groups=most_groups) for share in shares)
        # Here first, since a mistake in the user's code is then reported once, and caches are built once.
        await self.own.start(first, Shortcut(self._services))
        await event_loop.gather(*(self._start(node, own) for node, own in enumerate(others, 1)))

    async def close(self) -> None:
        """Stop rank 0's own node. The other nodes' processes are ended by their launchers."""
        for watching in self._watching:
            watching.cancel()
        await self.own.stop()

    def new_numbers(self, episodes: int) -> list[int]:
        return list(islice(self._numbers, episodes))

    async def play(
        self, assignment: Assignment, streams: dict[int, Stream], on_delivery: Callable[[EpisodeRow], None]
    ) -> None:
        """Play a group on the least loaded node. Only an engine in this process has `streams`, one for each episode."""
        node, services = self._loads.index(min(self._loads)), self._services

        def receive(row: EpisodeRow) -> None:
            self._loads[self._node_of.pop(row.number)] -= 1
            on_delivery(row)

        self._loads[node] += len(assignment.seeds)
        self._node_of |= dict.fromkeys(assignment.seeds, node)
        services.streams |= streams
        services.receivers |= dict.fromkeys(assignment.seeds, receive)
        try:
            await self._call(node, "play_group", assignment)
        finally:
            for number in assignment.seeds:
                self._loads[node] -= self._node_of.pop(number, None) is not None
                services.streams.pop(number, None)
                del services.receivers[number]

    async def move(self, number: int, server: int) -> bool:
        return number in self._node_of and await self._call(self._node_of[number], "move", number, server)

    async def hold(self, episodes: list[Episode]) -> list[EpisodeRow]:
        """Keep episodes that no node has played, such as saved ones, on the head node."""
        return await self.own.hold(dict(zip(self.new_numbers(len(episodes)), episodes, strict=True)))

    async def fetch(self, rows: list[EpisodeRow]) -> list[Episode]:
        return await self.for_each(rows, "fetch")

    async def forget(self, rows: list[EpisodeRow]) -> None:
        await self.for_each(rows, "forget")

    async def for_each(self, rows: list[EpisodeRow], method: str, values: list | None = None, *arguments: Any) -> list:
        """Call each node once, with its episodes' numbers and their `values`. Returns a result for each row."""
        return await _for_each(self._call, [(row.node, row.number) for row in rows], method, values, *arguments)

    async def call_any(self, turn: int, method: str, *arguments: Any) -> Any:
        """Call a coroutine that any node could run. Consecutive values of `turn` go to different nodes."""
        return await self._call(turn % len(self._links), method, *arguments)

    async def ask_servers(self, servers: list[Server], method: str, *arguments: Any) -> list[Any]:
        """Call a coroutine of every server.

        The nodes share the calls, as a thousand would take this process seconds.
        """
        nodes = len(self._links)
        calls = (self._call(node, "ask_servers", servers[node::nodes], method, *arguments) for node in range(nodes))
        return interleave(await event_loop.gather(*calls))

    async def _start(self, node: int, settings: WorkerSettings) -> None:
        try:
            await self._call(node, "start", settings)
        except UserError as error:
            raise UserError(
                f"{self._others[node - 1].name} cannot run the task, although the head node can: {error}\n"
                "With task.nodes=1, rewards and tools run on the head node alone"
            ) from None

    async def _call(self, node: int, method: str, *arguments: Any) -> Any:
        if node == 0:
            return await self._links[0].call(method, *arguments)
        with _reporting_loss_of(self._others[node - 1]):
            return await self._links[node].call(method, *arguments)


class Fetcher:
    """Fetches episodes from the nodes for any rank. It connects only to the nodes that hold some of them."""

    def __init__(self, listeners: Sequence[Listener], own: EpisodeNode | None, timeout: float) -> None:
        """`listeners` are those of all nodes. Rank 0 has the first node as its `own`."""
        self._listeners = listeners
        self._own = own
        self._timeout = timeout

    def get(self, method: str, places: Iterable[Location]) -> list[Any]:
        return event_loop.run(_for_each(self._call, list(places), method))

    async def _call(self, node: int, method: str, *arguments: Any) -> Any:
        if node == 0 and self._own:
            return await Shortcut(self._own).call(method, *arguments)
        channel = await _connect(self._listeners[node], None, self._timeout / 4)
        try:
            with _reporting_loss_of(self._listeners[node]):
                return await asyncio.wait_for(channel.call(method, *arguments), self._timeout / 2)
        finally:
            channel.close()


async def _for_each(
    call: CallNode, places: list[Location], method: str, values: list | None = None, *arguments: Any
) -> list:
    by_node: dict[int, dict[int, Any]] = defaultdict(dict)
    for (node, number), value in zip(places, values or [None] * len(places), strict=True):
        by_node[node][number] = value

    async def ask(node: int, own: dict[int, Any]) -> dict[int, Any]:
        return dict(zip(own, await call(node, method, own, *arguments), strict=True))

    answers = await event_loop.gather(*(ask(node, own) for node, own in by_node.items()))
    results = dict(zip(by_node, answers, strict=True))
    return [results[node][number] for node, number in places]


async def _connect(listener: Listener, handler: object, seconds: float) -> Channel:
    with _reporting_loss_of(listener):
        return await listener.connect(os.environ[SECRET_VARIABLE], handler, seconds)


@contextmanager
def _reporting_loss_of(listener: Listener) -> Iterator[None]:
    try:
        yield
    except (ChannelClosed, TimeoutError):
        raise Fault(f"{listener.name} has died or does not answer. Its log is {listener.log}") from None


def _unless_cancelled[T](by_number: dict[int, T], number: int) -> T:
    if number not in by_number:
        raise RunError("the episode has been cancelled")  # and its worker is about to hear so
    return by_number[number]
