"""How a run is going, in plain words. It is called healthy only if nothing at all speaks against it."""

import textwrap
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from megatron_easyppo.commands.report import trends
from megatron_easyppo.commands.report.runs import Run
from megatron_easyppo.guard.alarms import Alarm
from megatron_easyppo.guard.way_back import fork_command
from megatron_easyppo.runs.best import best_scores, better_than
from megatron_easyppo.runs.folder import RunFolder, abridged, step_of

Tone = Literal["good", "unsure", "bad"]
_HEADLINE_ERROR_CHARACTERS = 200
_NAMED_METRICS = 3


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    details: list[str] = field(default_factory=list)
    error: str = ""  # the whole message of what ended the run
    way_back: str = ""  # the command that forks the run from before its collapse


def judge(run: Run) -> Verdict:
    findings = [*_ending(run), *_alarms(run), *_values_that_are_not_finite(run), *_falls(run)]
    trend = _trend(run, is_alone=not findings)
    tone: Tone = "bad" if any(found.tone == "bad" for found in findings) else "unsure" if findings else trend.tone
    headlines = [found.headline for found in findings] + [trend.headline] * (tone != "bad")
    details = [line for found in (*findings, trend) for line in found.details]
    details += [*_scores(run), *_best_checkpoint(run), *_cautions(run), _state(run)]
    error, way_back = "".join(found.error for found in findings), "".join(found.way_back for found in findings)
    return Verdict(tone, ". ".join(headlines), details, error, way_back)


def judge_unreadable_run(folder: RunFolder, error: Exception) -> Verdict:
    what = "Failed before its first step" if folder.ending.exists() and not folder.config.exists() else "Cannot be read"
    return Verdict("bad", f"{what}: {_in_one_line(str(error))}", error=abridged(str(error)))


def _in_one_line(message: str) -> str:
    """Shorten an error to its cause, which is the last line of a traceback and the first line of other messages."""
    lines = message.strip().splitlines() or [""]
    cause = [line for line in lines if not line.startswith(" ")][-1] if "Traceback (most" in message else lines[0]
    return textwrap.shorten(cause, _HEADLINE_ERROR_CHARACTERS, placeholder=" ...").rstrip(".")


def _ending(run: Run) -> Iterator[Verdict]:
    if run.folder.is_in_use():
        return
    ending, place = run.folder.read_ending(), f"step {run.last_step} of {run.config.run.steps}"
    message = str(ending.get("message", ""))
    if ending.get("failed"):
        yield Verdict("bad", f"Failed after {place}: {_in_one_line(message)}", error=abridged(message))
    elif ending and not run.is_finished:
        yield Verdict("unsure", f"Stopped after {place}", error=abridged(message))
    elif not run.is_finished:
        hint = f"The job may have been killed, or have run out of memory. Its logs are in {run.folder.logs}."
        yield Verdict("unsure", f"Ended after {place}, with no reason recorded", [hint])


def _alarms(run: Run) -> Iterator[Verdict]:
    if not (alarms := run.detector.alarms):
        return
    descriptions = [_describe_alarm(alarm, run) for alarm in alarms]
    checkpoint = run.folder.checkpoint_up_to(alarms[-1].last_healthy_step)
    way_back = fork_command(run.folder, checkpoint) if checkpoint and not run.config.run.replay else ""
    if ongoing := run.detector.ongoing:
        kind = "Collapsed" if "reward" in ongoing else "In danger"
        yield Verdict("bad", f"{kind}, from step {alarms[-1].movements[0].onset}", descriptions, way_back=way_back)
    else:
        yield Verdict("unsure", f"Calm again after an alarm in step {alarms[-1].step}", descriptions, way_back=way_back)


def _values_that_are_not_finite(run: Run) -> Iterator[Verdict]:
    if not (first_steps := run.detector.not_finite):
        return
    named = [f"{metric} in step {step}" for metric, step in first_steps.items()]
    others = f", and {len(named) - _NAMED_METRICS} more" if named[_NAMED_METRICS:] else ""
    lasts = any(metric in run.rows[-1] and run.last_step not in run.series(metric) for metric in first_steps)
    detail = f"These metrics were first NaN or infinite in the steps given: {', '.join(named)}."
    headline = f"NaN or infinite: {', '.join(named[:_NAMED_METRICS])}{others}"
    yield Verdict("bad" if lasts else "unsure", headline, [detail] if others else [])


