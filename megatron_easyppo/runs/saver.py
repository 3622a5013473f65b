"""When a job saves: on its schedule, and whenever it has to end."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from megatron_easyppo.cluster.world import World
from megatron_easyppo.config.sections import RunConfig
from megatron_easyppo.errors import RunError
from megatron_easyppo.progress import showing
from megatron_easyppo.runs.checkpoints import Checkpoints, Progress, Saveable
from megatron_easyppo.runs.length import RunLength, is_due

log = logging.getLogger(__name__)


class Saver:
    """Decides when to save a checkpoint. Every rank must call every method."""

    def __init__(
        self,
        config: RunConfig,
        length: RunLength,
        world: World,
        checkpoints: Checkpoints,
        parts: Mapping[str, Saveable],
        last_calm_step: Callable[[], int | None],
        has_deadline: bool,
    ) -> None:
        self._config = config
        self._length = length
        self._world = world
        self._checkpoints = checkpoints
        self._parts = parts
        self._last_calm_step = last_calm_step
        self._has_deadline = has_deadline
        self._saved_at = time.monotonic()

    def save_if_due(self, progress: Progress, may_be_the_best: bool = False) -> None:
        """Save the step if it is due. A step `may_be_the_best` if it has a trained actor and an evaluation."""
        config, step, is_last = self._config, progress.step, self._length.is_over(progress)
        self._checkpoints.poll()  # so that a failed save ends the job now
        # A job with a time limit has to know how long a save takes.
        to_measure = self._world.from_leader(lambda: self._has_deadline and not self._checkpoints.longest_save_seconds)

        def has_another_reason() -> bool:
            is_the_best = may_be_the_best and config.keep_best and self._checkpoints.would_be_the_best(step)
            return is_the_best or self._is_due_by_the_clock()

        is_scheduled = is_due(config.save_every, step) or is_due(config.export_every, step)
        if to_measure or is_last or is_scheduled or self._world.from_leader(has_another_reason):
            self._save(progress, wait=to_measure or is_last)
        if is_last:
            with showing("exporting"):
                self._checkpoints.finish_exports(self._last_calm_step())

    @contextmanager
    def saving_on_failure(self, progress: Progress) -> Iterator[None]:
        """If an error or a shutdown request ends the block, save the models as the checkpoint of `progress`.

        Nothing is saved if an optimizer has changed a model meanwhile, or if some rank is lost or has not failed.
        """
        counters = self._counters()
        try:
            yield
        except Exception as error:
            if not (progress.step and self._counters() == counters and self._world.all_have_failed()):
                raise
            try:
                self._save(progress, wait=True)
            except RunError:
                raise  # such as a full disk, which the user has to mend first
            except Exception:
                log.exception("step %d could not be saved", progress.step)
                raise error from None
            if isinstance(error, RunError):
                raise type(error)(f"{error}\n{self._how_to_resume(progress)}") from None
            log.info(self._how_to_resume(progress))
            raise

    def _is_due_by_the_clock(self) -> bool:
        minutes = self._config.save_every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def _counters(self) -> list[dict[str, int]]:
        return [part.counters for part in self._parts.values()]

    def _how_to_resume(self, progress: Progress) -> str:
        if self._length.is_over(progress):
            return "The last step is saved, and `megatron-easyppo eval` can score it"
        return f"Step {progress.step} is saved, and the same command resumes the run from there"

    def _save(self, progress: Progress, wait: bool) -> None:
        with showing("saving"):
            if progress.step > self._checkpoints.latest.step:
                self._checkpoints.save(progress, self._parts, self._last_calm_step())
                self._saved_at = time.monotonic()
            if wait:
                self._checkpoints.finish()
