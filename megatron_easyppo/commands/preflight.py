"""The checks before a job takes a GPU. Every node makes the same calls, and sees the same results and errors."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from megatron_easyppo.cluster.hardware import check_node, gpu_memory_bytes, resolve_for_node
from megatron_easyppo.cluster.launcher import Launcher, Plan
from megatron_easyppo.cluster.nodes import Peers
from megatron_easyppo.cluster.parallel_map import on_nodes
from megatron_easyppo.cluster.placement import place
from megatron_easyppo.commands.plan.host import require_host_memory
from megatron_easyppo.commands.plan.planner import warn_if_an_update_may_not_fit
from megatron_easyppo.commands.starting_models import (
    open_actor,
    open_critic,
    open_evaluation_critic,
    open_for_sampling,
    starting_value_range,
)
from megatron_easyppo.config import Config, flatten
from megatron_easyppo.data.files import named_files
from megatron_easyppo.errors import UserError
from megatron_easyppo.losses.objectives import check_formulas
from megatron_easyppo.runs.fingerprints import take_fingerprints
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.runs.fork import starting_checkpoint
from megatron_easyppo.runs.last_save import require_last_save
from megatron_easyppo.runs.resume import ResumePoint, open_starting_checkpoint
from megatron_easyppo.tasks.runner import TaskRunner
from megatron_easyppo.trainer.reward_model import open_reward_model, warn_if_episodes_may_be_too_long
from megatron_easyppo.weights.checksums import verify_model
from megatron_easyppo.weights.classifier import ClassifierFolder
from megatron_easyppo.weights.folder import ModelFolder

_DOWNLOAD_SECONDS = 6 * 3600


def check_job(launcher: Launcher, given: Config) -> Plan:
    """Check and plan a job that builds the actor, and the critic if the method has one."""
    peers = launcher.peers
    peers.on_all(lambda: check_formulas(given))
    plan = _check_sampling(launcher, given, open_actor)
    config, model = plan.config, plan.model
    critic = _open_on_every_node(peers, "critic.path", lambda: open_critic(config, model, any(launcher.gpus)) or model)
    verify_model(model, on_nodes(peers))
    # When a run resumes, its critic is verified later, with the rest of the checkpoint.
    if critic is not model and not peers.from_head(lambda: starting_checkpoint(config)):
        verify_model(critic, on_nodes(peers))
    value_range = peers.from_head(lambda: starting_value_range(config))
    final_config = config.with_changes({"critic.value_range": value_range})
    return replace(plan, config=final_config, critic=None if critic is model else critic)


def check_evaluation_job(launcher: Launcher, config: Config) -> Plan:
    """Check and plan a job that only samples, as `eval` does."""
    plan = _check_sampling(launcher, config, open_for_sampling)
    verify_model(plan.model, on_nodes(launcher.peers))
    if not config.eval.critic:
        return plan
    opening = partial(open_evaluation_critic, plan.config, plan.model, any(launcher.gpus))
    critic = _open_on_every_node(launcher.peers, "eval.critic", opening)
    verify_model(critic, on_nodes(launcher.peers))
    return replace(plan, critic=critic)


def check_training_job(launcher: Launcher, config: Config) -> Plan:
    """Check and plan a training job, without writing anything.

    Beyond `check_job`, this refuses to resume from a checkpoint that is missing, damaged or from another experiment.
    """
    peers = launcher.peers
    peers.from_head(lambda: _check_run_folder(config))
    plan = check_job(launcher, config)
    resumed = peers.from_head(lambda: ResumePoint.find(plan.config, plan.model))
    fingerprints = take_fingerprints(plan.config, plan.model, on_nodes(peers), plan.critic)
    if resumed:
        resumed.review_fingerprints(plan.config, fingerprints)
        resumed.verify_checksums(plan.config, on_nodes(peers))
    return replace(plan, fingerprints=fingerprints, resumed=resumed)


def check_memory(launcher: Launcher, plan: Plan) -> None:
    """Refuse a training job that lacks host memory, and warn if its updates may not fit the GPUs."""
    peers = launcher.peers
    peers.on_all(lambda: require_host_memory(plan.config, plan.trained_models, plan.placement, peers.rank))
    if peers.is_head and launcher.gpus[0]:
        warn_if_an_update_may_not_fit(plan.config, plan.trained_models, plan.placement, gpu_memory_bytes())


def _check_sampling(launcher: Launcher, given: Config, open_model: Callable[[Config, bool], ModelFolder]) -> Plan:
    """Check what every job needs: a resolved config, a placement, its data, the policy and any reward model."""
    peers = launcher.peers
    gpus = launcher.gpus[peers.rank]
    config = resolve_for_node(given, gpus)
    peers.on_all(lambda: check_node(config, gpus))
    _require_same_config(peers, config)
    placement = place(config, launcher.gpus)
    peers.on_all(lambda: peers.is_head and _prepare_data(config), _DOWNLOAD_SECONDS)
    model = _open_on_every_node(peers, "model.path", lambda: open_model(config, any(launcher.gpus)))
    if config.task.local_reward_model and not config.run.replay:
        reward_model = _open_on_every_node(peers, "task.reward_model", lambda: open_reward_model(config))
        if peers.is_head:
            warn_if_episodes_may_be_too_long(config, reward_model)
    return Plan(config, model, None, placement)


def _require_same_config(peers: Peers, config: Config) -> None:
    head, *others = peers.exchange(flatten(config))
    for node, settings in zip(peers.nodes[1:], others, strict=True):
        if key := next((key for key in head if settings[key] != head[key]), None):
            raise UserError(
                f"{key} is {head[key]} on {peers.nodes[0].name}, but {settings[key]} on {node.name}: "
                "give every node the same configs and overrides"
            )


def _open_on_every_node[F: (ModelFolder, ClassifierFolder)](peers: Peers, key: str, open_folder: Callable[[], F]) -> F:
    """Open a model on every node, and require that it is the same model on all of them.

    The head node goes first, so that a hub model is downloaded only once if the nodes share a cache.
    """
    opened = cache(open_folder)
    peers.on_all(lambda: peers.is_head and opened().fingerprint, _DOWNLOAD_SECONDS)
    # A hub model's folder is named after its commit, and the nodes' caches may hold a branch at different commits.
    if len(set(peers.on_all(lambda: (opened().fingerprint, opened().root.name), _DOWNLOAD_SECONDS))) > 1:
        raise UserError(f"{key} ({opened().root}) does not hold the same model on every node")
    return opened()


def _check_run_folder(config: Config) -> None:
    """Require a readable starting checkpoint. This must precede `check_job`, which reads its critic."""
    require_last_save(RunFolder(Path(config.run.dir)))
    open_starting_checkpoint(config)


def _prepare_data(config: Config) -> bool:
    """Download and index the data, and detect a missing sandbox or judge, before anything takes a GPU."""
    named_files(config.data.train), named_files(config.data.eval)
    if not config.run.replay:
        TaskRunner(config.with_changes({"task.workers": 1}).task).close()
    return True
