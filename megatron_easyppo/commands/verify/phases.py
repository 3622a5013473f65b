"""A rehearsal on the ranks: each phase of the user's job once or twice, with its time and its peak memory."""

import json
import logging
import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict

import torch

from megatron_easyppo.algorithm.step import prepare_step
from megatron_easyppo.batch import Batch
from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.world import World
from megatron_easyppo.commands.verify.full_packs import full_batches
from megatron_easyppo.commands.verify.phase_records import Phase, most_responses, phases_file, read_phases
from megatron_easyppo.episodes.batches import Rollout
from megatron_easyppo.errors import RunError
from megatron_easyppo.job import Job
from megatron_easyppo.job_setup import open_job
from megatron_easyppo.progress import showing
from megatron_easyppo.runs.checkpoints import Progress

log = logging.getLogger(__name__)


def _open_quietly(launch: Launch, world: World) -> AbstractContextManager[Job]:
    """Open the job without reporting changed settings, which would only be the rehearsal's own.

    The launcher has already reported the user's changes.
    """
    return open_job(launch, world, report_settings=False)


def first_job(launch: Launch, world: World) -> None:
    with _open_quietly(launch, world) as job:
        rehearsal, step = _Rehearsal(launch, job), job.config.run.steps
        with rehearsal.phase("start") as facts:
            facts["epoch_prompts"] = job.length.epoch_prompts
            job.push_weights(step - 1)
        rollout = rehearsal.sample(job.checkpoints.latest)
        sampled = rollout.batch
        # The first update compiles kernels and has no Adam state yet, so it shows neither the time nor the peak.
        with rehearsal.phase("first updates"):
            rehearsal.update(next(full_batches(job, sampled)))
        rehearsal.update_in_phases([sampled], "")
        rehearsal.update_in_phases(list(full_batches(job, sampled)), " at the limit")
        with rehearsal.phase("sync"):
            job.push_weights(step)
        rehearsal.check_the_sampler(rollout.progress)
        rehearsal.evaluate(rollout.progress)
        checksum = rehearsal.checksum()
        with rehearsal.phase("save") as facts:
            job.saver.save_if_due(rollout.progress)
            facts["checksum"] = checksum


def resumed_job(launch: Launch, world: World) -> None:
    with _open_quietly(launch, world) as job:
        rehearsal = _Rehearsal(launch, job)
        with rehearsal.phase("resume"):
            job.push_weights(job.checkpoints.latest.step)
        if rehearsal.checksum() != world.from_leader(lambda: read_phases(launch.run)["save"].facts["checksum"]):
            raise RunError("the resumed models' weights are not those that were saved")
        rehearsal.check_the_sampler(job.checkpoints.latest)


class _Rehearsal:
    def __init__(self, launch: Launch, job: Job) -> None:
        self._launch, self._job = launch, job

    @contextmanager
    def phase(self, name: str) -> Iterator[dict[str, float]]:
        """Measure a phase's time and peak memory, and yield a dict for its findings. Rank 0 saves them to a file."""
        job, phase = self._job, Phase(name)
        # This check lets a shutdown request end the rehearsal.
        job.world.from_leader(job.deadline.require_time_for_the_updates)
        log.info("rehearsing: %s", name)
        started = time.perf_counter()
        job.memory.reset_peak()
        with showing(name):
            yield phase.facts
        phase.peak_bytes = max(job.world.on_all(job.memory.peak))
        phase.seconds, phase.facts["ended_at"] = time.perf_counter() - started, time.time()
        if job.world.is_leader:
            with phases_file(self._launch.run).open("a") as file:
                print(json.dumps(asdict(phase)), file=file)

    def sample(self, progress: Progress) -> Rollout:
        job = self._job
        with self.phase("rollout") as facts:
            rollout = job.batches.collect(progress)
            batch = rollout.batch
            # From each segment's first action on, so with the observations, as the length limit counts.
            own = sum(len(mask) - int(mask.argmax()) for mask in batch.segment_masks)
            response_tokens = int(batch.total(torch.tensor(own)))
            facts |= rollout.metrics | {"responses": len(batch.groups), "response_tokens": response_tokens}
        job.sampler_check.without_an_update(batch)
        return rollout

    def update(self, batch: Batch) -> None:
        """Update both models on the whole batch, even on truncated responses, as it may have no others."""
        job = self._job
        prepared, _ = prepare_step(job.actor, job.critic, batch)
        job.actor.update(batch, batch.episode_mask(), prepared)
        if job.critic:
            job.critic.update(batch, batch.episode_mask(), prepared)
            job.critic.forget_lower_outputs()

    def update_in_phases(self, batches: list[Batch], suffix: str) -> None:
        job = self._job
        with self.phase(f"values{suffix}"):
            scored = [(batch, prepare_step(job.actor, job.critic, batch)[0]) for batch in batches]
        with self.phase(f"actor{suffix}"):
            for batch, prepared in scored:
                job.actor.update(batch, batch.episode_mask(), prepared)
        if not job.critic:
            return
        if job.config.critic.probe_every:
            with self.phase(f"probe{suffix}"):
                for batch, prepared in scored:
                    job.critic.probe(batch, batch.episode_mask(), prepared)
        with self.phase(f"critic{suffix}"):
            for batch, prepared in scored:
                job.critic.update(batch, batch.episode_mask(), prepared)
        job.critic.forget_lower_outputs()

    def check_the_sampler(self, progress: Progress) -> None:
        if self._job.sampling:
            self._job.sampler_check.sample_and_compare(progress)

    def evaluate(self, progress: Progress) -> None:
        job = self._job
        if not job.evaluation_is_due(progress):
            return
        sizes = job.world.from_leader(lambda: [len(file) for file in job.prompts.eval.values()] if job.prompts else [])
        gpus = sum(device.gpu is not None for device in self._launch.placement.ranks)
        prompts = math.ceil(most_responses(gpus) / job.config.eval.samples_per_prompt / len(sizes))
        with self.phase("eval") as facts:
            facts |= job.evaluate(progress, most_prompts=prompts)
            facts |= {"prompts": sum(min(size, prompts) for size in sizes), "all_prompts": sum(sizes)}

    def checksum(self) -> float:
        """The sum of both models' absolute weights, which repeats exactly in one layout on the same devices."""
        own = 0.0
        for network in (optimizer.network for optimizer in self._job.optimizers):
            with network.on_device(read_only=True):
                own += sum(float(shard.parameter.detach().norm(1, dtype=torch.float32)) for shard in network.shards)
        return sum(self._job.world.on_all(lambda: own))
