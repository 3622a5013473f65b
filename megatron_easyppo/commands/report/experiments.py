"""Which runs are seeds of one experiment, and the figures by which experiments are compared."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from megatron_easyppo.commands.report.runs import Run
from megatron_easyppo.config import flatten

FINAL_STEPS = 10
# Keys that decide how long a run is, and what it saves, measures or watches, but not what it learns in a step.
_INCIDENTAL = re.compile(r"run\.(?!replay$).*|guard\..*|eval\.(every|critic)|critic\.(probe|inspect)_every")
# A word of a run's name, with the separators before it. The minus of 1e-5 is not a separator.
_WORD = re.compile(r"[-_/=, ]*(?:\de-\d|[^-_/=, ])+")


@dataclass(frozen=True)
class Experiment:
    name: str
    runs: list[Run]  # one for each seed

    @property
    def started(self) -> list[Run]:
        """The seeds that have finished a step. One that is still in the queue says nothing yet."""
        return [run for run in self.runs if run.last_step] or self.runs

    @property
    def common_step(self) -> int:
        """The last step that every seed has reached. A mean after it would leave out the seeds that ended badly."""
        return min(run.last_step for run in self.started)

    def final_means(self, metric: str) -> list[float]:
        """Each seed's mean over the last steps that all have reached, if it has the metric in any of them."""
        steps = range(self.common_step - FINAL_STEPS + 1, self.common_step + 1)
        ends = ([value for step, value in run.series(metric).items() if step in steps] for run in self.started)
        return [fmean(own) for own in ends if own]

    def final_figure(self, metric: str) -> str:
        """The mean of the seeds and their range. An evaluation is the latest that they all have."""
        if metric.startswith("eval/"):
            series = [run.series(metric) for run in self.started]
            step = max(set.intersection(*map(set, series)), default=None)
            ends = [] if step is None else [own[step] for own in series]
            remark = "" if step == self.common_step else f", in step {step}"
        else:
            ends = self.final_means(metric)
            remark = "" if len(ends) == len(self.started) else f", from {len(ends)} of {len(self.started)} seeds"
        if not ends:
            return "none"
        return f"{fmean(ends):.3g}" + (f" ({min(ends):.3g} to {max(ends):.3g})" if len(ends) > 1 else "") + remark


def experiments(runs: list[Run]) -> list[Experiment]:
    """Group the runs that differ only in their seed.

    A fork with its parent's seed and settings is a separate experiment.
    """
    alike: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        key = repr(_settings(run))
        while any(other.config.run.seed == run.config.run.seed for other in alike[key]):
            key += " again"
        alike[key].append(run)
    names = [common_name([run.name for run in own]) for own in alike.values()]
    return [
        Experiment(name if name and names.count(name) == 1 else ", ".join(run.name for run in own), own)
        for name, own in zip(names, alike.values(), strict=True)
    ]


def differences(compared: list[Experiment]) -> dict[str, list[str]]:
    """Return each experiment's value of every config key in which the experiments differ."""
    settings = [_settings(experiment.runs[0]) for experiment in compared]
    spelt = {
        key: [json.dumps(own.get(key), ensure_ascii=False).replace('"', "") for own in settings]
        for of_one in settings
        for key in of_one
    }
    return {key: values for key, values in spelt.items() if len(set(values)) > 1}


def common_name(names: list[str]) -> str:
    """Return the words that all the names share, without the word "seed"."""
    if len(names) == 1:
        return names[0]
    shared = "".join(words[0] for words in zip(*map(_WORD.findall, names), strict=False) if len(set(words)) == 1)
    stems = {name.rstrip("0123456789") for name in names}  # as of ppo1 and ppo2
    name = shared or (stems.pop() if len(stems) == 1 else "")
    return re.sub(r"[-_/]*seed\b", "", name).strip("-_/=, ")


def _settings(run: Run) -> dict[str, Any]:
    config = run.config
    settings = {key: value for key, value in flatten(config).items() if not _INCIDENTAL.fullmatch(key)}
    if {config.actor.lr_schedule, config.critic.lr_schedule} != {"constant"}:  # the length then sets the learning rates
        settings |= {"run.epochs": config.run.epochs} if config.run.epochs else {"run.steps": config.run.steps}
    return settings
