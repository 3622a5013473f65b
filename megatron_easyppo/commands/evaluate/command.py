"""The part of `eval` that runs in each node's launcher: it checks the job and then starts the ranks."""

import logging
from pathlib import Path
from typing import Any

from megatron_easyppo.cluster.launcher import open_launcher
from megatron_easyppo.cluster.nodes import Allocation
from megatron_easyppo.commands.preflight import check_evaluation_job
from megatron_easyppo.commands.train import describe_sampler
from megatron_easyppo.config import Config
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.best import best_checkpoint
from megatron_easyppo.runs.checkpoints import model_in
from megatron_easyppo.runs.folder import RunFolder

log = logging.getLogger(__name__)

# `eval` takes a training job's config, and leaves these out. Its placement is then that of a job that trains nothing:
# a rank and a colocated server on each GPU.
_ONLY_FOR_TRAINING = (
    *("parallel", "advantage", "actor", "critic", "replay_buffer", "guard"),
    *("run.fork", "run.replay", "run.wandb_project"),
    *("model.fp8", "model.offload"),
    *("data.train", "data.weights"),
    *("rollout.placement", "rollout.max_staleness_steps", "rollout.dynamic_sampling", "rollout.max_refills"),
    *("rollout.prompts_per_step", "rollout.samples_per_prompt"),
)


def evaluation_config(config: Config) -> Config:
    """Return a training job's config without the settings that only training uses.

    Transformer Engine is off even where it is installed. With eval.critic, the ranks take the critic's layout.
    """
    changes: dict[str, Any] = {"model.transformer_engine": False, "actor.routing_replay": False}
    if config.eval.critic:
        layout = (config.critic.parallel or config.parallel).model_dump() | {"data": None}
        changes |= {"model.offload": False} | {f"parallel.{name}": size for name, size in layout.items()}
    return config.without(_ONLY_FOR_TRAINING).with_changes(changes)


def _with_best_checkpoints(config: Config) -> Config:
    named = {"model.path": config.model.path, "eval.critic": config.eval.critic}
    runs = {key: RunFolder(Path(name)) for key, name in named.items() if name and model_in(name) != name}
    if not runs:
        raise UserError("--best needs a run folder as model.path or as eval.critic")
    return config.with_changes({key: best_checkpoint(run) for key, run in runs.items()})


def evaluate(config: Config, allocation: Allocation, best: bool = False) -> None:
    """Evaluate model.path. It is not built in Megatron: the ranks only read its weights and send them on."""
    run = RunFolder(Path(config.run.dir))
    with open_launcher(allocation, run) as launcher:
        plan = check_evaluation_job(launcher, evaluation_config(_with_best_checkpoints(config) if best else config))
        if run.complete_checkpoints() and not plan.model.manifest:
            log.warning("this scores model.path; for what the run in run.dir has learnt, add model.path=%s", run.path)
        log.info(
            "%s in %s; %s; logs are in %s",
            plan.model.root,
            plan.config.model.dtype,
            describe_sampler(plan),
            run.logs,
        )
        launcher.run(plan, "megatron_easyppo.commands.evaluate.ranks:main")
    log.info("wrote %s, which %s now points to", run.evaluation.resolve(), run.evaluation)
