"""What a step of a large job costs the head, one node and one rank, beside the model's passes and the sampling.

This process is the head. Two real episode processes, with their workers and task processes, do the work of all nodes,
and one stand-in answers at once for all servers. Afterwards this process does one rank's work, with no other ranks.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import pickle
import re
import secrets
import socket
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from aiohttp import web
from measuring import Figures, config_of, show
from random_model import create_model
from torch import Tensor

from megatron_easyppo import event_loop
from megatron_easyppo.cluster import channel
from megatron_easyppo.cluster.environment import raise_resource_limits
from megatron_easyppo.cluster.nodes import LOOPBACK
from megatron_easyppo.cluster.processes import Children
from megatron_easyppo.cluster.rank import ENDING
from megatron_easyppo.cluster.remote import Listener
from megatron_easyppo.config import Config, resolve
from megatron_easyppo.episodes.archive import Archive
from megatron_easyppo.episodes.batches import Batches, Table, Tables
from megatron_easyppo.episodes.dealing import Dealer
from megatron_easyppo.episodes.live import LiveSource
from megatron_easyppo.episodes.node import node_command
from megatron_easyppo.episodes.nodes import Fetcher
from megatron_easyppo.episodes.sampler import EpisodeSampler
from megatron_easyppo.episodes.setup import open_nodes
from megatron_easyppo.losses.advantages import compute_targets
from megatron_easyppo.losses.diagnostics import advantage_metrics, critic_metrics
from megatron_easyppo.losses.objectives import PolicyTargets, critic_objective, policy_objective
from megatron_easyppo.runs.checkpoints import Progress
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.sampling.vllm.engine import VllmEngine
from megatron_easyppo.sampling.vllm.plugin import SECRET_VARIABLE
from megatron_easyppo.sampling.vllm.server import Server
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.trainer.packing import MicroBatches, Split
from megatron_easyppo.weights.folder import ModelFolder

_WORDS = 1000
_PROMPT_TOKENS = 200
_GPUS_ON_A_NODE = 8
_REAL_NODES = 2
_RANK_REPEATS = 15
_REPLIES_AT_ONCE = 16  # or the stand-in would hold a whole batch in its buffers
_MIB = 2**20
_REWARD = "import random\ndef compute_score(solution_str, **_): return random.randrange(2)\n"

_moved: Counter[str] = Counter()  # bytes through this process's channels


def main(options: argparse.Namespace) -> None:
    raise_resource_limits(uses_infiniband=False)
    os.environ[SECRET_VARIABLE] = secrets.token_hex()
    listening = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
    multiprocessing.get_context("fork").Process(target=_answer, args=(listening, options.tokens), daemon=True).start()
    torch.set_num_threads(1)
    _count_moved_bytes()
    (data := options.output / "prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": f"w{2 + n % 900} " * _PROMPT_TOKENS}) + "\n" for n in range(max(options.gpus)))
    )
    (reward := options.output / "reward.py").write_text(_REWARD)
    settings = [create_model(options.output / "model", _WORDS, layers=1, width=64, head_size=32)]
    settings += [f"data.train={data}", f"task.reward={reward}", "task.workers=1", "rollout.engine=vllm"]
    settings += [f"task.nodes={1 + _REAL_NODES}"]
    settings += [f"rollout.max_response_tokens={options.tokens}", "actor.filter_truncated=false"]
    columns = {}
    for gpus in options.gpus:
        sizes = [f"rollout.prompts_per_step={gpus}", f"run.dir={options.output / f'scale_{gpus}'}"]
        config = resolve(config_of(settings + sizes), on_gpus=False)
        columns[f"{gpus:,} GPUs"] = _measure(config, listening.getsockname()[1])
    show(columns, options)


def _measure(config: Config, port: int) -> Figures:
    gpus, run = config.rollout.prompts_per_step, RunFolder(Path(config.run.dir))
    model, main_thread = ModelFolder.find(config.model.path), event_loop.WaitingThread()
    prompts = Prompts(config, model.tokenizer, model.vocab_size, model.architecture.hf.max_position_embeddings)
    servers = [Server(f"server {index}", LOOPBACK, port, 1, Path(os.devnull), 3600) for index in range(gpus)]
    nodes_stood_for = gpus // _GPUS_ON_A_NODE  # the head has a channel for each, and plays through one to each process
    no_weights: Any = SimpleNamespace(send=lambda _, before, after: (before(), after()))
    with (
        _episode_processes(run) as (listeners, processes),
        open_nodes(
            config, model, prompts, servers, list(islice(cycle(listeners), nodes_stood_for - 1)), main_thread
        ) as nodes,
        closing(Archive(config, run, model.tokenizer, nodes)) as archive,
    ):
        nodes._loads[0] = 2**62  # so that the head's figures hold none of a node's work
        engine = VllmEngine(servers, model, no_weights, True, nodes.ask_servers)
        sampler = EpisodeSampler(config, prompts.tasks, engine, nodes, no_weights, servers)
        source = LiveSource(config, prompts, sampler, main_thread, [0], gpus, lambda: None)
        tables = Tables(source, nodes, archive, Dealer(config, gpus, model.architecture.pair_cost))
        event_loop.run(asyncio.sleep(10))  # until the workers have done their imports
        event_loop.spare_from_garbage_collection()  # as in a job

        seconds_before, bytes_before = _use_of(processes)
        with _head_figures() as figures:
            engine.load([])
            table, *_ = tables.collect(Progress(), range(0))
            archive.finish()
        seconds, held = _use_of(processes)
        figures["node: processor time, s"] = [(seconds - seconds_before) / nodes_stood_for]
        figures["node: memory of its episode process, MiB"] = [(held - bytes_before) / nodes_stood_for / _MIB]
        figures["node: written for the guard, MiB"] = [run.recent_batch(1).stat().st_size / nodes_stood_for / _MIB]
        archive.forget_recent()
        return figures | _rank_figures(config, table, Fetcher([listeners[0], *listeners], None, 3600))


@contextmanager
def _episode_processes(run: RunFolder) -> Iterator[tuple[list[Listener], list[psutil.Process]]]:
    run.logs.mkdir(parents=True, exist_ok=True)
    listeners, processes = [], []
    with Children() as children:
        for node in range(1, 1 + _REAL_NODES):
            with socket.create_server((LOOPBACK, 0)) as listening:
                listeners.append(
                    own := Listener(f"node {node}", LOOPBACK, listening.getsockname()[1], run.episodes_log(node))
                )
                command = node_command(node, listening)
                child = children.start(own.name, command, os.environ, own.log, ENDING, [listening.fileno()])
            processes.append(psutil.Process(child.process.pid))
        yield listeners, processes


def _use_of(nodes: list[psutil.Process]) -> tuple[float, int]:
    """Their processor time with that of their descendants, and their own memory."""
    everyone = [process for node in nodes for process in (node, *node.children(recursive=True))]
    return sum(sum(process.cpu_times()[:2]) for process in everyone), sum(node.memory_info().rss for node in nodes)


@contextmanager
def _head_figures() -> Iterator[Figures]:
    figures: Figures = {}
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    _moved.clear()
    started, memory = time.process_time(), psutil.Process().memory_info().rss
    yield figures
    figures["head: processor time, s"] = [time.process_time() - started]
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    figures["head: growth of its peak memory, MiB"] = [(peak - memory) / _MIB]
    figures["head: sent and received, MiB"] = [_moved.total() / _MIB]


@dataclass(frozen=True)
class _LoneTeam:
    """It takes every other team's sums for its own."""

    index: int
    episodes: int

    def total(self, own: Tensor) -> Tensor:
        return own.where(own != 0, 1) if own.shape == (self.episodes,) else own

    def largest(self, own: int) -> int:
        return own


