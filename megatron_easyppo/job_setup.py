"""Setting up a `Job` on one rank, and restoring it from the run's latest checkpoint."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from megatron_easyppo.algorithm.actor import Actor
from megatron_easyppo.algorithm.critic import Critic
from megatron_easyppo.algorithm.replay_buffer import ReplayBuffer
from megatron_easyppo.algorithm.sampler_check import SamplerCheck
from megatron_easyppo.cluster.deadline import Deadline
from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.parallel_map import on_ranks
from megatron_easyppo.cluster.world import World
from megatron_easyppo.config import Config, flatten
from megatron_easyppo.episodes.archive import Archive
from megatron_easyppo.episodes.batches import Batches, Tables
from megatron_easyppo.episodes.dealing import Dealer
from megatron_easyppo.episodes.fresh_samples import FreshSamples
from megatron_easyppo.episodes.live import LiveSource
from megatron_easyppo.episodes.nodes import EpisodeNodes, Fetcher
from megatron_easyppo.episodes.replay import ReplaySource
from megatron_easyppo.episodes.setup import Sampling, open_fetcher, open_sampling
from megatron_easyppo.episodes.source import EpisodeSource
from megatron_easyppo.event_loop import WaitingThread
from megatron_easyppo.guard.guard import Guard
from megatron_easyppo.job import Job, optimizers_of
from megatron_easyppo.progress import showing
from megatron_easyppo.runs.checkpoints import Checkpoints, Progress, Saveable
from megatron_easyppo.runs.fingerprints import eval_file_fingerprint, take_fingerprints
from megatron_easyppo.runs.fork import inherit
from megatron_easyppo.runs.last_save import record_last_save
from megatron_easyppo.runs.length import RunLength
from megatron_easyppo.runs.metrics import MetricsLog
from megatron_easyppo.runs.resume import ResumePoint
from megatron_easyppo.runs.saver import Saver
from megatron_easyppo.runs.sources import read_sources
from megatron_easyppo.sampling.vllm.speculation import AcceptanceRate
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.team import join_team
from megatron_easyppo.trainer.groups import create_groups
from megatron_easyppo.trainer.memory_watch import MemoryWatch
from megatron_easyppo.trainer.optimizer import Optimizer
from megatron_easyppo.trainer.schedule import learning_rate
from megatron_easyppo.trainer.trunk import Trunk
from megatron_easyppo.weights.folder import ModelFolder

log = logging.getLogger(__name__)


def build_models(
    models: dict[str, ModelFolder], config: Config, device: torch.device, is_resumed: bool = False
) -> tuple[Actor, Critic | None]:
    """Build the actor and the critic, which share a trunk unless the critic has its own starting model or layout.

    If the job `is_resumed`, the trainable weights are left for the optimizers to restore.
    """
    trunk = critic_trunk = Trunk(
        models["actor"], config.model, create_groups(config, config.parallel, device), is_resumed
    )
    if config.critic.loss and ("critic" in models or config.critic.parallel):
        groups = create_groups(config, config.critic.parallel, device) if config.critic.parallel else trunk.groups
        critic_trunk = Trunk(models.get("critic", models["actor"]), config.model, groups, is_resumed)
    critic = Critic(critic_trunk, config) if config.critic.loss else None
    actor = Actor(trunk, config, critic.network.lower_outputs if critic and critic_trunk is trunk else None)
    trunk.load()
    if critic_trunk is not trunk:
        critic_trunk.load()
    return actor, critic


def _find_start(
    launch: Launch, world: World, models: dict[str, ModelFolder], report_settings: bool
) -> tuple[ResumePoint | None, dict[str, Any]]:
    """Return the checkpoint to resume from, and the hashes of code and weights for this job's checkpoints."""
    config, model = launch.config, models["actor"]
    # The sources are hashed once, just before they are imported: a file that is edited later is not the one that runs.
    sources = world.from_leader(lambda: read_sources(flatten(config)))
    resumed = world.from_leader(lambda: ResumePoint.find(config, model))
    fingerprints = launch.fingerprints or take_fingerprints(config, model, on_ranks(world), models.get("critic"))
    if resumed:
        changes = [*(resumed.changes if report_settings else ()), *resumed.review_fingerprints(config, fingerprints)]
        if resumed.changed_files(fingerprints):
            resumed = replace(resumed, has_same_rewards=False)
        if resumed.path != launch.verified_checkpoint:  # a fork's parent may have saved a newer one meanwhile
            resumed.verify_checksums(config, on_ranks(world))
        if world.is_leader:
            log.info("resuming from %s", resumed.path)
            for change in changes:
                log.warning(change)
    return resumed, {"sources": sources, **fingerprints}


