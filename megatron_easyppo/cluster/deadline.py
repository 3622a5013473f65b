"""When a job has to stop: on a shutdown request, or when another step and a save would exceed its time limit."""

import time
from collections.abc import Callable

from megatron_easyppo.errors import Stopped
from megatron_easyppo.progress import Stopwatch

# A step may take longer than any before it, as responses grow.
_MARGIN = 1.25
_SHUTDOWN_SECONDS = 30


class Deadline:
    """Raises `Stopped` when the job has to end. Only rank 0 consults it, and the other ranks follow its decision."""

    def __init__(self, moment: float | None, stop_is_requested: Callable[[], bool]) -> None:
        self._moment = moment
        self._stop_is_requested = stop_is_requested
        # The longest time that each phase has taken so far, in seconds.
        self._sampling = self._updating = self._evaluating = self._saving = 0.0

    def record_step(self, watch: Stopwatch, actor_trained: bool) -> None:
        sampling, evaluating = watch.seconds("rollout"), watch.seconds("eval")
        updating = watch.elapsed() - sampling - evaluating
        if not actor_trained:  # allow for the actor's first update, with its reference pass and sync
            updating += 2 * watch.seconds("critic")
        self._sampling = max(self._sampling, sampling)
        self._updating = max(self._updating, updating)
        self._evaluating = max(self._evaluating, evaluating)

    def record_save(self, seconds: float) -> None:
        self._saving = max(self._saving, seconds)

    def require_time_for_a_step(self, evaluates: bool) -> None:
        self._require(self._sampling + self._updating + (self._evaluating if evaluates else 0))

    def require_time_for_the_updates(self) -> None:
        """Called while episodes are being sampled, when only the step's updates and a save are still to come."""
        self._require(self._updating)

    def _require(self, seconds: float) -> None:
        if self._stop_is_requested():
            raise Stopped("stopped on request")
        # Allow for two saves, because one may still be running when the last is due.
        needed = _MARGIN * (seconds + 2 * self._saving) + _SHUTDOWN_SECONDS
        if self._moment is not None and (left := self._moment - time.time()) < needed:
            raise Stopped(f"stopped {left:.0f} s before the time limit, as going on could take {needed:.0f} s")
