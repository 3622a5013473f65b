"""The training loop. Every rank runs it."""

import logging
from functools import partial

from megatron_easyppo.algorithm.records import Precomputed
from megatron_easyppo.algorithm.step import prepare_step
from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.world import World
from megatron_easyppo.job import Job, is_due, open_job
from megatron_easyppo.progress import Stopwatch, showing

log = logging.getLogger(__name__)


def main(launch: Launch, world: World) -> None:
    with open_job(launch, world) as job:
        train(job)


def train(job: Job) -> None:
    config, actor, critic, rollouts = job.config, job.actor, job.critic, job.rollouts
    first_step = job.checkpoints.latest.step + 1

    rollouts.load(actor.network.weights())
    if job.evaluation_is_owed(first_step - 1):
        with showing("eval"), job.if_possible(first_step - 1):
            job.record(first_step - 1, rollouts.evaluate(first_step - 1))
    rollouts.submit(first_step)

    for step in range(first_step, config.run.steps + 1):
        watch = Stopwatch(job.memory.measuring)
        early: list[Precomputed] = []
        with job.beginning(step), watch.phase("rollout"):
            sampler_metrics = job.probe_sampler()
            batch, metrics = rollouts.collect(meanwhile=partial(job.precompute, step, early))
        with watch.phase("values"):
            prepared, target_metrics = prepare_step(actor, critic, batch, early)
            metrics |= sampler_metrics | target_metrics
        for_actor = batch.episode_mask(without_truncated=config.actor.filter_truncated)
        for_critic = batch.episode_mask(without_truncated=config.critic.filter_truncated)

        actor_is_due = step > config.critic_only_steps
        actor_trains = actor_is_due and for_actor.any()
        with watch.phase("actor"):
            if actor_trains:
                metrics |= actor.update(batch, for_actor, prepared, partial(job.check_sampler_gap, sampler_metrics))
            else:
                metrics["rollout/logprob_gap"] = gap = actor.sampler_gap(batch, prepared)
                job.check_sampler_gap(sampler_metrics, gap)
        if actor_trains:
            with watch.phase("sync"), job.if_possible(step):
                rollouts.load(actor.network.weights())
        elif actor_is_due:
            log.warning("step %d: every response was truncated, so the actor's update is skipped", step)

        if job.evaluation_is_due(step):
            with watch.phase("eval"), job.if_possible(step):
                metrics |= rollouts.evaluate(step)

        # Nothing needs the updated critic until the next step's values, so sampling need not wait for it.
        if step < config.run.steps:
            rollouts.submit(step + 1)
        if critic and for_critic.any():
            if is_due(config.critic.probe_every, step):
                with watch.phase("probe"):
                    job.record_probe(step, critic.probe(batch, for_critic, prepared))
            with watch.phase("critic"):
                metrics |= critic.update(batch, for_critic, prepared)
        elif critic:
            log.warning("step %d: every response was truncated, so the critic's update is skipped", step)

        job.record(step, metrics | watch.read())
        job.guard.review(step, metrics)
        job.save_if_due(step)
