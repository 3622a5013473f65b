"""The `Job`, which holds what the training loop works with, and does the bookkeeping around each step."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from megatron_easyppo.algorithm.actor import Actor
from megatron_easyppo.algorithm.critic import Critic
from megatron_easyppo.algorithm.inspection import save_inspection
from megatron_easyppo.algorithm.replay_buffer import ReplayBuffer
from megatron_easyppo.algorithm.sampler_check import SamplerCheck
from megatron_easyppo.batch import Batch
from megatron_easyppo.cluster.deadline import Deadline
from megatron_easyppo.cluster.world import World
from megatron_easyppo.config import Config
from megatron_easyppo.episodes.batches import Batches, Rollout
from megatron_easyppo.episodes.evaluation import never_cancel
from megatron_easyppo.episodes.setup import Sampling
from megatron_easyppo.errors import RunError
from megatron_easyppo.guard.guard import Guard
from megatron_easyppo.losses.advantages import Targets
from megatron_easyppo.progress import Stopwatch, showing, step_line
from megatron_easyppo.runs.checkpoints import Checkpoints, Progress
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.runs.length import RunLength, is_due
from megatron_easyppo.runs.metrics import MetricsLog
from megatron_easyppo.runs.probes import PromptGradient, save_probe
from megatron_easyppo.runs.saver import Saver
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.trainer.memory_watch import MemoryWatch
from megatron_easyppo.trainer.optimizer import Optimizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FinishedStep:
    progress: Progress
    metrics: dict[str, float]
    watch: Stopwatch
    actor_trained: bool
    postponed_error: RunError | None  # from the weight sync or the evaluation


@dataclass(frozen=True)
class Job:
    """The models, data and run folder that the training loop works with. Every rank must call every method."""

    config: Config
    length: RunLength
    world: World
    actor: Actor
    critic: Critic | None
    batches: Batches
    replay_buffer: ReplayBuffer
    sampling: Sampling | None  # a replay has none
    sampler_check: SamplerCheck
    checkpoints: Checkpoints
    saver: Saver
    deadline: Deadline
    guard: Guard
    memory: MemoryWatch
    metrics: MetricsLog | None  # on rank 0
    prompts: Prompts | None  # on rank 0
    longest_sequence: int  # in tokens

    @property
    def optimizers(self) -> list[Optimizer]:
        return optimizers_of(self.actor, self.critic)

    def begin(self) -> Progress:
        """Give the sampler its first weights, and evaluate them unless an earlier job has."""
        progress = self.checkpoints.latest
        step = progress.step
        with self.saver.saving_on_failure(progress):
            self.push_weights(step)
            is_logged = self.world.from_leader(lambda: self.metrics and self.metrics.has_evaluation(step))
            if self.evaluation_is_due(progress) and not is_logged:
                with showing("eval"):
                    self._record(step, self.evaluate(progress))
            self.prefetch(progress)
        return progress

    def begin_step(self, before: Progress) -> Stopwatch:
        for optimizer in self.optimizers:
            optimizer.steps_left = self.length.steps_left(before, self.config)
        evaluates = self.evaluation_is_due(replace(before, step=before.step + 1))
        self.deadline.record_save(self.checkpoints.longest_save_seconds)
        self.world.from_leader(lambda: self.deadline.require_time_for_a_step(evaluates))
        return Stopwatch(self.memory.measuring)

    def end_step(self, finished: FinishedStep) -> None:
        progress, step = finished.progress, finished.progress.step
        if self.critic:
            self.critic.forget_lower_outputs()
        self.deadline.record_step(finished.watch, finished.actor_trained)
        epoch = {"data/epoch": progress.data_position / self.length.epoch_prompts}
        self._record(step, finished.metrics | finished.watch.metrics() | epoch)
        # The guard comes first: if the job ended for another reason, it could be requeued and train past a collapse.
        self.guard.review(step, finished.metrics, self.length.is_over(progress))
        if finished.postponed_error:
            raise finished.postponed_error
        self.saver.save_if_due(progress, self.evaluation_is_due(progress) and step > self.config.critic_only_steps)

    def select_episodes(self, batch: Batch, model: Literal["actor", "critic"], step: int) -> Tensor | None:
        """Return the mask of the episodes that `model` trains on, or None if there are none."""
        episodes = batch.episode_mask(without_truncated=self.config.updates[model].filter_truncated)
        if episodes.any():
            return episodes
        log.warning("step %d: every response was truncated, so the %s's update is skipped", step, model)
        return None

    def will_sample_after(self, progress: Progress) -> bool:
        return not self.length.is_over(progress) or self.evaluation_is_due(progress)

    def push_weights(self, step: int) -> None:
        if self.sampling:
            self.sampling.weight_sync.push(self.actor.network.weights(), step)

    def prefetch(self, progress: Progress) -> None:
        if not self.length.is_over(progress):
            self.sampler_check.prefetch(progress)
            self.batches.prefetch(progress)

    def evaluation_is_due(self, progress: Progress) -> bool:
        return bool(self.sampling and self.config.data.eval) and self._is_due_or_last(self.config.eval.every, progress)

    def evaluate(self, progress: Progress, most_prompts: int | None = None) -> dict[str, float]:
        """Evaluate the actor.

        A shutdown request cancels the evaluation, except in the last step, which no later job would come back to.
        """
        assert self.sampling
        check = never_cancel if self.length.is_over(progress) else self.deadline.require_time_for_the_updates
        return self.sampling.evaluation.run(progress.step, check, most_prompts)

    def inspect_if_due(self, rollout: Rollout, targets: Targets) -> None:
        every, progress = self.config.critic.inspect_every, rollout.progress
        if self.critic and every and (progress.step == 1 or self._is_due_or_last(every, progress)):
            run = RunFolder(Path(self.config.run.dir))
            save_inspection(self.world, run, self.actor.network.trunk.folder, rollout, targets)

    def probe_is_due(self, step: int) -> bool:
        return is_due(self.config.critic.probe_every, step)

    def record_probe(self, rollout: Rollout, found: dict[int, dict[str, Any]]) -> None:
        prompts = [PromptGradient(rollout.prompt_ids[group], **own) for group, own in found.items()]
        self.world.from_leader(lambda: save_probe(RunFolder(Path(self.config.run.dir)), rollout.progress.step, prompts))

    def _is_due_or_last(self, every: int, progress: Progress) -> bool:
        return is_due(every, progress.step) or (every > 0 and self.length.is_over(progress))

    def _record(self, step: int, metrics: dict[str, float]) -> None:
        self.world.from_leader(lambda: self.metrics.write(step, metrics) if self.metrics else None)
        if self.metrics:
            log.info(step_line(step, self.config.run.steps, metrics))


def optimizers_of(*models: Actor | Critic | None) -> list[Optimizer]:
    return [model.optimizer for model in models if model]
