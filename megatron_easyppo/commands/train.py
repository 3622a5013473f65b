"""The `train` command, which runs in each node's launcher: it checks the job and then starts the ranks."""

import logging
import time
from contextlib import closing, nullcontext
from pathlib import Path

from megatron_easyppo.cluster.launcher import Plan, open_launcher
from megatron_easyppo.cluster.nodes import Allocation
from megatron_easyppo.cluster.restarts import restarting_after_faults
from megatron_easyppo.commands.preflight import check_memory, check_training_job
from megatron_easyppo.config import Config
from megatron_easyppo.episodes.replay import require_saved_batches
from megatron_easyppo.errors import RunError, Stopped, UserError
from megatron_easyppo.runs.exports import Exports
from megatron_easyppo.runs.folder import RunFolder, step_of

log = logging.getLogger(__name__)

TRAIN = "megatron_easyppo.train:main"
# The sbatch script's shutdown request arrives at most this long before the time limit.
_NEAR_THE_LIMIT_SECONDS = 120


def train(config: Config, allocation: Allocation) -> None:
    run, deadline = RunFolder(Path(config.run.dir)), allocation.deadline

    def saved_step() -> int:
        return max(map(step_of, run.complete_checkpoints()), default=0)

    restart_file = allocation.restart_file if allocation.node_rank == 0 else None
    with (
        restarting_after_faults(restart_file, config.run.max_restarts, saved_step),
        open_launcher(allocation, run) as launcher,
    ):
        plan = check_training_job(launcher, config)
        first = plan.resumed.progress.step if plan.resumed else 0
        key = "run.epochs" if config.run.epochs else "run.steps"
        if plan.resumed and plan.resumed.is_at_the_end(config):
            if not launcher.peers.from_head(run.complete_checkpoints):
                raise UserError(
                    f"run.fork is at step {first}, so {key} ({config.run.epochs or config.run.steps:g}) must be higher"
                )
            if config.run.export_every and launcher.peers.is_head:
                _make_missing_exports(run, config.run.export_every, first)
            log.info("%s is already at step %d; raise %s to train further, or change run.dir", run.path, first, key)
            return
        if config.run.replay:
            launcher.peers.from_head(lambda: require_saved_batches(config, first + 1))
        check_memory(launcher, plan)
        log.info("%s; %s; logs are in %s", _describe_trainer(plan), describe_sampler(plan), run.logs)
        if deadline:
            log.info("the time limit is in %.0f minutes", (deadline - time.time()) / 60)
        try:
            with run.recording_the_ending() if launcher.peers.is_head else nullcontext():
                launcher.run(plan, TRAIN)
        except Stopped as stopped:
            # A job that reaches its time limit without saving a step must fail, or it would requeue itself for ever.
            near_the_limit = deadline and time.time() > deadline - _NEAR_THE_LIMIT_SECONDS
            if (
                near_the_limit
                and stopped.exit_status == Stopped.exit_status
                and launcher.peers.from_head(saved_step) <= first
            ):
                raise RunError(
                    "the time limit is too short to start, finish one step and save it: give the job more time"
                ) from None
            raise
    log.info("finished step %d; the run is in %s", saved_step(), run.path)


def _make_missing_exports(run: RunFolder, every: int, last_step: int) -> None:
    """Write the last export, if a job was killed or filled the disk after its last save."""
    with closing(Exports(run, every)) as exports:
        was_missing = not run.export(last_step).exists()
        exports.begin(last_step)
        exports.finish(last_step)
    if was_missing:
        run.ending.unlink(missing_ok=True)


def _describe_trainer(plan: Plan) -> str:
    model, ranks = plan.config.model, plan.placement.ranks
    precision = f"{model.dtype}{f' with {model.fp8} FP8' if model.fp8 else ''}"
    layers = "Transformer Engine" if model.transformer_engine else "plain"
    devices = f"{'CPU' if ranks[0].gpu is None else 'GPU'}s of {len({rank.node for rank in ranks})} node(s)"
    return f"{model.path} in {precision}, {layers} layers, {len(ranks)} trainer rank(s) on the {devices}"


def describe_sampler(plan: Plan) -> str:
    rollout, placement = plan.config.rollout, plan.placement
    if plan.config.run.replay:
        return f"batches from {plan.config.run.replay}"
    servers = f", {len(placement.servers)} {rollout.placement} server(s), weights by {placement.transport}"
    return f"rollouts from {rollout.engine}{servers if placement.servers else ''}"
