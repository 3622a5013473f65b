"""The study's tables and figures, from its run folders."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean

import matplotlib as mpl
from matplotlib.figure import Figure

from megatron_easyppo.commands.report.curves import Panel, draw_curves
from megatron_easyppo.commands.report.experiments import Experiment
from megatron_easyppo.commands.report.figures import STYLE, colour
from megatron_easyppo.commands.report.noise import draw_probe
from megatron_easyppo.commands.report.runs import Run, read_runs
from megatron_easyppo.runs.probes import PromptGradient, correlation

from . import plan

_END = range(plan.STEPS - 19, plan.STEPS + 1)
REWARD, TRUNCATION, ENTROPY = "reward/mean", "response/truncated_fraction", "actor/entropy"
EXPLAINED, CALIBRATION = "critic/explained_variance", "critic/calibration_error"


def _mean(metric: str, steps: Iterable[int]) -> Callable[[Run], float]:
    return lambda run: fmean(value for step, value in run.series(metric).items() if step in steps)


def _pass_at(k: int) -> Callable[[Run], float]:
    return lambda run: json.loads(run.folder.evaluation.read_text())["scores"]["heldout"][f"pass@{k}"]["mean"]


MEASURES = {
    "reward": _mean(REWARD, _END),
    "truncation": _mean(TRUNCATION, _END),
    "entropy": _mean(ENTROPY, _END),
    "early explained variance": _mean(EXPLAINED, range(2, 11)),
    "explained variance": _mean(EXPLAINED, _END),
    "early calibration error": _mean(CALIBRATION, range(21, 31)),  # before the actor trains
    "calibration error": _mean(CALIBRATION, _END),
    "pass@16": _pass_at(16),
}


def is_healthy(run: Run) -> bool:
    """In hindsight, and without the guard: it ends near its best reward, above its first, and mostly finishing."""
    rewards = list(run.series(REWARD).values())
    tens = [fmean(rewards[start : start + 10]) for start in range(len(rewards) - 9)]
    truncation = fmean(list(run.series(TRUNCATION).values())[-10:])
    return tens[-1] > max(tens[0], 0.8 * max(tens)) and truncation < 0.5


def write(folder: Path) -> str:
    runs, collapses = read_runs([folder / "runs"]), read_runs([folder / "collapses"])
    by_name = {run.name: run for run in runs}
    arms = {arm: Experiment(arm, [by_name[f"{arm}_seed{seed}"] for seed in plan.SEEDS]) for arm in plan.ARMS}
    with mpl.rc_context(STYLE):
        for name, figure in _figures(arms).items():
            figure.savefig(folder / f"{name}.png", dpi=90)
    (folder / "findings.md").write_text(text := "\n\n".join([_claims(arms), _guard(runs, collapses)]) + "\n")
    return text


def _claims(arms: dict[str, Experiment]) -> str:
    def measured(measure: str, arm: str) -> list[float]:
        if measure == "correlation":
            return [correlation(_probed([run]), arm == "weighted") or 0 for run in arms[plan.EASYPPO].runs]
        return list(map(MEASURES[measure], arms[arm].runs))

    lines = ["| Claim | Measure | Should be higher | Should be lower | Seeds that agree |", "|---|---|---|---|---|"]
    for claim in plan.CLAIMS:
        sides = {arm: measured(claim.measure, arm) for arm in (claim.higher, claim.lower)}
        agreeing = sum(higher > lower for higher, lower in zip(*sides.values(), strict=True))
        cells = [f"{arm} {fmean(own):.3f} ({min(own):.3f} to {max(own):.3f})" for arm, own in sides.items()]
        verdict = f"**all {agreeing}**" if agreeing == len(plan.SEEDS) else agreeing
        lines.append(f"| {claim.text} | {claim.measure} | {' | '.join(cells)} | {verdict} |")
    return "\n".join(lines)


def _guard(runs: list[Run], collapses: list[Run]) -> str:
    healthy = [run for run in runs if is_healthy(run)]
    lines = [
        f"{len(healthy)} of {len(runs)} runs are healthy, and {sum(bool(run.detector.alarms) for run in healthy)} of "
        "those have an alarm. All others, and the provoked collapses:\n",
        "| Run | Healthy | Final reward | Alarm in step | Signals, from the step in which each moved |",
        "|---|---|---|---|---|",
    ]
    for run in [*runs, *collapses]:
        if (alarms := run.detector.alarms) or run in collapses or not is_healthy(run):
            moved = "; ".join(", ".join(f"{m.signal} {m.onset}" for m in alarm.movements) for alarm in alarms)
            health, reward = "yes" if is_healthy(run) else "no", fmean(list(run.series(REWARD).values())[-10:])
            steps = "; ".join(str(alarm.step) for alarm in alarms) or "none"
            lines.append(f"| {run.name} | {health} | {reward:.2f} | {steps} | {moved} |")
    return "\n".join(lines)


def _probed(runs: list[Run]) -> list[PromptGradient]:
    return [prompt for run in runs for prompts in run.probes().values() for prompt in prompts]


def _figures(arms: dict[str, Experiment]) -> dict[str, Figure]:
    def curves(rows: list[list[str]], metrics: list[str]) -> Figure:
        figure = Figure((3.6 * len(metrics), 2.7 * len(rows)))
        for names, row in zip(rows, figure.subplots(len(rows), len(metrics), squeeze=False, sharey="col"), strict=True):
            for metric, axes in zip(metrics, row, strict=True):
                draw_curves(axes, Panel(metric, metric, ""), [arms[name] for name in names])
                axes.set_title(metric, fontsize=9)
            row[0].legend()
        return figure

    weights = Figure((8.4, 3))
    draw_probe(weights.subplots(1, 2, sharey=True), _probed(arms[plan.EASYPPO].runs))
    splits = [[name for name in plan.MINI_BATCHES if name.endswith(kind)] for kind in ("plain", "weighted")]
    clips = curves([list(plan.CLIPS)], [REWARD, ENTROPY, ENTROPY])
    (axes := clips.axes[-1]).clear()
    for index, name in enumerate(plan.CLIPS):
        passes = {2**power: list(map(_pass_at(2**power), arms[name].runs)) for power in range(7)}
        axes.plot(list(passes), list(map(fmean, passes.values())), ".-", color=colour(index))
        low, high = ([end(own) for own in passes.values()] for end in (min, max))
        axes.fill_between(list(passes), low, high, color=colour(index), alpha=0.15, linewidth=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("k")
    axes.set_title("pass@k, held out", fontsize=9)
    return {
        "weights": weights,
        "filtering": curves([[plan.ACTOR_FILTER, "joint_filter"]], [REWARD, "reward/finished_mean", TRUNCATION]),
        "mini_batches": curves(splits, [REWARD, EXPLAINED, "critic/grad_norm"]),
        "critics": curves([list(plan.CRITICS)], [REWARD, CALIBRATION, "critic/brier_score"]),
        "clips": clips,
    }
