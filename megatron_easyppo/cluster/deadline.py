"""Whether there is time to go on, judged by this job's own steps and saves."""

import time
from collections.abc import Callable

from megatron_easyppo.errors import Collapsed, RunError, Stopped

# A step may take longer than any before it, as responses grow.
_MARGIN = 1.25
_SHUTDOWN_SECONDS = 30


class Pace:
    """Rank 0's decides for all. Once a check has raised, they all will."""

    def __init__(self, deadline: float | None, stop_is_requested: Callable[[], bool]) -> None:
        self.deadline, self._stop_is_requested = deadline, stop_is_requested
        # The longest so far, in seconds.
        self._sampling = self._updating = self._evaluating = self.saving = 0.0
        self.ending: RunError | None = None

    def observe(self, metrics: dict[str, float]) -> None:
        sampling, evaluating = metrics["time/rollout"], metrics.get("time/eval", 0.0)
        updating = metrics["time/step"] - sampling - evaluating
        if "actor/loss" not in metrics:  # allow for the actor's first update, with its reference pass and sync
            updating += 2 * metrics.get("time/critic", 0.0)
        self._sampling, self._updating = max(self._sampling, sampling), max(self._updating, updating)
        self._evaluating = max(self._evaluating, evaluating)

    def halt(self, reason: RunError) -> None:
        """The first reason stands, but for the guard's: after any other, a requeued job would train on."""
        if not self.ending or isinstance(reason, Collapsed):
            self.ending = reason

    def check_before_step(self, evaluates: bool) -> None:
        self._require(self._sampling + self._updating + evaluates * self._evaluating)

    def check_while_sampling(self) -> None:
        self._require(self._updating)

    def _require(self, seconds: float) -> None:
        # Two saves, as one may be under way when the last is due.
        needed = _MARGIN * (seconds + 2 * self.saving) + _SHUTDOWN_SECONDS
        if self._stop_is_requested():
            self.halt(Stopped("stopped on request"))
        elif self.deadline is not None and (left := self.deadline - time.time()) < needed:
            self.halt(Stopped(f"stopped {left:.0f} s before the time limit, as going on could take {needed:.0f} s"))
        if self.ending:
            raise self.ending
