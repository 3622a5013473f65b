"""Exports of the actor as Hugging Face folders, which a thread of rank 0 makes from checkpoints during training."""

import logging
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from megatron_easyppo.errors import RunError
from megatron_easyppo.runs.folder import RunFolder, step_of
from megatron_easyppo.weights.convert import convert
from megatron_easyppo.weights.folder import ModelFolder

log = logging.getLogger(__name__)


class Exports:
    """Exports the checkpoints of every `every`th step.

    The pending exports are found from the run folder, so a job also makes those that an earlier job left undone.
    """

    def __init__(self, run: RunFolder, every: int) -> None:
        self._run = run
        self._every = every
        self._thread = ThreadPoolExecutor(1)
        self._error: Exception | None = None  # of the latest attempt

    def begin(self, resumed_step: int) -> None:
        for leftover in self._run.exports.glob(".step_*"):
            shutil.rmtree(leftover, ignore_errors=True)
        for path in self._run.exports.glob(f"step_{'[0-9]' * 6}"):
            if step_of(path) > resumed_step:  # the run has been rolled back, and will have other weights in that step
                path.rename(path.with_name(f"{path.name}_before_{time.strftime('%Y%m%d_%H%M%S')}"))
        self.start_pending()

    def pending(self) -> list[Path]:
        """Return the checkpoints that are still to be exported, and so must not be deleted."""
        due = (path for path in self._run.complete_checkpoints() if self._every and step_of(path) % self._every == 0)
        return [path for path in due if not self._run.export(step_of(path)).exists()]

    def start_pending(self) -> None:
        """Start the pending exports in the background thread."""
        if self._every:
            self._thread.submit(lambda: self._export(self.pending()))

    def finish(self, last_step: int) -> None:
        """Make the pending exports and that of the run's last step, and wait for them."""
        if self._every:
            self._thread.submit(lambda: self._export([*self.pending(), self._run.checkpoint(last_step)])).result()
            if self._error:
                raise RunError(f"the last step is saved, but an export failed: {self._error}")

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _export(self, checkpoints: list[Path]) -> None:
        self._error = None
        for checkpoint in checkpoints:
            if (destination := self._run.export(step_of(checkpoint))).exists():
                continue
            try:
                convert(ModelFolder(checkpoint), destination)
                log.info("exported step %d to %s", step_of(checkpoint), destination)
            except Exception as error:  # training matters more, and the checkpoint stays for another try
                self._error = error
                log.warning("%s could not be exported, and is kept until it can be: %s", checkpoint, error)
