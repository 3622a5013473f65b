"""Run folders as a report reads them. Damage to one run, or to one of its side files, spoils nothing else."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter, ValidationError

from megatron_easyppo.config import Config, load_config
from megatron_easyppo.episodes.tree import Branch
from megatron_easyppo.errors import UserError
from megatron_easyppo.guard.alarms import CollapseDetector
from megatron_easyppo.runs.folder import RunFolder, read_lines
from megatron_easyppo.runs.inspections import InspectedEpisode
from megatron_easyppo.runs.probes import PromptGradient


@dataclass(frozen=True)
class Sample:
    prompt_id: str
    reward: float
    truncated: bool
    text: str
    prompt: str | None = None
    tree: list[Branch] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    name: str
    folder: RunFolder
    config: Config
    rows: list[dict[str, float]]
    damaged_files: list[Path] = field(default_factory=list)  # the side files that have been found unreadable

    @classmethod
    def read(cls, name: str, folder: RunFolder) -> Self:
        if not folder.config.exists():
            raise UserError(folder.read_ending().get("message", f"{folder.config} is missing"))
        rows = folder.read_metrics()
        for row in rows:
            if metric := next((name for name, value in row.items() if not isinstance(value, int | float)), None):
                raise UserError(f"{folder.metrics} is damaged: {metric} is not a number in step {row['step']}")
        return cls(name, folder, load_config([str(folder.config)], "stored"), rows)

    @cached_property
    def detector(self) -> CollapseDetector:
        return CollapseDetector(self.config, self.rows)

    @cached_property
    def metrics(self) -> list[str]:
        return sorted({name for row in self.rows for name in row})

    @property
    def last_step(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    @property
    def is_finished(self) -> bool:
        epochs = max(self.series("data/epoch").values(), default=0)
        return self.last_step >= self.config.run.steps or epochs + 1e-9 >= (self.config.run.epochs or math.inf)

    def series(self, metric: str) -> dict[int, float]:
        """Return a metric's values by step. NaN and infinite values are left out, and the verdict names them."""
        return {int(row["step"]): row[metric] for row in self.rows if math.isfinite(row.get(metric, math.nan))}

    def probes(self) -> dict[int, list[PromptGradient]]:
        return {step: self._read(self.folder.probe(step), PromptGradient) for step in self._steps_of(self.folder.probe)}

    def samples(self) -> dict[int, list[Sample]]:
        """Return the sample responses of the first and last steps that have any, and of the steps around each alarm."""
        steps = self._steps_of(self.folder.samples)
        around = {step for alarm in self.detector.alarms for step in (alarm.last_healthy_step, alarm.step)}
        shown = [step for step in steps if step in {steps[0], steps[-1], *around}]
        return {step: self._read(self.folder.samples(step), Sample) for step in shown}

    def inspected_steps(self) -> list[int]:
        """Return the steps whose values to show, in order: the latest, the last before the first alarm, the first."""
        steps, alarms = self._steps_of(self.folder.inspection), self.detector.alarms
        healthy = [step for step in steps if alarms and step <= alarms[0].last_healthy_step]
        return list(dict.fromkeys([*steps[-1:], *healthy[-1:], *steps[:1]]))

    def inspection(self, step: int) -> list[InspectedEpisode]:
        return self._read(self.folder.inspection(step), InspectedEpisode)

    def _steps_of(self, path_in_step: Callable[[int], Path]) -> list[int]:
        names = {path.name for path in path_in_step(0).parent.glob("step_*")}
        return [step for step in range(1, self.last_step + 1) if path_in_step(step).name in names]

    def _read[T](self, path: Path, kind: type[T]) -> list[T]:
        try:
            return list(map(TypeAdapter(kind).validate_python, read_lines(path)))
        except (UserError, OSError, ValidationError):
            self.damaged_files.append(path)
            return []


def find_runs(paths: list[Path]) -> dict[str, RunFolder]:
    """Return the run folders by name. A folder of runs stands for all of them."""
    found: dict[Path, None] = {}
    for path in paths:
        inside = [path] if _is_a_run(path) else sorted(filter(_is_a_run, path.glob("*/")))
        if not inside:
            reason = "it has no config.yaml, which a run writes once it has started"
            raise UserError(f"{path} is not a run folder: {reason if path.exists() else 'it does not exist'}")
        found |= dict.fromkeys(Path(os.path.abspath(folder)) for folder in inside)  # noqa: PTH100 (keeps a link's name)
    base = os.path.commonpath([path.parent for path in found])
    return {str(path.relative_to(base)): RunFolder(path) for path in found}


def read_runs(paths: list[Path]) -> list[Run]:
    return [Run.read(name, folder) for name, folder in find_runs(paths).items()]


def _is_a_run(path: Path) -> bool:
    run = RunFolder(path)
    return any(map(os.path.exists, (run.config, run.metrics, run.ending)))
