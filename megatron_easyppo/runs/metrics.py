"""metrics.jsonl and TensorBoard, kept in step with the checkpoints."""

import json
import os

from torch.utils.tensorboard import SummaryWriter

from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.folder import RunFolder


class MetricsLog:
    def __init__(self, run: RunFolder, resumed_step: int) -> None:
        """Steps after `resumed_step` are about to run again, so their rows go; with no checkpoint, step 0's too."""
        first_new_step = resumed_step + 1 if resumed_step else 0
        self._path = run.metrics
        if self._path.exists():
            # Only a line that was cut off lacks its newline.
            lines = [line for line in self._path.read_bytes().splitlines(True) if line.endswith(b"\n") and line.strip()]
            try:
                kept = [line for line in lines if json.loads(line)["step"] < first_new_step]
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"{self._path} holds a line that is not a step's metrics: {error!r}") from None
            run.rewrite(self._path, b"".join(kept))
        self._board = SummaryWriter(run.tensorboard, purge_step=first_new_step)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        """Reaches the disk before the step's checkpoint does, so a checkpoint never lacks its row."""
        with self._path.open("a") as file:
            file.write(json.dumps({"step": step, **dict(sorted(metrics.items()))}) + "\n")
            file.flush()
            os.fsync(file.fileno())
        for name, value in metrics.items():
            self._board.add_scalar(name, value, step)
        self._board.flush()

    def close(self) -> None:
        self._board.close()
