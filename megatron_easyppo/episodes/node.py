"""One node's share of the episodes: it has them sampled and scored, and holds them until the ranks have their tokens.

On the head node it is a part of rank 0. On every other node it is a separate process, which this module runs.
"""

import asyncio
import os
import signal
import socket
import sys
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from megatron_easyppo import event_loop
from megatron_easyppo.cluster.channel import Channel, Shortcut
from megatron_easyppo.cluster.remote import accept_channels
from megatron_easyppo.config.secrets import keep_secrets_out_of_logs
from megatron_easyppo.data.conversation import Problem
from megatron_easyppo.episodes import saved_lines
from megatron_easyppo.episodes.assignment import Assignment, WorkerSettings
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.rows import EpisodeRow
from megatron_easyppo.episodes.scoring import PlayedEpisode
from megatron_easyppo.episodes.workers import EpisodeWorkers
from megatron_easyppo.errors import writing
from megatron_easyppo.sampling.vllm.plugin import SECRET_VARIABLE
from megatron_easyppo.sampling.vllm.server import Server, ask_servers
from megatron_easyppo.tasks.failures import Failure
from megatron_easyppo.tasks.reward_function import conversation_of
from megatron_easyppo.tasks.runner import TaskRunner, worker_count
from megatron_easyppo.tasks.scores import Score

type Conversation = list[dict[str, str]]


class EpisodeNode:
    """Runs a node's episode workers and task processes, and holds the finished episodes.

    Rank 0 and the other ranks call its public coroutines. Those that concern several episodes take a mapping from
    episode numbers, and return a list in that mapping's order.
    """

    def __init__(self, index: int, main_thread: Executor) -> None:
        self._index = index
        self._main_thread = main_thread
        self._episodes: dict[int, Any] = {}  # a PlayedEpisode until the job's own reward model has scored it
        self._problems: dict[int, Problem] = {}  # of the episodes that wait for that reward model
        self._encoded: dict[int, bytes] = {}  # for the file that is being written
        self._tasks: TaskRunner | None = None
        self._workers: EpisodeWorkers | None = None
        self._settings: WorkerSettings
        self._head: Channel | Shortcut

    async def ping(self) -> None:
        """Does nothing. An answer shows that the node has not frozen."""

    async def start(self, settings: WorkerSettings, head: Shortcut | None = None) -> None:
        """Start the workers and the task processes. A head on another node is reached through its call's channel."""
        self._settings, self._head = settings, head or Channel.calling()
        # The user's code may do things as it is imported that only a main thread can, such as handling a signal.
        self._tasks = tasks = await asyncio.wrap_future(self._main_thread.submit(TaskRunner, settings.task))
        of_the_head = {name: partial(self._head.call, name) for name in ("generate", "close_stream", "warn_once")}
        services = SimpleNamespace(
            observe=tasks.observe, score=tasks.score, run_agent=tasks.run_agent, deliver=self._deliver, **of_the_head
        )
        self._workers = EpisodeWorkers(min(worker_count(settings.task), settings.most_groups), settings, services)
        await self._workers.start()

    async def stop(self) -> None:
        if self._workers:
            await self._workers.close()
        if self._tasks:
            await asyncio.to_thread(self._tasks.close)

    async def play_group(self, assignment: Assignment) -> None:
        """Run the group's episodes on a worker. Rank 0 is told of each episode as it ends."""
        assert self._workers
        if self._settings.task.local_reward_model:
            self._problems |= dict.fromkeys(assignment.seeds, assignment.prompt.problem)
        await self._workers.play(assignment, delivered=self._episodes)

    async def move(self, number: int, server: int) -> bool:
        assert self._workers
        return await self._workers.move(number, server)

    async def hold(self, episodes: dict[int, Any]) -> list[EpisodeRow]:
        self._episodes |= episodes
        plain = {n: each.episode if isinstance(each, PlayedEpisode) else each for n, each in episodes.items()}
        return [EpisodeRow.of(episode, number, self._index) for number, episode in plain.items()]

    async def needs_a_score(self, numbers: dict[int, None]) -> list[bool]:
        return [self._episodes[number].needs_a_score(self._settings.task) for number in numbers]

    async def conversations(self, numbers: dict[int, None]) -> list[Conversation]:
        """The episodes as the conversations that the job's own reward model scores."""
        assert self._tasks
        tasks, problems = self._tasks.tasks, self._problems
        return [
            conversation_of(tasks.of(problems[n].data_source), problems[n], self._episodes[n].turns) for n in numbers
        ]

    async def settle(self, scores: dict[int, Score | Failure | None]) -> list[EpisodeRow]:
        """Give the episodes their scores from the job's own reward model, and return their updated rows."""
        for number in scores:
            del self._problems[number]
        return await self.hold({n: self._episodes[n].scored(score, self._settings.task) for n, score in scores.items()})

    async def fetch(self, numbers: dict[int, None]) -> list[Episode]:
        return [self._episodes[number] for number in numbers]

    async def fetch_without_texts(self, numbers: dict[int, None]) -> list[Episode]:
        return [replace(self._episodes[number], text="", calls=()) for number in numbers]

    async def forget(self, numbers: dict[int, None]) -> list[None]:
        for number in numbers:
            del self._episodes[number]
        return list(numbers.values())

    async def encode(self, numbers: dict[int, None], path: Path) -> list[int]:
        """Prepare the episodes' parts of that file for `write`. Returns their sizes."""
        episodes = {number: self._episodes[number] for number in numbers}
        self._encoded = await asyncio.to_thread(lambda: {n: saved_lines.encode(e, path) for n, e in episodes.items()})
        return list(map(len, self._encoded.values()))

    async def write(self, offsets: dict[int, int], path: Path) -> list[int]:
        def write_parts() -> list[int]:
            # Not for reading too, or an NFS client would write back whole pages, with other nodes' parts in them.
            with writing(str(path)), os.fdopen(os.open(path, os.O_WRONLY), "wb") as file:
                for number, offset in offsets.items():
                    file.seek(offset)
                    file.write(self._encoded.pop(number))
            return list(offsets.values())

        return await asyncio.to_thread(write_parts)

    async def copy_batch(self, source: Path, destination: Path) -> None:
        with writing(str(destination)):
            await asyncio.to_thread(saved_lines.copy_as_json, source, destination)

    async def ask_servers(self, servers: list[Server], method: str, *arguments: Any) -> list[Any]:
        return await ask_servers(servers, method, *arguments)

    async def _deliver(self, episodes: dict[int, Any]) -> None:
        # What is held is not played again, so the head must hear of it even if the worker dies now.
        await asyncio.shield(self._head.call("deliver", await self.hold(episodes)))


def node_command(index: int, listening: socket.socket) -> list[str]:
    # -P: a file in the user's folder must not shadow a library. -u: nothing that it prints is lost when it is ended.
    return [sys.executable, "-P", "-u", "-m", __name__, str(index), str(listening.fileno())]


def main() -> None:
    """Run a node's episode process until its launcher ends it."""
    for number in (signal.SIGTERM, signal.SIGUSR1):  # some schedulers warn every process of a job
        signal.signal(number, lambda *_: None)
    keep_secrets_out_of_logs()
    listening = socket.socket(fileno=int(sys.argv[2]))
    listening.set_inheritable(False)
    event_loop.spare_from_garbage_collection()
    main_thread = event_loop.WaitingThread()
    node = EpisodeNode(int(sys.argv[1]), main_thread)
    main_thread.wait_for(event_loop.submit(accept_channels(listening, os.environ[SECRET_VARIABLE], node)))


if __name__ == "__main__":
    main()