def _rank_figures(config: Config, table: Table, fetcher: Fetcher) -> Figures:
    """The table's part is what it costs a rank that is dealt no episode."""
    alone: Any = SimpleNamespace(on_all=lambda compute: compute())

    def step(team: int) -> None:
        lone_team: Any = _LoneTeam(team, len(table.groups))
        batch = Batches(alone, alone, None, fetcher, lone_team)._fetch(table)
        everything, zeros = batch.episode_mask(), torch.zeros_like(batch.rewards)
        targets = compute_targets(batch, zeros, config)
        advantage_metrics(batch, targets, config)
        critic_metrics(batch, everything, targets, config)
        policy_objective(config, batch, everything, PolicyTargets(targets.advantages, zeros, None, zeros))
        for mini_batch in (mini_batches := batch.mini_batches(everything, config.critic.mini_batches)):
            critic_objective(config, batch, mini_batch, targets)
        # The passes for the values and the reference, the actor's update, and the critic's.
        for episodes in [everything] * 3 + mini_batches:
            list(MicroBatches(batch, episodes, Split(config.model.micro_batch_tokens), torch.device("cpu")))

    _moved.clear()
    step(0)
    received = _moved["received"]
    pairs = [(_seconds(lambda: step(0)), _seconds(lambda: step(-1))) for _ in range(_RANK_REPEATS)]
    peak, table_peak = _peak_bytes(lambda: step(0)), _peak_bytes(lambda: step(-1))
    return {
        "rank: time for its own tokens, ms": [1000 * (whole - of_the_table) for whole, of_the_table in pairs],
        "rank: time for the table, ms": [1000 * of_the_table for _, of_the_table in pairs],
        "rank: peak memory for its own tokens, MiB": [(peak - table_peak) / _MIB],
        "rank: peak memory for the table, MiB": [table_peak / _MIB],
        "rank: tokens received, MiB": [received / _MIB],
        "rank: table received, MiB": [len(pickle.dumps(table)) / _MIB],
    }


