"""Everything that the loop works with, set up and restored on one rank."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megatron_easyppo.algorithm.actor import Actor
from megatron_easyppo.algorithm.critic import Critic
from megatron_easyppo.algorithm.records import Precomputed
from megatron_easyppo.algorithm.step import precompute
from megatron_easyppo.batch import Batch
from megatron_easyppo.cluster.deadline import Pace
from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.parallel_map import on_ranks
from megatron_easyppo.cluster.world import World
from megatron_easyppo.config import Config, flatten
from megatron_easyppo.episodes.archive import Archive
from megatron_easyppo.episodes.replay import Replay
from megatron_easyppo.episodes.rollouts import Rollouts, open_rollouts
from megatron_easyppo.errors import NoRoomToWake, RunError, ServerFailed, Stopped, UserError
from megatron_easyppo.guard.guard import Guard
from megatron_easyppo.progress import showing, step_line
from megatron_easyppo.runs.checkpoints import Checkpoints, Progress
from megatron_easyppo.runs.fingerprints import take_fingerprints
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.runs.fork import inherit
from megatron_easyppo.runs.last_save import record_last_save
from megatron_easyppo.runs.metrics import MetricsLog
from megatron_easyppo.runs.probes import PromptGradient, save_probe
from megatron_easyppo.runs.resume import ResumePoint
from megatron_easyppo.runs.sources import read_sources
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.trainer.groups import create_groups
from megatron_easyppo.trainer.memory_watch import MemoryWatch
from megatron_easyppo.trainer.optimizer import Optimizer
from megatron_easyppo.weights.folder import ModelFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    config: Config
    actor: Actor
    critic: Critic | None
    rollouts: Rollouts | Replay
    checkpoints: Checkpoints
    world: World
    pace: Pace
    memory: MemoryWatch
    guard: Guard
    metrics: MetricsLog | None  # on rank 0
    archive: Archive | None  # on rank 0
    prompts: Prompts | None  # on rank 0
    longest_sequence: int  # in tokens

    @property
    def optimizers(self) -> list[Optimizer]:
        return _optimizers(self.actor, self.critic)

    def precompute(self, step: int, early: list[Precomputed], part: Batch) -> None:
        early.append(precompute(self.actor, self.critic, part, actor_will_train=step > self.config.critic_only_steps))

    def check_sampler_gap(self, sampler_metrics: dict[str, float], gap: float) -> None:
        self.rollouts.require_faithful_sampler(sampler_metrics | {"rollout/logprob_gap": gap})

    def probe_sampler(self) -> dict[str, float]:
        """A stale batch rightly differs from the trainer, so a faulty sync has to show in samples of its own."""
        if isinstance(self.rollouts, Replay) or not self.config.rollout.max_staleness_steps:
            return {}
        samples = self.rollouts.probe()
        return {"rollout/fresh_logprob_gap": self.actor.largest_sampler_gap(samples, samples.episode_mask())}

    def evaluation_is_due(self, step: int) -> bool:
        return bool(self.config.data.eval) and not self.config.run.replay and is_due(self.config.eval.every, step)

    def evaluation_is_owed(self, step: int) -> bool:
        """Before training, or for the step of a checkpoint whose evaluation gave way to a stop."""
        logged = self.world.from_leader(lambda: self.metrics and self.metrics.has_evaluation(step))
        return self.evaluation_is_due(step) and not logged

    @contextmanager
    def if_possible(self, step: int) -> Iterator[None]:
        """For a sync or an evaluation, which a later job can make up. If it fails, the step is finished and saved."""
        try:
            yield
        except (NoRoomToWake, UserError) as error:  # the second comes from an evaluation's rewards
            self.pace.halt(error)
        except (Stopped, ServerFailed) as error:
            if step == self.config.run.steps:
                raise
            self.pace.halt(error)

    def record(self, step: int, metrics: dict[str, float]) -> None:
        if "time/step" in metrics:
            self.pace.observe(metrics)
        try:
            self.world.from_leader(lambda: self.metrics.write(step, metrics) if self.metrics else None)
        except RunError:
            self.checkpoints.finish()  # if a save under way has filled the disk, its error says more
            raise
        if self.metrics:
            log.info(step_line(step, self.config.run.steps, metrics))

    def record_probe(self, step: int, found: dict[int, dict[str, Any]]) -> None:
        def save() -> None:
            assert self.archive
            prompts = [PromptGradient(self.archive.prompt_ids[group], **own) for group, own in found.items()]
            save_probe(RunFolder(Path(self.config.run.dir)), step, prompts)

        self.world.from_leader(save)

    @contextmanager
    def beginning(self, step: int) -> Iterator[None]:
        """While a batch is awaited the models are still the last step's, and are saved if the job must end."""
        try:
            self.pace.saving = self.checkpoints.longest_save_seconds
            self.world.from_leader(lambda: self.pace.check_before_step(self.evaluation_is_due(step)))
            yield
        except RunError as error:  # on every rank, as it comes from the leader
            self._save(step - 1, wait=True)
            saved = f"Step {step - 1} is saved, and the same command goes on from there"
            raise (type(error)(f"{error}\n{saved}") if step > 1 else error) from None

    def save_if_due(self, step: int) -> None:
        run = self.config.run
        self.checkpoints.poll()  # so that a failed save ends the job now
        # A job with a time limit has to know how long a save takes.
        to_measure = self.world.from_leader(lambda: self.pace.deadline and not self.checkpoints.longest_save_seconds)
        if step == run.steps or to_measure or is_due(run.save_every, step):
            self._save(step, wait=bool(step == run.steps or to_measure))
        if step == run.steps and isinstance(error := self.pace.ending, NoRoomToWake | UserError):
            raise type(error)(f"{error}\nThe last step is saved, and `megatron-easyppo eval` can score it")

    def _save(self, step: int, wait: bool) -> None:
        with showing("saving"):
            if step > self.checkpoints.latest.step:
                parts = {optimizer.name: optimizer for optimizer in self.optimizers}
                self.checkpoints.save(Progress(step, self.rollouts.position), parts, self.guard.watch.last_calm_step)
            if wait:
                self.checkpoints.finish()