def _restore(resumed: ResumePoint, config: Config, optimizers: list[Optimizer], replay_buffer: ReplayBuffer) -> None:
    for optimizer in optimizers:
        optimizer.restore(resumed.path / optimizer.name, resumed.manifest[optimizer.name])
    if not (config.replay_buffer.steps and "replay_buffer" in resumed.manifest):
        return
    if resumed.has_same_rewards:
        replay_buffer.restore(resumed.path / "replay_buffer", resumed.progress.step)
    else:
        log.warning(
            "the replay buffer starts empty, because the reward, the task, the data or a length limit has changed "
            "since its episodes were sampled"
        )


def _warn_of_stretched_schedules(resumed: ResumePoint, config: Config, optimizers: list[Optimizer]) -> None:
    before = resumed.manifest["config"]
    has_same_epochs = config.run.epochs and before.get("run.epochs") == config.run.epochs
    if config.run.replay or (has_same_epochs and config.rollout.dynamic_sampling):  # run.steps is not the end then
        return
    step, ends = resumed.progress.step, (before["run.steps"], config.run.steps)
    for optimizer in optimizers:
        rates = [learning_rate(optimizer.config, optimizer.updates, end - step) for end in ends]
        if not math.isclose(*rates):
            log.warning(
                "the %s's %s schedule now ends in step %d instead of %d, so its learning rate resumes at %.3g "
                "instead of %.3g",
                *(optimizer.name, optimizer.config.lr_schedule, ends[1], ends[0], rates[1], rates[0]),
            )


@dataclass(frozen=True)
class _Episodes:
    """The objects that supply a job's episodes. Only rank 0 has `nodes` and `source`; a replay has no `sampling`."""

    fetcher: Fetcher
    nodes: EpisodeNodes | None
    source: EpisodeSource | None
    sampling: Sampling | None = None
    fresh_samples: FreshSamples | None = None


@contextmanager
def _open_episodes(
    launch: Launch, world: World, model: ModelFolder, prompts: Prompts | None, deadline: Deadline
) -> Iterator[_Episodes]:
    config, check = launch.config, deadline.require_time_for_the_updates
    if config.run.replay:
        nodes = EpisodeNodes([], WaitingThread()) if world.is_leader else None
        with open_fetcher(launch, world, nodes) as fetcher:
            yield _Episodes(fetcher, nodes, ReplaySource(config, model, nodes) if nodes else None)
        return
    with open_sampling(launch, world, model, prompts) as sampling, ExitStack() as stack:
        leader, source = sampling.leader, None
        reports_routing = model.architecture.replays_routing(config)
        if prompts and sampling.nodes and sampling.sampler:
            versions, ranks = sampling.weight_sync.versions, len(launch.placement.ranks)
            acceptance = None
            if config.rollout.speculative_tokens:
                acceptance = AcceptanceRate(launch.servers, sampling.nodes.ask_servers)
            source = LiveSource(
                config,
                prompts,
                sampling.sampler,
                leader.main_thread,
                versions,
                ranks,
                check,
                acceptance,
                reports_routing,
            )
            stack.callback(source.close)
        fresh_samples = FreshSamples(
            config, leader, prompts, sampling.engine, len(launch.servers), check, reports_routing
        )
        yield _Episodes(sampling.fetcher, sampling.nodes, source, sampling, fresh_samples)


