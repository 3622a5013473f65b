"""`eval` as each node's launcher sees it."""

import logging
from pathlib import Path

from megatron_easyppo.cluster.launcher import open_launcher
from megatron_easyppo.cluster.nodes import Allocation
from megatron_easyppo.commands.preflight import check_evaluation_job
from megatron_easyppo.commands.train import describe_sampler
from megatron_easyppo.config import Config
from megatron_easyppo.runs.folder import RunFolder

log = logging.getLogger(__name__)

# `eval` takes a training job's config, and leaves these out. Its placement is then that of a job that trains nothing:
# a rank and a colocated server on each GPU.
_ONLY_FOR_TRAINING = (
    *("parallel", "advantage", "actor", "critic", "replay_buffer", "guard"),
    *("run.fork", "run.replay", "run.wandb_project"),
    *("model.fp8", "model.offload"),
    "data.train",
    *("rollout.placement", "rollout.max_staleness_steps", "rollout.dynamic_sampling", "rollout.max_refills"),
    *("rollout.prompts_per_step", "rollout.samples_per_prompt"),
)


def evaluation_config(config: Config) -> Config:
    """No layer is built, so Transformer Engine is not loaded even where it is installed."""
    unused = {"model.transformer_engine": False, "actor.routing_replay": False}
    return config.without(_ONLY_FOR_TRAINING).with_changes(unused)


def evaluate(config: Config, allocation: Allocation) -> None:
    """No Megatron model is built. The ranks only read the weights and hand them to the servers on their devices."""
    run = RunFolder(Path(config.run.dir))
    with open_launcher(allocation, run) as launcher:
        plan = check_evaluation_job(launcher, evaluation_config(config))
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
    log.info("wrote %s", run.evaluation)
