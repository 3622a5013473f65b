"""The training loop. Every rank runs it."""

from megatron_easyppo import event_loop
from megatron_easyppo.algorithm.replayed_updates import update_actor_again, update_critic_again
from megatron_easyppo.algorithm.step import precompute, prepare_step
from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.world import World
from megatron_easyppo.errors import PostponedError
from megatron_easyppo.job import FinishedStep, Job
from megatron_easyppo.job_setup import open_job
from megatron_easyppo.runs.checkpoints import Progress


def main(launch: Launch, world: World) -> None:
    with open_job(launch, world) as job:
        event_loop.spare_from_garbage_collection()
        train(job)


def train(job: Job) -> None:
    progress = job.begin()
    while not job.length.is_over(progress):
        with job.saver.saving_on_failure(progress):
            finished = train_step(job, progress)
        progress = finished.progress
        with job.saver.saving_on_failure(progress):
            job.end_step(finished)


def train_step(job: Job, before: Progress) -> FinishedStep:
    config, actor, critic = job.config, job.actor, job.critic
    step = before.step + 1
    actor_is_due = step > config.critic_only_steps
    watch = job.begin_step(before)

    with watch.phase("rollout"):
        metrics = job.sampler_check.on_fresh_samples(before)
        early = [precompute(actor, critic, part, actor_is_due) for part in job.batches.early_parts(before)]
        rollout = job.batches.collect(before, job.guard.steps_to_keep)
        batch = rollout.batch
    with watch.phase("values"):
        prepared, target_metrics = prepare_step(actor, critic, batch, early)
        metrics |= rollout.metrics | target_metrics
        replayed = job.replay_buffer.draw(step)
        job.inspect_if_due(rollout, prepared.targets)

    for_actor = job.select_episodes(batch, "actor", step) if actor_is_due else None
    with watch.phase("actor"):
        if for_actor is None:
            metrics |= job.sampler_check.without_an_update(batch, prepared)
        else:
            metrics |= actor.update(batch, for_actor, prepared, job.sampler_check.on_batch)
            if replayed and config.replay_buffer.train_actor:
                metrics |= update_actor_again(actor, critic, replayed)

    # This comes first so that the next batch is sampled while the critic trains. An error here is raised only after
    # the critic's update, when the step is complete and can be saved.
    with PostponedError() as postponed:
        if for_actor is not None and job.will_sample_after(rollout.progress):
            with watch.phase("sync"):
                job.push_weights(step)
        if job.evaluation_is_due(rollout.progress):
            with watch.phase("eval"):
                metrics |= job.evaluate(rollout.progress)
        job.prefetch(rollout.progress)

    if critic and (for_critic := job.select_episodes(batch, "critic", step)) is not None:
        if job.probe_is_due(step):
            with watch.phase("probe"):
                job.record_probe(rollout, critic.probe(batch, for_critic, prepared))
        with watch.phase("critic"):
            metrics |= critic.update(batch, for_critic, prepared)
            if replayed:
                metrics |= update_critic_again(actor, critic, replayed, step)
        metrics |= job.replay_buffer.add(step, batch, for_critic, prepared.targets)
    return FinishedStep(rollout.progress, metrics, watch, for_actor is not None, postponed.error)