@contextmanager
def open_job(launch: Launch, world: World, report_settings: bool = True) -> Iterator[Job]:
    """Set up the job on this rank, and restore the run's latest checkpoint if there is one.

    With `report_settings`, each setting that differs from the checkpoint's is shown in a warning.
    """
    config, model, run = launch.config, ModelFolder(launch.model), launch.run
    deadline = Deadline(launch.deadline, launch.mailbox.stop_is_requested)
    with ExitStack() as stack:
        with showing("setting up"):
            models = {"actor": model} | ({"critic": ModelFolder(launch.critic, critic=True)} if launch.critic else {})
            resumed, inputs = _find_start(launch, world, models, report_settings)
            # The prompts and the sampler come before the models, so that bad data is reported early, and so that the
            # servers have measured their GPUs' free memory before the trainer takes any.
            prompts = None
            scoring_has_changed = resumed is not None and not resumed.has_same_evaluation(config)
            if world.is_leader:
                positions = model.architecture.hf.max_position_embeddings
                prompts = Prompts(config, model.tokenizer, model.vocab_size, positions, with_eval=config.eval.every > 0)
                inputs["data"] = prompts.training_summary()
                inputs["epoch_prompts"] = prompts.mix.size
                for change in resumed.review_data(config, inputs["data"]) if resumed else ():
                    log.warning(change)
                evaluated = {} if config.run.replay else prompts.eval
                inputs["eval_data"] = {name: eval_file_fingerprint(file) for name, file in evaluated.items()}
                if resumed:
                    edits = resumed.review_eval_data(inputs["eval_data"])
                    for edit in edits:
                        log.warning(edit)
                    scoring_has_changed |= bool(edits)
                    # A file that this job does not use keeps its fingerprint, because a later job may use it again.
                    inputs["eval_data"] = resumed.eval_data | inputs["eval_data"]
            latest = resumed.progress if resumed else Progress()
            world.wait_for_all()
            length = RunLength.of(config, world.from_leader(lambda: prompts.mix.size if prompts else 0), latest)
            if config.run.epochs:
                log.info("run.epochs=%g makes this a run of up to %d steps", config.run.epochs, length.steps)
                launch = replace(launch, config=(config := config.with_changes({"run.steps": length.steps})))
            episodes = stack.enter_context(_open_episodes(launch, world, model, prompts, deadline))
            sampling = episodes.sampling

            memory = MemoryWatch(models, config, world)
            actor, critic = build_models(models, config, world.device, is_resumed=resumed is not None)
            team = join_team(config, actor.network.groups.intra_dist_opt, world.device)
            archive, tables = None, None
            if episodes.nodes and episodes.source:
                archive = stack.enter_context(closing(Archive(config, run, model.tokenizer, episodes.nodes)))
                shares_prompts = actor.network.shares_prefixes or bool(critic and critic.network.shares_prefixes)
                dealer = Dealer(config, team.count if team else 1, model.architecture.pair_cost, shares_prompts)
                tables = Tables(episodes.source, episodes.nodes, archive, dealer)
            replay_buffer = ReplayBuffer(config, team)
            if resumed:
                if world.from_leader(lambda: inputs["data"]) != resumed.manifest["data"]:
                    resumed = replace(resumed, has_same_rewards=False)
                _restore(resumed, config, optimizers_of(actor, critic), replay_buffer)
                if report_settings:
                    _warn_of_stretched_schedules(resumed, config, optimizers_of(actor, critic))
            checkpoints = Checkpoints(run, config, models, world, latest, inputs)
            stack.enter_context(closing(checkpoints))
            world.wait_for_all()

        # The run folder is written last, so that a start that fails leaves it as it was.
        metrics = None
        if world.is_leader:
            if resumed and resumed.path.parent != run.checkpoints:
                inherit(resumed.path, latest.step, config)
            metrics = stack.enter_context(closing(MetricsLog(run, config, latest.step, scoring_has_changed)))
            record_last_save(run, latest.step)
            run.write_config(config)
            run.begin_job()
            checkpoints.exports.begin(latest.step)
            launch.mailbox.announce_training()
        guard = Guard(config, metrics.rows if metrics else [], world, checkpoints, archive)
        parts: dict[str, Saveable] = {optimizer.name: optimizer for optimizer in optimizers_of(actor, critic)}
        parts |= {"replay_buffer": replay_buffer} if config.replay_buffer.steps else {}
        world.wait_for_all()
        yield Job(
            config=config,
            length=length,
            world=world,
            actor=actor,
            critic=critic,
            batches=Batches(
                world, sampling.leader.sample if sampling else world.from_leader, tables, episodes.fetcher, team
            ),
            replay_buffer=replay_buffer,
            sampling=sampling,
            sampler_check=SamplerCheck(config, actor, episodes.fresh_samples),
            checkpoints=checkpoints,
            saver=Saver(
                config.run, length, world, checkpoints, parts, lambda: guard.last_calm_step, bool(launch.deadline)
            ),
            deadline=deadline,
            guard=guard,
            memory=memory,
            metrics=metrics,
            prompts=prompts,
            longest_sequence=model.architecture.longest_sequence(config),
        )
        if archive:
            archive.forget_recent()
