"""How a run is going, in plain words."""

import math
import time
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Literal

from megatron_easyppo.commands.report.runs import Run
from megatron_easyppo.guard.alarms import Alarm
from megatron_easyppo.runs.folder import RunFolder

Tone = Literal["good", "unsure", "bad"]
_LEAST_STEPS = 6


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    details: list[str]


def judge(run: Run) -> Verdict:
    trend, alarms = _trend(run), run.detector.alarms
    details = [*(_account(alarm, run) for alarm in alarms), *trend.details, *_cautions(run), _state(run)]
    if run.detector.ongoing:
        kind = "Collapsed" if "reward" in run.detector.ongoing else "In danger"
        return Verdict("bad", f"{kind}, from step {alarms[-1].movements[0].onset}", details)
    if alarms:
        state = "Learning" if trend.tone == "good" else "Calm again"
        return Verdict("unsure", f"{state}, after an alarm in step {alarms[-1].step}", details)
    return Verdict(trend.tone, trend.headline, details)


def _trend(run: Run) -> Verdict:
    rewards, scores = list(run.series("reward/mean").values()), _evaluations(run)
    if len(rewards) < _LEAST_STEPS:
        return Verdict("unsure", "Too early to tell", scores)
    span = min(10, len(rewards) // 3)
    first, last = fmean(rewards[:span]), fmean(rewards[-span:])
    details = [f"Reward went from {first:.3g} to {last:.3g} (means of {span} steps).", *scores]
    if run.last_step <= run.config.critic_only_steps:
        return Verdict("unsure", "Only the critic has trained so far", details)
    changes = [after - before for before, after in pairwise(rewards)]
    drift = fmean(changes)
    error = math.sqrt(fmean((change - drift) ** 2 for change in changes) / span)  # of last - first
    guard = run.config.guard
    is_watched = "reward" in guard.signals and len(rewards) >= 2 * guard.window_steps
    if last - first > 2 * error:
        return Verdict("good", "Learning" + ", with no sign of collapse" * is_watched, details)
    if first - last > 2 * error:
        return Verdict("unsure", "Reward has fallen" + ", though too little for an alarm" * is_watched, details)
    if len(rewards) < 2 * guard.window_steps:
        return Verdict("unsure", "Too early to tell", details)
    return Verdict("unsure", "No gain beyond noise" + ", and no sign of collapse" * is_watched, details)


def _evaluations(run: Run) -> list[str]:
    lines = []
    for metric in sorted({name for row in run.rows for name in row if name.startswith("eval/")}):
        if metric.endswith("/reward"):
            scores = run.series(metric)
            first, *_, last = [*scores] * 2
            best, name = max(scores, key=scores.__getitem__), metric.removeprefix("eval/").removesuffix("/reward")
            course = (
                f"went from {scores[first]:.3g} to {scores[last]:.3g}" if last > first else f"is {scores[last]:.3g}"
            )
            peak = f"; its best was {scores[best]:.3g}, in step {best}" if scores[best] > scores[last] else ""
            lines.append(f"The score on {name} {course}{peak}.")
    return lines


def _account(alarm: Alarm, run: Run) -> str:
    text, checkpoint = f"Alarm in step {alarm.step}. {alarm}", run.folder.checkpoint_up_to(alarm.last_healthy_step)
    if checkpoint:
        pin = "pinned" if checkpoint in run.folder.pinned_checkpoints() else "not pinned"
        text += f" The last healthy checkpoint is {checkpoint.name} ({pin})."
    else:
        text += " No checkpoint is left from before that."
    folder = run.folder.alarm(alarm.step)
    if all(RunFolder(folder).rollouts(step).exists() for step in alarm.suspect_steps):
        text += f" The suspect batches are in alarms/{folder.name}."
    return text


def _cautions(run: Run) -> list[str]:
    lines, latest = [], [row for row in run.rows if "reward/mean" in row][-run.config.guard.window_steps :]
    if errors := sum(run.series("reward/errors").values()):
        lines.append(f"The reward or a tool failed for {errors:,.0f} responses.")
    if latest and (share := fmean(row["response/truncated_fraction"] for row in latest)) > 0.5:
        lines.append(f"{share:.0%} of the latest responses run into the length limit.")
    return lines


def _state(run: Run) -> str:
    steps, fork = run.config.run.steps, run.folder.read_fork()
    origin = f" It is a fork of {fork['checkpoint']}." if fork else ""
    if run.last_step >= steps:
        return f"Finished, at step {run.last_step}.{origin}"
    written = time.localtime((run.folder.metrics if run.rows else run.folder.config).stat().st_mtime)
    state = "Running" if run.folder.is_in_use() else "Not running"
    return f"{state}, at step {run.last_step} of {steps} since {time.strftime('%Y-%m-%d %H:%M', written)}.{origin}"
