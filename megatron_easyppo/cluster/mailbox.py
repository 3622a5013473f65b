"""What a launcher and the ranks on its node tell each other, as files in a folder that is private to them."""

import os
import pickle
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from megatron_easyppo.errors import RunError


@dataclass(frozen=True)
class Mailbox:
    folder: Path

    def request_stop(self) -> None:
        (self.folder / "stop").touch()

    def stop_is_requested(self) -> bool:
        return (self.folder / "stop").exists()

    def announce_training(self) -> None:
        """Record that training has begun. There may now be a step to save, so the ranks handle a shutdown request."""
        (self.folder / "training").touch()

    def is_training(self) -> bool:
        return (self.folder / "training").exists()

    def heartbeat(self, rank: int) -> None:
        (self.folder / f"heartbeat_{rank}").touch()

    def last_heartbeat(self, rank: int) -> float | None:
        with suppress(FileNotFoundError):
            return (self.folder / f"heartbeat_{rank}").stat().st_mtime
        return None

    def report(self, error: RunError) -> None:
        """Report a rank's error. Only the first report is kept, since later errors may be its consequences."""
        draft = self.folder / f"report_{os.getpid()}"
        draft.write_bytes(pickle.dumps((time.time(), error)))
        with suppress(FileExistsError):
            (self.folder / "report").hardlink_to(draft)

    def first_report(self) -> tuple[float, RunError] | None:
        path = self.folder / "report"
        return pickle.loads(path.read_bytes()) if path.exists() else None