def _seconds(work: Callable[[], None]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def _peak_bytes(work: Callable[[], None]) -> int:
    """The sum of the peaks of Python's and NumPy's memory and of torch's, which neither profiler sees both of."""
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = torch.tensor([event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())])
    return peak + int(sizes.cumsum(0).max())


def _count_moved_bytes() -> None:
    framed, read = channel._framed, asyncio.StreamReader.readexactly

    def frame_and_count(*arguments: Any) -> bytes:
        _moved["sent"] += len(message := framed(*arguments))
        return message

    async def read_and_count(reader: asyncio.StreamReader, size: int) -> bytes:
        _moved["received"] += size
        return await read(reader, size)

    channel._framed, asyncio.StreamReader.readexactly = frame_and_count, read_and_count  # type: ignore[assignment, method-assign]


def _answer(listening: socket.socket, tokens: int) -> None:
    """Its replies have only the fields that we read. The `episodes` benchmark decodes whole ones."""
    choice = {
        "token_ids": [1 + index % (_WORDS - 1) for index in range(tokens)],
        "logprobs": {"content": [{"logprob": -1.0}] * tokens},
        "weight_versions": [{"version": "0", "start": 0, "end": tokens}],
    }
    reply, turns = json.dumps({"choices": [choice]}).encode(), asyncio.Semaphore(_REPLIES_AT_ONCE)

    async def answer(request: web.Request) -> web.Response:
        await request.read()
        if not request.path.endswith("/generate"):
            return web.Response()
        async with turns:
            await (response := web.Response(body=reply)).prepare(request)
            await response.write_eof()
        return response

    app = web.Application()
    app.add_routes([web.route("*", "/{route:.*}", answer)])
    web.run_app(app, sock=listening, backlog=socket.SOMAXCONN, print=None, access_log=None)
