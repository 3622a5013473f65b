"""Everything that samples from the policy, set up on one rank."""

import os
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from megatron_easyppo import event_loop
from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.remote import Listener, accept_channels
from megatron_easyppo.cluster.world import World
from megatron_easyppo.config import Config
from megatron_easyppo.episodes.assignment import WorkerSettings
from megatron_easyppo.episodes.evaluation import Evaluation
from megatron_easyppo.episodes.leader import Leader
from megatron_easyppo.episodes.nodes import EpisodeNodes, Fetcher
from megatron_easyppo.episodes.sampler import EpisodeSampler
from megatron_easyppo.episodes.session import PolicyFormat
from megatron_easyppo.event_loop import WaitingThread
from megatron_easyppo.sampling.engine import Engine
from megatron_easyppo.sampling.requests import StopRule
from megatron_easyppo.sampling.shared_gpus import SharedGpus
from megatron_easyppo.sampling.transformers_engine import TransformersEngine
from megatron_easyppo.sampling.vllm.engine import VllmEngine
from megatron_easyppo.sampling.vllm.plugin import SECRET_VARIABLE
from megatron_easyppo.sampling.vllm.server import Server
from megatron_easyppo.sampling.vllm.transports import Transport, open_transport
from megatron_easyppo.sampling.weight_sync import WeightSync
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.trainer.reward_model import RewardModel
from megatron_easyppo.weights.folder import ModelFolder


@dataclass(frozen=True)
class Sampling:
    leader: Leader
    weight_sync: WeightSync
    evaluation: Evaluation
    fetcher: Fetcher
    # These are on rank 0.
    nodes: EpisodeNodes | None
    engine: Engine | None
    sampler: EpisodeSampler | None


@contextmanager
def open_sampling(launch: Launch, world: World, model: ModelFolder, prompts: Prompts | None) -> Iterator[Sampling]:
    """Set up sampling on this rank, once the vLLM servers are ready. Only rank 0 has `prompts`."""
    config, main_thread = launch.config, WaitingThread()
    nodes, engine, sampler = None, None, None
    with ExitStack() as stack:
        if prompts:
            nodes = stack.enter_context(
                open_nodes(config, model, prompts, launch.servers, launch.listeners, main_thread)
            )
            event_loop.run(nodes.ask_servers(launch.servers, "wait_until_ready"))
        world.wait_for_all()
        fetcher = stack.enter_context(open_fetcher(launch, world, nodes))
        gpus = SharedGpus(launch, world)
        transport = open_transport(launch, world, gpus) if launch.servers else None
        reward_model = RewardModel(config, world) if config.task.local_reward_model else None
        leader = Leader(world, gpus, reward_model, fetcher, main_thread)
        if prompts and nodes:
            engine = _open_engine(launch, world, model, transport, nodes, main_thread)
            sampler = EpisodeSampler(config, prompts.tasks, engine, nodes, leader.score_on_all_ranks, launch.servers)
        world.wait_for_all()
        weight_sync = WeightSync(world, gpus, engine, transport)
        evaluation = Evaluation(config, leader, prompts, sampler)
        yield Sampling(leader, weight_sync, evaluation, fetcher, nodes, engine, sampler)


@contextmanager
def open_nodes(
    config: Config,
    model: ModelFolder,
    prompts: Prompts,
    servers: Sequence[Server] = (),
    others: Sequence[Listener] = (),
    main_thread: WaitingThread | None = None,
) -> Iterator[EpisodeNodes]:
    """Start this node and the `others`, with their episode workers and task processes."""
    stop_rule, window = StopRule(model.tokenizer, model.stop_tokens), model.architecture.longest_sequence(config)
    settings = WorkerSettings(
        config.task,
        PolicyFormat(prompts.format, stop_rule, model.vocab_size, window),
        list(servers),
        has_weight_versions=not model.architecture.is_foreign,
        most_groups=config.rollout.prompts_per_step,
        hang_timeout=config.run.hang_timeout_seconds,
    )
    main_thread = main_thread or WaitingThread()
    nodes = EpisodeNodes(others, main_thread)
    try:
        main_thread.wait_for(event_loop.submit(nodes.start(settings)))
        yield nodes
    finally:
        event_loop.run(nodes.close())


@contextmanager
def open_fetcher(launch: Launch, world: World, nodes: EpisodeNodes | None) -> Iterator[Fetcher]:
    """Every rank calls this. Rank 0, which has the `nodes`, also serves its own node's episodes to the other ranks."""
    with ExitStack() as stack:
        head, first = launch.nodes[0], None
        if nodes and len(launch.placement.ranks) > 1:
            listening = socket.create_server((head.address, 0), backlog=socket.SOMAXCONN)
            stack.callback(event_loop.submit(accept_channels(listening, os.environ[SECRET_VARIABLE], nodes.own)).cancel)
            first = Listener(launch.name_of(0), head.address, listening.getsockname()[1], launch.run.rank_log(0))
        listeners = [world.broadcast(first), *launch.listeners]
        yield Fetcher(listeners, nodes.own if nodes else None, launch.config.run.hang_timeout_seconds)


def _open_engine(
    launch: Launch, world: World, model: ModelFolder, transport: Transport | None, nodes: EpisodeNodes, main: Executor
) -> Engine:
    colocated = launch.config.rollout.placement == "colocated"
    if transport:
        return VllmEngine(launch.servers, model, transport, colocated, nodes.ask_servers)
    executor = main if colocated else ThreadPoolExecutor(1, initializer=world.claim_device)
    return TransformersEngine(model, getattr(torch, launch.config.model.dtype), world.device, executor)
