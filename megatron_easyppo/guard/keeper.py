"""The guard in a running job. An alarm pins a checkpoint from before it, and keeps the batches since."""

import json
import logging
import shlex
from dataclasses import asdict
from pathlib import Path

from megatron_easyppo.cluster.world import World
from megatron_easyppo.config import Config
from megatron_easyppo.errors import Collapsed, writing
from megatron_easyppo.guard.alarms import Alarm, Watch
from megatron_easyppo.rollout.archive import copy_batches
from megatron_easyppo.runs.checkpoints import Checkpoints
from megatron_easyppo.runs.folder import RunFolder, step_of
from megatron_easyppo.runs.pace import Pace

log = logging.getLogger(__name__)


class Guard:
    """Every rank calls `review`. Rank 0, which has the run's earlier `rows`, keeps the watch."""

    def __init__(
        self, config: Config, rows: list[dict[str, float]], world: World, checkpoints: Checkpoints, pace: Pace
    ) -> None:
        self._config, self._world, self._checkpoints, self._pace = config, world, checkpoints, pace
        self.watch = Watch(config, rows if config.guard.action != "ignore" else ())

    def review(self, step: int, metrics: dict[str, float]) -> None:
        if self._config.guard.action == "ignore":
            return
        if alarm := self._world.from_leader(lambda: self.watch.add(step, metrics)):
            self._checkpoints.finish()  # a save under way may be about to delete the checkpoint to pin
            self._world.from_leader(lambda: self._raise(alarm))

    def _raise(self, alarm: Alarm) -> None:
        run = RunFolder(Path(self._config.run.dir))
        with writing(str(run.alarm(alarm.step))):
            log.warning(_keep_evidence(run, alarm))
        if self._config.guard.action == "stop":
            self._pace.halt(Collapsed(f"stopped by the guard in step {alarm.step}. {alarm}"))


def _keep_evidence(run: RunFolder, alarm: Alarm) -> str:
    """Returns what to tell the user."""
    folder, checkpoint = run.alarm(alarm.step), run.checkpoint_up_to(alarm.last_healthy_step)
    folder.mkdir(parents=True, exist_ok=True)
    first = step_of(checkpoint) + 1 if checkpoint else 1
    batches = copy_batches(run, RunFolder(folder), range(first, alarm.step + 1))
    record = {
        "step": alarm.step,
        "movements": list(map(asdict, alarm.movements)),
        "checkpoint": checkpoint and checkpoint.name,
        "suspect_steps": alarm.suspect_steps,
        "batches": batches,
    }
    run.rewrite(folder / "alarm.json", json.dumps(record, indent=2).encode() + b"\n")

    lines = [f"step {alarm.step}: the run may be collapsing. {alarm}"]
    if batches:
        suspects = " and ".join(f"step {step}" for step in alarm.suspect_steps)
        lines.append(f"Look first at {suspects}. The batches from step {batches[0]} on are in {folder}")
    if not checkpoint:
        return "\n".join([*lines, "No checkpoint is from before that; a lower run.save_every would have left one"])
    fork = ["megatron-easyppo", "train", str(run.config), f"run.fork={checkpoint}", f"run.dir={run.path}_fork"]
    return "\n".join([*lines, f"{checkpoint} is pinned. To go back, add your changes to:\n  {shlex.join(fork)}"])
