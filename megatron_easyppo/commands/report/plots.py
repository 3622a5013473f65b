"""The figures. An experiment has one colour throughout: a line for the mean of its seeds, a band for their range."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from megatron_easyppo.commands.report.runs import Experiment, Run
from megatron_easyppo.runs.probes import PromptGradient, correlation

STYLE: dict = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "text.parse_math": False,  # a name may hold dollar signs
    "figure.constrained_layout.use": True,
}
_PHASES = ("rollout", "values", "actor", "sync", "eval", "probe", "critic")
_SIZE = (4.2, 2.5)
_FEW_POINTS = 30  # or fewer are marked, since a lone one draws no line


@dataclass(frozen=True)
class Panel:
    title: str
    metric: str
    hint: str
    scale: str = "linear"


_LEADING = [
    Panel("Reward, all responses", "reward/mean", "What the run should raise."),
    Panel("Reward, finished responses", "reward/finished_mean", "It can rise while fewer and fewer finish."),
    Panel("Truncated responses", "response/truncated_fraction", "The share that ran into the length limit."),
]
_FOLLOWING = [
    Panel("Critic gradient norm", "critic/grad_norm", "Before clipping.", "log"),
    Panel("Actor gradient norm", "actor/grad_norm", "Before clipping.", "log"),
    Panel("Explained variance", "critic/explained_variance", "It is also high once every return is equally bad."),
    Panel("Entropy", "actor/entropy", "Per token, in nats."),
    Panel("Calibration error", "critic/calibration_error", "Of the values against the rewards; lower is better."),
    Panel("Sampler gap", "rollout/logprob_gap", "Between the trainer's log-probs and the sampler's.", "log"),
]


def panels(runs: list[Run]) -> list[Panel]:
    logged = {name for run in runs for row in run.rows for name in row}
    scores = [
        Panel(f"Evaluation, {name.removeprefix('eval/').removesuffix('/reward')}", name, "Mean reward.")
        for name in sorted(logged)
        if name.startswith("eval/") and name.endswith("/reward")
    ]
    return [panel for panel in (*_LEADING, *scores, *_FOLLOWING) if panel.metric in logged]


def colour(index: int) -> str:
    shades = mpl.colormaps["tab20"]
    return mpl.colors.to_hex(shades(index % 10 * 2 + index // 10 % 2))


def draw_curves(axes: Axes, panel: Panel, compared: list[Experiment]) -> None:
    drawn = [np.empty(0)]
    for index, experiment in enumerate(compared):
        series = [run.series(panel.metric) for run in experiment.runs]
        if not (steps := sorted({step for own in series for step in own})):
            continue
        values = np.array([[own.get(step, np.nan) for step in steps] for own in series])  # [seeds, steps]
        line = {"color": colour(index), "linewidth": 1.3, "marker": "." if len(steps) <= _FEW_POINTS else ""}
        axes.plot(steps, np.nanmean(values, 0), label=experiment.name, **line)  # type: ignore[arg-type]
        axes.fill_between(steps, np.nanmin(values, 0), np.nanmax(values, 0), color=colour(index), alpha=0.15, lw=0)
        drawn.append(values[np.isfinite(values)])
    everything = np.concatenate(drawn)
    if panel.scale == "log" and everything.min() > 0 and everything.max() > 10 * everything.min():
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    if panel.metric.endswith("_fraction"):
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    if panel.metric == "critic/explained_variance" and everything.min() < -1 < everything.max():
        axes.set_ylim(-1, 1)  # a new head's would flatten the rest
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.set_xlabel("step")


def draw_probe(both: list[Axes], prompts: list[PromptGradient]) -> None:
    for axes, weighted in zip(both, (False, True), strict=True):
        return_stds, norms = [p.return_std for p in prompts], [p.norm(weighted) for p in prompts]
        axes.scatter(return_stds, norms, s=9, alpha=0.55, linewidths=0, color=colour(weighted))
        found = correlation(prompts, weighted)
        summary = "" if found is None else f": rank correlation {found:.2f}"
        axes.set_title(f"{'With' if weighted else 'Without'} the weights{summary}", fontsize=9)
        axes.set_xlabel("standard deviation of the prompt's returns")
    both[0].set_ylabel("the prompt's critic gradient norm")
    both[0].set_ylim(bottom=0)


def curves(compared: list[Experiment]) -> Iterator[tuple[Panel, str]]:
    for panel in panels([run for experiment in compared for run in experiment.runs]):
        axes = Figure(_SIZE).subplots()
        draw_curves(axes, panel, compared)
        for index, experiment in enumerate(compared):
            for alarm in (alarm for run in experiment.runs for alarm in run.detector.alarms):
                axes.axvline(alarm.movements[0].onset, color=colour(index), linestyle=":", linewidth=1)
        yield panel, _as_address(axes)


def phases(compared: list[Experiment]) -> str | None:
    """The mean seconds of a step."""
    timed = {own.name: [row for run in own.runs for row in run.rows if "time/step" in row] for own in compared}
    if not (timed := {name: rows for name, rows in timed.items() if rows}):
        return None
    axes, start = Figure((_SIZE[0], max(_SIZE[1], len(timed) / 4))).subplots(), np.zeros(len(timed))
    for index, phase in enumerate(_PHASES):
        seconds = np.array([np.mean([row.get(f"time/{phase}", 0) for row in rows]) for rows in timed.values()])
        if seconds.any():
            axes.barh(range(len(timed)), seconds, 0.6, start, label=phase, color=mpl.colormaps["Set2"](index))
            start = start + seconds
    axes.set_yticks(range(len(timed)), [name if len(name) < 20 else f"…{name[-18:]}" for name in timed])
    axes.set(xlabel="seconds", ylim=(max(len(timed), 2) - 0.5, -0.5))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), handlelength=1)
    return _as_address(axes)


def probe(prompts: list[PromptGradient]) -> str:
    both = Figure((2 * _SIZE[0], 2.9)).subplots(1, 2, sharey=True)
    draw_probe(both, prompts)
    return _as_address(both[0])


def _as_address(axes: Axes) -> str:
    """Of the whole figure, which the address itself holds."""
    figure = axes.get_figure(root=True)
    assert figure
    figure.savefig(picture := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"
