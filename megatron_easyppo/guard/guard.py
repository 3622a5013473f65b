"""The guard in a running job. An alarm pins a checkpoint from before it, and keeps the batches since."""

import json
import logging
from dataclasses import asdict
from pathlib import Path

from megatron_easyppo.cluster.world import World
from megatron_easyppo.config import Config
from megatron_easyppo.episodes.archive import RECENT_STEPS, Archive
from megatron_easyppo.errors import Collapsed, writing
from megatron_easyppo.guard.alarms import Alarm, CollapseDetector
from megatron_easyppo.guard.identical_rewards import IdenticalRewards
from megatron_easyppo.guard.way_back import fork_command
from megatron_easyppo.runs.checkpoints import Checkpoints
from megatron_easyppo.runs.folder import RunFolder, step_of

log = logging.getLogger(__name__)


class Guard:
    """Watches a run for a collapse and for identical rewards.

    Every rank calls `review`, but only rank 0 has the archive and `rows`, the metrics log's growing list of steps.
    """

    def __init__(
        self,
        config: Config,
        rows: list[dict[str, float]],
        world: World,
        checkpoints: Checkpoints,
        archive: Archive | None,
    ) -> None:
        self._config = config
        self._run = RunFolder(Path(config.run.dir))
        self._rows = rows
        self._world = world
        self._checkpoints = checkpoints
        self._archive = archive
        self._detector = CollapseDetector(config, rows if config.guard.action != "ignore" else ())
        self._identical_rewards = IdenticalRewards(config, self._run)

    @property
    def last_calm_step(self) -> int | None:
        """The last step before a movement that may yet grow into an alarm."""
        return self._detector.last_calm_step

    @property
    def steps_to_keep(self) -> range:
        """The steps whose batches a coming alarm would need. A slow drift raises its alarm long after they ran."""
        return range(0) if self.last_calm_step is None else self._steps_to_the_onset(self.last_calm_step)

    def review(self, step: int, metrics: dict[str, float], is_last: bool) -> None:
        """Check a step's metrics, and raise on every rank if the run should stop. After the last step, only warn."""
        action = self._config.guard.action
        if action != "ignore" and (alarm := self._world.from_leader(lambda: self._watch(step, metrics))):
            self._checkpoints.finish()  # a save under way may be about to delete the checkpoint to pin
            self._world.from_leader(lambda: self._record(alarm))
            if action == "stop" and not is_last:
                raise Collapsed(f"stopped by the guard in step {alarm.step}. {alarm}")
        if (reason := self._world.from_leader(lambda: self._identical_rewards.review(self._rows))) and not is_last:
            raise reason

    def _watch(self, step: int, metrics: dict[str, float]) -> Alarm | None:
        alarm = self._detector.add(step, metrics)
        if new := [f"{name} is {metrics[name]}" for name, first in self._detector.not_finite.items() if first == step]:
            log.warning("step %d: %s. The guard leaves such values out, and goes on watching", step, ", ".join(new))
        return alarm

    def _steps_to_the_onset(self, healthy_step: int) -> range:
        checkpoint = self._run.checkpoint_up_to(healthy_step)
        return range(step_of(checkpoint) + 1 if checkpoint else 1, healthy_step + 3)[-RECENT_STEPS:]

    def _record(self, alarm: Alarm) -> None:
        folder, checkpoint = self._run.alarm(alarm.step), self._run.checkpoint_up_to(alarm.last_healthy_step)
        early = self._steps_to_the_onset(alarm.last_healthy_step)
        late = range(early.start, alarm.step + 1)[-RECENT_STEPS:]
        assert self._archive
        with writing(str(folder)):
            folder.mkdir(parents=True, exist_ok=True)
            record = {
                "step": alarm.step,
                "movements": list(map(asdict, alarm.movements)),
                "checkpoint": checkpoint and checkpoint.name,
                "suspect_steps": alarm.suspect_steps,
                "batches": self._archive.copy_batches(RunFolder(folder), sorted({*early, *late})),
            }
            self._run.rewrite(folder / "alarm.json", json.dumps(record, indent=2).encode() + b"\n")
        suspects = " and ".join(f"step {step}" for step in alarm.suspect_steps)
        log.warning(
            f"step {alarm.step}: the run may be collapsing. {alarm}\n"
            f"Look first at {suspects}. The saved batches are in {folder}\n{self._how_to_go_back(checkpoint)}"
        )

    def _how_to_go_back(self, checkpoint: Path | None) -> str:
        if not checkpoint:
            return "No checkpoint is from before the first sign of trouble; a lower run.save_every would have left one"
        if self._config.run.replay:  # a fork from a replay's config would be another replay
            return f"{checkpoint} is pinned"
        return f"{checkpoint} is pinned. To go back, add your changes to:\n  {fork_command(self._run, checkpoint)}"
