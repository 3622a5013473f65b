"""Everything that the loop works with, set up and restored on one rank."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from megatron_easyppo.cluster.rank import Launch
from megatron_easyppo.cluster.world import World
from megatron_easyppo.config import Config
from megatron_easyppo.models.actor import Actor
from megatron_easyppo.models.critic import Critic
from megatron_easyppo.models.folder import ModelFolder
from megatron_easyppo.models.groups import create_groups
from megatron_easyppo.rollout.driver import Driver
from megatron_easyppo.rollout.engine import Engine
from megatron_easyppo.rollout.rollouts import Rollouts
from megatron_easyppo.rollout.transformers_engine import TransformersEngine
from megatron_easyppo.rollout.vllm_engine import VllmEngine
from megatron_easyppo.runs.checkpoints import Checkpoints, Progress
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.runs.metrics import MetricsLog
from megatron_easyppo.runs.progress import showing, step_line
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.tasks.rewards import RewardPool

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    config: Config
    actor: Actor
    critic: Critic
    rollouts: Rollouts
    checkpoints: Checkpoints
    world: World
    metrics: MetricsLog | None  # on rank 0

    def evaluation_is_due(self, step: int) -> bool:
        return bool(self.config.data.eval and self.config.eval.every and step % self.config.eval.every == 0)

    def record(self, step: int, metrics: dict[str, float]) -> None:
        if self.metrics:
            self.metrics.write(step, metrics)
            log.info(step_line(step, self.config.run.steps, metrics))

    def save_if_due(self, step: int) -> None:
        run = self.config.run
        if step == run.steps or (run.save_every and step % run.save_every == 0):
            started = time.perf_counter()
            with showing("saving"):
                parts = {"actor": self.actor.optimizer, "critic": self.critic.optimizer}
                self.checkpoints.save(Progress(step, self.rollouts.position), parts, self.world)
            log.info("saved step %d in %.1f s", step, time.perf_counter() - started)


@contextmanager
def open_job(launch: Launch, world: World) -> Iterator[Job]:
    config, model, run = launch.config, ModelFolder(launch.model), RunFolder(Path(launch.config.run.dir))
    with ExitStack() as stack:
        with showing("setting up"):
            # First, so that bad data is reported before any model is built, and so that the servers have measured
            # their GPUs' free memory before the trainer takes any.
            driver = _open_driver(launch, model, world, stack) if world.is_leader else None
            world.barrier()

            groups = create_groups(config.parallel, world.device)
            actor, critic = Actor(model, config, groups), Critic(model, config, groups)
            checkpoints = Checkpoints(run.checkpoints, config, model)
            checkpoints.restore({"actor": actor.optimizer, "critic": critic.optimizer})
            world.barrier()

        # Last, so that a start that fails leaves the run folder as it was.
        metrics = None
        if world.is_leader:
            metrics = stack.enter_context(closing(MetricsLog(run, checkpoints.latest.step)))
            run.write_config(config)
        rollouts = Rollouts(config, world, driver, checkpoints.latest.data_position, run.rollouts)
        yield Job(config, actor, critic, rollouts, checkpoints, world, metrics)


def _open_driver(launch: Launch, model: ModelFolder, world: World, stack: ExitStack) -> Driver:
    config = launch.config
    prompts = Prompts(config, model.tokenizer, model.vocab_size, model.architecture.hf.max_position_embeddings)
    rewards = stack.enter_context(closing(RewardPool(config.task)))
    engine: Engine
    if config.rollout.engine == "vllm":
        engine = VllmEngine(launch.servers, model, config.rollout, launch.scratch)
    else:
        engine = TransformersEngine(model, getattr(torch, str(config.model.dtype)), world.device)
    return Driver(config, model, prompts, rewards, engine)
