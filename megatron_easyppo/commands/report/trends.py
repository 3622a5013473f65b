"""What a run's rewards and evaluation scores have done, as far as it can be told from their noise."""

import math
import re
from dataclasses import dataclass
from typing import Self

import numpy as np

from megatron_easyppo.commands.report.runs import Run
from megatron_easyppo.guard.history import step_noise
from megatron_easyppo.runs.best import comparable_since

LEAST_STEPS = 6
_LEAST_PLATEAU_STEPS = 50
# These three are shares of the reward range.
_LEAST_FALL, _LEAST_GAIN = 0.03, 0.01
_UNLOGGED_STANDARD_ERROR = 0.05  # that of about 100 problems


@dataclass(frozen=True)
class Trend:
    """A metric's levels over a run. A level is one evaluation, or the mean of a stretch of training steps."""

    steps: np.ndarray  # the last step of each level
    levels: np.ndarray
    standard_error: float  # of one level
    reward_range: float
    span: int = 1

    @classmethod
    def of_training(cls, run: Run, metric: str) -> Self | None:
        if len(series := run.series(metric)) < LEAST_STEPS:
            return None
        steps, values = np.array(list(series)), np.array(list(series.values()))
        span = max(min(10, len(values) // 3), len(values) // 20)
        levels = np.convolve(values, np.ones(span) / span, "valid")
        return cls(steps[span - 1 :], levels, _noise(values) / math.sqrt(span), _reward_range_width(run), span)

    @classmethod
    def of_evaluation(cls, run: Run, metric: str) -> Self | None:
        since = comparable_since(run.rows[-1])
        if not (scores := {step: score for step, score in run.series(metric).items() if step >= since}):
            return None
        errors = run.series(metric.removesuffix("reward") + "standard_error")
        compared = (max(scores, key=scores.__getitem__), max(scores))
        error = max(errors.get(step, _UNLOGGED_STANDARD_ERROR * _reward_range_width(run)) for step in compared)
        return cls(np.array(list(scores)), np.array(list(scores.values())), error, _reward_range_width(run))

    @property
    def gain(self) -> float:
        return float(self.levels[-1] - self.levels[0])

    @property
    def has_risen(self) -> bool:
        return self.gain > max(2 * math.sqrt(2) * self.standard_error, _LEAST_GAIN * self.reward_range)

    def has_fallen(self, trends_examined: int = 1) -> bool:
        """Whether the last level is significantly below the best.

        The threshold grows with the number of levels and of trends, because the best of many noisy levels is biased
        upwards.
        """
        luck = 2.5 + math.sqrt(2 * math.log(len(self.levels) * trends_examined))
        return self.levels.max() - self.levels[-1] > max(luck * self.standard_error, _LEAST_FALL * self.reward_range)

    @property
    def may_have_fallen(self) -> bool:
        """Whether a fall is too likely for the run to be called healthy, though noise could still explain it."""
        return self.levels.max() - self.levels[-1] > max(3.5 * self.standard_error, _LEAST_FALL * self.reward_range)

    @property
    def fall(self) -> str:
        return f"from {self.levels.max():.3g} in step {self.steps[self.levels.argmax()]} to {self.levels[-1]:.3g}"


def plateau_start(run: Run) -> int | None:
    """The step since which the reward has gained nothing, if that is at least a quarter of the run.

    Over a short stretch no gain can be told from noise. So the stretch must also be long enough to rule out a third
    of the run's average pace.
    """
    series = run.series("reward/mean")
    steps, rewards = np.array(list(series)), np.array(list(series.values()))
    pace, noise = np.polyfit(steps, rewards, 1)[0], _noise(rewards)
    latest = len(steps) - max(_LEAST_PLATEAU_STEPS, len(steps) // 4)
    for start in range(0, latest + 1, max(1, len(steps) // 300)):
        slope = np.polyfit(own := steps[start:], rewards[start:], 1)[0]
        margin = 2 * noise / (own.std() * math.sqrt(len(own)))
        if slope < max(margin, _LEAST_GAIN * _reward_range_width(run) / len(own)) and slope + margin < pace / 3:
            return int(own[0])
    return None


def evaluations(run: Run) -> dict[str, Trend]:
    """Return the trend of each evaluation file's score, and under FILE/SOURCE that of each of its data sources."""
    metrics = (match for name in run.metrics if (match := re.fullmatch("eval/(.+)/reward", name)))
    return {match[1]: trend for match in metrics if (trend := Trend.of_evaluation(run, match[0]))}


def sources(run: Run) -> dict[str, Trend]:
    metrics = (match for name in run.metrics if (match := re.fullmatch("source/(.+)/reward", name)))
    return {match[1]: trend for match in metrics if (trend := Trend.of_training(run, match[0]))}


def _noise(values: np.ndarray) -> float:
    """Return the standard deviation of one step's value without any linear trend, which matters in a short run."""
    return step_noise(values - np.linspace(values[0], values[-1], len(values)))


def _reward_range_width(run: Run) -> float:
    lowest, highest = run.config.task.reward_range
    return highest - lowest
