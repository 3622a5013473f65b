"""Metrics by step. An experiment has one colour: a line for the mean of its seeds, and a band for their range."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from megatron_easyppo.commands.report.experiments import Experiment
from megatron_easyppo.commands.report.figures import as_data_url, colour, new_axes

_PHASES = ("rollout", "values", "actor", "sync", "eval", "probe", "critic")
_FEW_POINTS = 30  # a curve with at most this many has markers, since a lone point draws no line
_MOST_POINTS = 200  # of a curve. More would merge into a solid block.
_MOST_SOURCE_PANELS = 12


@dataclass(frozen=True)
class Panel:
    title: str
    metric: str
    hint: str
    shows_spikes: bool = False  # on a logarithmic scale, where a point that stands for several steps is their largest


_LEADING = [
    Panel("Reward, all responses", "reward/mean", "The mean training reward, truncated responses included."),
    Panel(
        "Reward, finished responses", "reward/finished_mean", "This can rise even while more and more are truncated."
    ),
    Panel("Truncated responses", "response/truncated_fraction", "The share that ran into the length limit."),
]
_FOLLOWING = [
    Panel("Critic gradient norm", "critic/grad_norm", "Before clipping.", shows_spikes=True),
    Panel("Actor gradient norm", "actor/grad_norm", "Before clipping.", shows_spikes=True),
    Panel("Explained variance", "critic/explained_variance", "It is also high once every return is equally bad."),
    Panel("Entropy", "actor/entropy", "Per token, in nats."),
    Panel(
        "Calibration error",
        "critic/calibration_error",
        "How far the critic's values are from the rewards; lower is better.",
    ),
    Panel(
        "Sampler gap",
        "rollout/logprob_gap",
        "The mean difference between the trainer's log-probs and the sampler's.",
        shows_spikes=True,
    ),
]


def panels(compared: list[Experiment]) -> list[Panel]:
    logged = sorted({name for experiment in compared for run in experiment.runs for name in run.metrics})

    def matching(pattern: str, title: str, hint: str) -> list[Panel]:
        return [Panel(f"{title}, {match[1]}", name, hint) for name in logged if (match := re.fullmatch(pattern, name))]

    files = matching("eval/([^/]+)/reward", "Evaluation", "The mean reward on this file.")
    sources = matching("eval/([^/]+/.+)/reward", "Evaluation", "The mean reward on one data source of the file.")
    sources += matching("source/(.+)/reward", "Training reward", "The mean over this data source's responses.")
    chosen = (*_LEADING, *files, *sources[:_MOST_SOURCE_PANELS], *_FOLLOWING)
    return [panel for panel in chosen if panel.metric in logged]


def steps_per_point(compared: list[Experiment]) -> int:
    return math.ceil(max((run.last_step for own in compared for run in own.runs), default=0) / _MOST_POINTS) or 1


def draw_curves(axes: Axes, panel: Panel, compared: list[Experiment]) -> None:
    for index, experiment in enumerate(compared):
        _draw_experiment(axes, panel, experiment, colour(index), steps_per_point(compared))
    lowest, highest = axes.dataLim.intervaly
    if panel.shows_spikes and highest > 10 * lowest > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    if panel.metric.endswith("_fraction"):
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%")
        axes.set_ylim(bottom=0)
    if panel.metric == "critic/explained_variance" and lowest < -1 < highest:
        axes.set_ylim(-1, 1)  # a new value head's very low values would flatten the rest of the curve
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.set_xlabel("step")


def _draw_experiment(axes: Axes, panel: Panel, experiment: Experiment, shade: str, width: int) -> None:
    """The mean is drawn only in the steps that every seed has. After those, each seed has a thin line of its own."""

    def points(series: dict[int, float], steps: list[int]) -> np.ndarray:
        """[2, points]: the steps, and then the values."""
        groups = np.split(steps, np.flatnonzero(np.diff((np.array(steps) - 1) // width)) + 1)
        summarise = max if panel.shows_spikes else fmean
        return np.transpose([(group.mean(), summarise([series[step] for step in group])) for group in groups])

    seeds = [run.series(panel.metric) for run in experiment.started]
    if common := sorted(set.intersection(*map(set, seeds))):
        steps, values = np.stack([points(own, common) for own in seeds], 1)  # each [seeds, points]
        marker = "." if steps.shape[1] <= _FEW_POINTS else ""
        axes.plot(steps[0], values.mean(0), label=experiment.name, color=shade, linewidth=1.3, marker=marker)
        if len(seeds) > 1:
            axes.fill_between(steps[0], values.min(0), values.max(0), color=shade, alpha=0.15, linewidth=0)
    longest = max(run.last_step for run in experiment.started)
    for run, own in zip(experiment.started, seeds, strict=True):
        if not (later := [step for step in own if not common or step >= common[-1]]):
            continue
        if len(later) > 1 or not common:
            axes.plot(*points(own, later), color=shade, linewidth=0.6, marker="" if later[1:] else ".")
        if run.last_step < longest:
            axes.plot(later[-1], own[later[-1]], "x", color=shade)


def curves(compared: list[Experiment]) -> Iterator[tuple[Panel, str]]:
    for panel in panels(compared):
        draw_curves(axes := new_axes(), panel, compared)
        for index, experiment in enumerate(compared):
            for alarm in (alarm for run in experiment.runs for alarm in run.detector.alarms):
                axes.axvline(alarm.movements[0].onset, color=colour(index), linestyle=":", linewidth=1)
        yield panel, as_data_url(axes)


def phase_seconds(compared: list[Experiment]) -> dict[str, dict[str, float]]:
    """Return the mean seconds that each phase takes in a step, for each experiment."""
    found = {}
    for experiment in compared:
        if steps := sum(len(run.series("time/step")) for run in experiment.runs):
            totals = {p: sum(sum(run.series(f"time/{p}").values()) for run in experiment.runs) for p in _PHASES}
            found[experiment.name] = {phase: total / steps for phase, total in totals.items() if total}
    return found


def phase_colour(phase: str) -> str:
    return mpl.colors.to_hex(mpl.colormaps["Set2"](_PHASES.index(phase)))
