"""Run folders as a report reads them, and which of them differ only in their seeds."""

import json
import os
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron_easyppo.config import Config, flatten, load_config
from megatron_easyppo.errors import UserError
from megatron_easyppo.guard.alarms import CollapseDetector
from megatron_easyppo.runs.folder import RunFolder, read_lines, step_of
from megatron_easyppo.runs.probes import PromptGradient, read_probe

# They differ between the seeds of one experiment, or say nothing about what is learnt.
_INCIDENTAL = {f"run.{name}" for name in ("dir", "seed", "fork", "accept_changes")}


@dataclass(frozen=True)
class Run:
    name: str
    folder: RunFolder
    config: Config
    rows: list[dict[str, float]]

    @cached_property
    def detector(self) -> CollapseDetector:
        return CollapseDetector(self.config, self.rows)

    @property
    def last_step(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    def series(self, metric: str) -> dict[int, float]:
        return {int(row["step"]): row[metric] for row in self.rows if metric in row}

    def probes(self) -> dict[int, list[PromptGradient]]:
        steps = sorted(map(step_of, self.folder.probe(0).parent.glob("step_*.jsonl")))
        return {step: read_probe(self.folder, step) for step in steps if step <= self.last_step}

    def samples(self) -> dict[int, list[dict[str, Any]]]:
        """Of the first and the last step that have any, and of those around each alarm."""
        steps = [step for step in self.series("reward/mean") if self.folder.samples(step).exists()]
        around = {step for alarm in self.detector.alarms for step in (alarm.last_healthy_step, alarm.step)}
        shown = [step for step in steps if step in {steps[0], steps[-1], *around}]
        return {step: read_lines(self.folder.samples(step)) for step in shown}


@dataclass(frozen=True)
class Experiment:
    name: str
    runs: list[Run]  # one for each seed


def read_runs(paths: list[Path]) -> list[Run]:
    """A folder of runs stands for all of them."""
    found: dict[Path, None] = {}
    for path in paths:
        inside = [path] if RunFolder(path).config.exists() else sorted(f.parent for f in path.glob("*/config.yaml"))
        if not inside:
            reason = "it has no config.yaml, which a run writes once it has started"
            raise UserError(f"{path} is not a run folder: {reason if path.exists() else 'it does not exist'}")
        found |= dict.fromkeys(Path(os.path.abspath(folder)) for folder in inside)  # noqa: PTH100 (keeps a link's name)
    base = os.path.commonpath([path.parent for path in found])
    folders = {str(path.relative_to(base)): RunFolder(path) for path in found}
    return [
        Run(name, run, load_config([str(run.config)], "stored"), run.read_metrics()) for name, run in folders.items()
    ]


def experiments(runs: list[Run]) -> list[Experiment]:
    """A fork with its parent's seed and settings is no further seed."""
    alike: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        key = repr(_settings(run))
        while any(other.config.run.seed == run.config.run.seed for other in alike[key]):
            key += " again"
        alike[key].append(run)
    names = [_common_name([run.name for run in own]) for own in alike.values()]
    return [
        Experiment(name if name and names.count(name) == 1 else ", ".join(run.name for run in own), own)
        for name, own in zip(names, alike.values(), strict=True)
    ]


def differences(compared: list[Experiment]) -> dict[str, list[str]]:
    """By key, each experiment's value."""
    settings = [_settings(experiment.runs[0]) for experiment in compared]
    spelt = {
        key: [json.dumps(own[key], ensure_ascii=False).replace('"', "") for own in settings] for key in settings[0]
    }
    return {key: values for key, values in spelt.items() if len(set(values)) > 1}


def _settings(run: Run) -> dict[str, Any]:
    return {key: value for key, value in flatten(run.config).items() if key not in _INCIDENTAL}


def _common_name(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    return os.path.commonprefix(names).rstrip("0123456789=_-").removesuffix("seed").rstrip("_-/")  # noqa: RUF071
