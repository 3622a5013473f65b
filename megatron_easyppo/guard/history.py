"""A run's metrics by name, and how far their means may differ by chance."""

import math
from array import array
from collections import defaultdict

import numpy as np


class History:
    """Each metric's values by step. It holds only finite values, since one NaN would spoil every later mean."""

    def __init__(self) -> None:
        self._steps: dict[str, array[int]] = defaultdict(lambda: array("q"))
        self._values: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self.not_finite: dict[str, int] = {}  # for each metric that has been NaN or infinite, the first such step

    def add(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if math.isfinite(value):
                self._steps[name].append(step)
                self._values[name].append(value)
            else:
                self.not_finite.setdefault(name, step)

    def series(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps that have the metric, and its values."""
        return np.array(self._steps[name]), np.array(self._values[name])


def earlier_levels(values: np.ndarray, window: int) -> np.ndarray:
    """Return the moving averages over two windows, up to the latest window, indexed by their first step."""
    width = min(2 * window, len(values) - window)
    return np.convolve(values[:-window], np.ones(width) / width, "valid")


def step_noise(values: np.ndarray) -> float:
    """The standard deviation of one step's value. Differences of neighbours leave a trend out."""
    return math.sqrt(np.square(np.diff(values)).mean() / 2) if len(values) > 1 else 0


def standard_error(values: np.ndarray, window: int) -> float:
    """The standard error of the difference between the latest window's mean and one of the `earlier_levels`."""
    return step_noise(values[:-window]) * math.sqrt(1.5 / window)


def chance_gap(values: np.ndarray, window: int) -> float:
    """How far the latest window's mean may be from the most distant of the earlier levels by chance alone.

    The gap grows with the run's length, because the largest of n normal draws grows with the root of log n.
    A short run's noise is known only roughly, so the last factor widens the gap, as Student's t does.
    """
    steps = len(values)
    return max(4, 2 * math.sqrt(math.log(steps))) * standard_error(values, window) * (1 + 4 / (steps - window))