def _falls(run: Run) -> Iterator[Verdict]:
    """Report falls in evaluation scores and in each data source's reward, which the guard does not watch.

    Only the largest fall goes into the headline.
    """
    watched = {f"The score on {name}": trend for name, trend in trends.evaluations(run).items()}
    watched |= {f"The reward on {name}": trend for name, trend in trends.sources(run).items()}
    fallen = {name: trend for name, trend in watched.items() if trend.has_fallen(len(watched))}
    if fallen:
        worst, *others = sorted(fallen, key=lambda name: fallen[name].levels[-1] - fallen[name].levels.max())
        best, last = fallen[worst].levels.max(), fallen[worst].levels[-1]
        tone: Tone = "bad" if best - last > (best - run.config.task.reward_range[0]) / 4 else "unsure"
        yield Verdict(tone, f"{worst} fell {fallen[worst].fall}", [f"{n} fell {fallen[n].fall}." for n in others])


def _trend(run: Run, is_alone: bool) -> Verdict:
    """Judge the training reward's trend. Only if it `is_alone` in the headline may it speak for the whole run."""
    if not (reward := trends.Trend.of_training(run, "reward/mean")):
        return Verdict("unsure", "Too early to tell")
    first, last = reward.levels[[0, -1]]
    details = [f"Reward went from {first:.3g} to {last:.3g} (means of {reward.span} steps)."]
    guard, (lowest, highest) = run.config.guard, run.config.task.reward_range
    is_long_enough = len(run.series("reward/mean")) >= 2 * guard.window_steps
    no_collapse = ", with no sign of collapse" * (is_alone and is_long_enough and "reward" in guard.signals)

    if run.last_step <= run.config.critic_only_steps:
        return Verdict("unsure", "Only the critic has trained so far", details)
    if reward.has_fallen():
        return Verdict("unsure", f"Reward has slid {reward.fall}", details)
    if not reward.has_risen:
        return Verdict("unsure", "No gain in reward beyond noise" if is_long_enough else "Too early to tell", details)
    doubtful = {f"the score on {name}": own for name, own in trends.evaluations(run).items() if "/" not in name}
    for name, trend in (doubtful | {"it": reward}).items():
        if trend.may_have_fallen and is_alone:
            return Verdict("unsure", f"Reward has risen, but {name} may be falling, {trend.fall}", details)
    # An evaluation can speak against the reward only if it is precise enough to show a gain of that size.
    scored = trends.evaluations(run).values()
    if scored and all(
        len(own.levels) > 1 and own.steps[-1] > run.last_step / 2 and own.gain < own.standard_error < reward.gain / 4
        for own in scored
    ):
        return Verdict("unsure", "Reward has risen, but no evaluation score has", details)
    if last > highest - (highest - lowest) / 20:
        return Verdict("good", f"Reward has risen to the top of its range{no_collapse}", details)
    if since := trends.plateau_start(run):
        return Verdict("unsure", f"Reward rose, but has been flat at {last:.2g} since step {since}", details)
    return Verdict("good", f"Learning{no_collapse}" if is_alone else "Reward has risen", details)


def _scores(run: Run) -> Iterator[str]:
    for name, trend in trends.evaluations(run).items():
        if "/" not in name:  # a whole file
            first, last = trend.levels[[0, -1]]
            change = f"went from {first:.3g} to {last:.3g}" if len(trend.levels) > 1 else f"is {last:.3g}"
            yield f"The score on {name} {change}."


def _best_checkpoint(run: Run) -> Iterator[str]:
    saved = best_scores(run.rows, set(map(step_of, run.folder.complete_checkpoints())))
    for best in saved[-1:]:
        name, caveat = run.folder.checkpoint(best.step).name, better_than(best, run.rows)
        which = "Of the checkpoints that have a score, the best" if caveat else "The best checkpoint"
        yield f"{which} is {name}, with a score of {best.value:.3g}. {caveat}".strip()


def _describe_alarm(alarm: Alarm, run: Run) -> str:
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


def _cautions(run: Run) -> Iterator[str]:
    if errors := sum(run.series("reward/errors").values()):
        yield f"The reward or a tool failed for {errors:,.0f} responses."
    latest = list(run.series("response/truncated_fraction").values())[-run.config.guard.window_steps :]
    if latest and (share := fmean(latest)) > 0.5:
        yield f"{share:.0%} of the latest responses run into the length limit."


def _state(run: Run) -> str:
    fork = run.folder.read_fork()
    origin = f" It is a fork of {fork.get('checkpoint')}." if fork else ""
    if run.is_finished:
        return f"Finished, at step {run.last_step}.{origin}"
    written = time.localtime((run.folder.metrics if run.rows else run.folder.config).stat().st_mtime)
    state, since = "Running" if run.folder.is_in_use() else "Not running", time.strftime("%Y-%m-%d %H:%M", written)
    return f"{state}, at step {run.last_step} of {run.config.run.steps} since {since}.{origin}"