def is_due(every: int, step: int) -> bool:
    return every > 0 and step % every == 0


def _optimizers(*models: Actor | Critic | None) -> list[Optimizer]:
    return [model.optimizer for model in models if model]


def build_models(models: dict[str, ModelFolder], config: Config, device: torch.device) -> tuple[Actor, Critic | None]:
    groups = create_groups(config, config.parallel, device)
    actor = Actor(models["actor"], config, groups)
    if not config.critic.loss:
        return actor, None
    if config.critic.parallel:
        groups = create_groups(config, config.critic.parallel, device)
    return actor, Critic(models.get("critic", models["actor"]), config, groups)


def _find_start(
    launch: Launch, world: World, model: ModelFolder, report_settings: bool
) -> tuple[ResumePoint | None, dict[str, Any]]:
    """The checkpoint to go on from, and what this job's own checkpoints will record of its code and its weights."""
    config = launch.config
    # Once, just before the code is imported: a file that is edited later is not the one that runs.
    sources = world.from_leader(lambda: read_sources(flatten(config)))
    resumed = world.from_leader(lambda: ResumePoint.find(config, model))
    fingerprints = launch.fingerprints or take_fingerprints(config, model, on_ranks(world))
    if resumed:
        changes = [*(resumed.changes if report_settings else ()), *resumed.review_fingerprints(config, fingerprints)]
        if resumed.path != launch.verified_checkpoint:  # as when a fork's parent has saved another since
            resumed.verify_checksums(config, on_ranks(world))
        if world.is_leader:
            log.info("resuming from %s", resumed.path)
            for change in changes:
                log.warning(change)
    return resumed, {"sources": sources, **fingerprints}


@contextmanager
def open_job(launch: Launch, world: World, report_settings: bool = True) -> Iterator[Job]:
    """With `report_settings`, each setting that differs from the checkpoint's is shown in a warning."""
    config, model, run = launch.config, ModelFolder(launch.model), launch.run
    pace = Pace(launch.deadline, launch.mailbox.stop_is_requested)
    with ExitStack() as stack:
        with showing("setting up"):
            resumed, inputs = _find_start(launch, world, model, report_settings)
            # First, so that bad data is reported before any model is built, and so that the servers have measured
            # their GPUs' free memory before the trainer takes any.
            prompts, archive = None, None
            if world.is_leader:
                positions = model.architecture.hf.max_position_embeddings
                prompts = Prompts(config, model.tokenizer, model.vocab_size, positions, with_eval=config.eval.every > 0)
                inputs["data"] = prompts.training_summary()
                archive = stack.enter_context(closing(Archive(config, run, model.tokenizer)))
                for change in resumed.review_data(config, inputs["data"]) if resumed else ():
                    log.warning(change)
            rollouts: Rollouts | Replay
            if config.run.replay:
                world.wait_for_all()
                rollouts = Replay(config, world, model.vocab_size, archive)
            else:
                rollouts = stack.enter_context(
                    open_rollouts(launch, world, model, prompts, pace.check_while_sampling, archive)
                )

            models = {"actor": model} | ({"critic": ModelFolder(launch.critic, critic=True)} if launch.critic else {})
            memory = MemoryWatch(models, config, world)
            actor, critic = build_models(models, config, world.device)
            if resumed:
                for optimizer in _optimizers(actor, critic):
                    optimizer.restore(resumed.path / optimizer.name, resumed.manifest[optimizer.name])
            latest = resumed.progress if resumed else Progress()
            rollouts.step, rollouts.position = latest.step, latest.data_position
            checkpoints = Checkpoints(run, config, models, world, latest, inputs)
            stack.enter_context(closing(checkpoints))
            world.wait_for_all()

        # Last, so that a start that fails leaves the run folder as it was.
        metrics = None
        if world.is_leader:
            if resumed and resumed.path.parent != run.checkpoints:
                inherit(resumed.path, latest.step, config)
            metrics = stack.enter_context(closing(MetricsLog(run, config, latest.step)))
            record_last_save(run, latest.step)
            run.write_config(config)
            launch.mailbox.announce_training()
        guard = Guard(config, metrics.rows if metrics else [], world, checkpoints, archive, pace)
        world.wait_for_all()
        longest = model.architecture.longest_sequence(config)
        yield Job(
            config, actor, critic, rollouts, checkpoints, world, pace, memory, guard, metrics, archive, prompts, longest
        )
        if archive:
            archive.forget_recent()
