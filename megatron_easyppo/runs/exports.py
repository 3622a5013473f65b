"""Hugging Face folders of the actor, which a thread of rank 0 makes from checkpoints while the run trains on."""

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
    """What is owed follows from the folder, so a job also makes the exports that an earlier one was ended before."""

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
        self.catch_up()

    def owed(self) -> list[Path]:
        """The checkpoints that are still to be exported, and so must not be deleted."""
        due = (path for path in self._run.complete_checkpoints() if self._every and step_of(path) % self._every == 0)
        return [path for path in due if not self._run.export(step_of(path)).exists()]

    def catch_up(self) -> None:
        """Returns at once."""
        if self._every:
            self._thread.submit(lambda: self._export(self.owed()))

    def finish(self, last_step: int) -> None:
        """Wait for all that is owed, and for the run's last step."""
        if self._every:
            self._thread.submit(lambda: self._export([*self.owed(), self._run.checkpoint(last_step)])).result()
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
