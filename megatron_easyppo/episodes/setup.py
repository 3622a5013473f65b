"""Everything that samples from the policy, set up on one rank."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import torch

from megatron_easyppo import event_loop
from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.world import World
from megatron_easyppo.config import Config
from megatron_easyppo.episodes.assignment import WorkerSettings
from megatron_easyppo.episodes.evaluation import Evaluation
from megatron_easyppo.episodes.leader import Leader
from megatron_easyppo.episodes.sampler import EpisodeSampler
from megatron_easyppo.episodes.session import PolicyFormat
from megatron_easyppo.episodes.workers import EpisodeWorkers
from megatron_easyppo.sampling.engine import Engine
from megatron_easyppo.sampling.requests import StopRule
from megatron_easyppo.sampling.shared_gpus import SharedGpus
from megatron_easyppo.sampling.transformers_engine import TransformersEngine
from megatron_easyppo.sampling.vllm.engine import VllmEngine
from megatron_easyppo.sampling.vllm.transports import Transport, open_transport
from megatron_easyppo.sampling.weight_sync import WeightSync
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.tasks.runner import TaskRunner, worker_count
from megatron_easyppo.trainer.reward_model import RewardModel
from megatron_easyppo.weights.folder import ModelFolder


@dataclass(frozen=True)
class Sampling:
    leader: Leader
    weight_sync: WeightSync
    evaluation: Evaluation
    engine: Engine | None  # on rank 0
    sampler: EpisodeSampler | None  # on rank 0


@contextmanager
def open_sampling(launch: Launch, world: World, model: ModelFolder, prompts: Prompts | None) -> Iterator[Sampling]:
    """Waits for the servers. Only rank 0 has `prompts`."""
    config, engine, sampler = launch.config, None, None
    with ExitStack() as stack:
        if prompts:
            workers = stack.enter_context(open_workers(config, model, prompts, len(launch.servers)))
            event_loop.run(event_loop.gather(*(server.wait_until_ready() for server in launch.servers)))
        world.wait_for_all()
        gpus = SharedGpus(launch, world)
        transport = open_transport(launch, world, gpus) if launch.servers else None
        leader = Leader(world, gpus, RewardModel(config, world) if config.task.local_reward_model else None)
        if prompts:
            engine = _open_engine(launch, world, model, transport, leader)
            sampler = EpisodeSampler(config, prompts.tasks, engine, workers, leader.score_on_all_ranks)
        world.wait_for_all()
        weight_sync = WeightSync(world, gpus, engine, transport)
        yield Sampling(leader, weight_sync, Evaluation(config, leader, prompts, sampler), engine, sampler)


@contextmanager
def open_workers(config: Config, model: ModelFolder, prompts: Prompts, servers: int) -> Iterator[EpisodeWorkers]:
    """With the processes in which their tools and rewards run."""
    stop_rule, window = StopRule(model.tokenizer, model.stop_tokens), model.architecture.longest_sequence(config)
    policy = PolicyFormat(prompts.format, stop_rule, model.vocab_size, window)
    settings = WorkerSettings(config.task, policy, servers, has_weight_versions=not model.architecture.is_foreign)
    size = min(worker_count(config.task), config.rollout.prompts_per_step)
    with closing(TaskRunner(config.task)) as tasks:
        workers = EpisodeWorkers(size, settings, tasks, config.run.hang_timeout_seconds)
        try:
            event_loop.run(workers.start())
            yield workers
        finally:
            event_loop.run(workers.close())


def _open_engine(
    launch: Launch, world: World, model: ModelFolder, transport: Transport | None, leader: Leader
) -> Engine:
    colocated = launch.config.rollout.placement == "colocated"
    if transport:
        return VllmEngine(launch.servers, model, transport, colocated)
    executor: Executor = leader.main_thread if colocated else ThreadPoolExecutor(1, initializer=world.claim_device)
    return TransformersEngine(model, getattr(torch, launch.config.model.dtype), world.device, executor)
