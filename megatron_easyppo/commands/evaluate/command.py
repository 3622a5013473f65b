"""`eval` as each node's launcher sees it."""

import logging
from pathlib import Path

from megatron_easyppo.cluster.launcher import open_launcher
from megatron_easyppo.cluster.nodes import Allocation
from megatron_easyppo.commands.preflight import check_job
from megatron_easyppo.commands.starting_models import open_for_sampling
from megatron_easyppo.commands.train import describe_sampler
from megatron_easyppo.config import Config
from megatron_easyppo.config.sections import ParallelConfig
from megatron_easyppo.runs.folder import RunFolder

log = logging.getLogger(__name__)


def evaluate(config: Config, allocation: Allocation) -> None:
    """No Megatron model is built. The ranks only read the weights and hand them to the servers on their devices."""
    config.parallel, config.rollout.placement, config.eval.every = ParallelConfig(), "colocated", 1
    config.critic.loss, config.actor.loss, config.advantage.estimator = None, "ppo", "batch_centered"  # none is used
    config.run.fork = config.run.replay = config.run.wandb_project = None
    config.model.fp8, config.model.transformer_engine, config.model.offload = None, False, True
    run = RunFolder(Path(config.run.dir))
    with open_launcher(allocation, run) as launcher:
        plan = check_job(launcher, config, open_for_sampling)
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
