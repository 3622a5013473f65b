"""`verify CONFIG` in each node's launcher: it runs the user's job for one shortened step, and then resumes it."""

import logging
import math
import shutil
import time
from dataclasses import replace
from pathlib import Path

from megatron_easyppo.cluster.launcher import Launcher, Plan, open_launcher
from megatron_easyppo.cluster.nodes import Allocation
from megatron_easyppo.commands.preflight import check_memory, check_training_job
from megatron_easyppo.commands.verify.estimate import describe
from megatron_easyppo.commands.verify.phase_records import Phase, most_responses, read_phases
from megatron_easyppo.config import Config
from megatron_easyppo.episodes.replay import require_saved_batches
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.checkpoints import Progress
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.runs.length import RunLength

log = logging.getLogger(__name__)


def rehearse(config: Config, allocation: Allocation) -> None:
    # Beside the run folder, so that the save is tried on the file system that the run will use.
    home = Path(f"{Path(config.run.dir).resolve()}.rehearsal")
    with open_launcher(allocation, RunFolder(home)) as launcher:
        peers = launcher.peers
        peers.from_head(lambda: _keep_only_logs(home))  # a rehearsal that was killed has left its checkpoint
        plan = check_training_job(launcher, config)
        check_memory(launcher, plan)
        resumed = plan.resumed
        first_step = resumed.progress.step + 1 if resumed else 1
        if resumed and resumed.is_at_the_end(config):
            raise UserError(f"the run is already at step {first_step - 1}, which leaves nothing to rehearse")
        for change in resumed.changes if resumed else ():
            log.warning(change)
        if config.run.replay:
            peers.from_head(lambda: require_saved_batches(config, first_step))

        run = RunFolder(peers.from_head(lambda: home / time.strftime("%Y%m%d_%H%M%S")))
        shortened = plan.config.with_changes(
            {
                "run.dir": str(run.path),
                "run.steps": first_step,
                "run.fork": str(resumed.path) if resumed else None,
                "run.epochs": None,
                "run.export_every": 0,
                "run.wandb_project": None,
                "rollout.prompts_per_step": _prompts_to_rehearse(plan.config, sum(launcher.gpus)),
            }
        )
        log.info("rehearsing step %d of the run in %s; logs are in %s", first_step, config.run.dir, run.logs)
        try:
            phases = _run_both_jobs(launcher, replace(plan, config=shortened), run)
        finally:
            if peers.is_head:
                _keep_only_logs(home)
        if peers.is_head:
            start = resumed.progress if resumed else Progress()
            steps = RunLength.of(config, int(phases["start"].facts["epoch_prompts"]), start).steps
            plan = replace(plan, config=plan.config.with_changes({"run.steps": steps}))
            print(describe(phases, plan, first_step), flush=True)


def _prompts_to_rehearse(config: Config, gpus: int) -> int:
    rollout = config.rollout
    if config.run.replay:  # a saved batch cannot be made smaller
        return rollout.prompts_per_step
    enough = math.ceil(most_responses(gpus) / rollout.samples_per_prompt)
    fewest = max(2, *(update.mini_batches for update in config.updates.values()))
    return min(rollout.prompts_per_step, max(enough, fewest))


def _run_both_jobs(launcher: Launcher, plan: Plan, run: RunFolder) -> dict[str, Phase]:
    launched = {}
    for opening_phase, work in (("start", "first_job"), ("resume", "resumed_job")):
        launched[opening_phase] = time.time()
        launcher.run(plan, f"megatron_easyppo.commands.verify.phases:{work}")
    phases = launcher.peers.from_head(lambda: read_phases(run))
    for name, moment in launched.items():  # the ranks cannot time their own start
        phases[name].seconds = phases[name].facts["ended_at"] - moment
    return phases


def _keep_only_logs(home: Path) -> None:
    """Delete all but the rehearsals' logs. A checkpoint may take terabytes, and `report` would take it for a run."""
    for path in home.glob(f"{'[0-9]' * 8}_{'[0-9]' * 6}/*"):
        if path.is_file():
            path.unlink()
        elif path != RunFolder(path.parent).logs:
            shutil.rmtree(path, ignore_errors=True)
