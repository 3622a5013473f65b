"""Where things are in a run folder, and who may write to it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_easyppo.config import Config, dump_config
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.lock import hold


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.evaluation = path / "eval.json"
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"
        self.logs = path / "logs"

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank_{rank}.log"

    def server_log(self, index: int) -> Path:
        return self.logs / f"vllm_{index}.log"

    def problem_results(self, name: str) -> Path:
        return self.path / "eval" / f"{name}.jsonl"

    def rollouts(self, step: int) -> Path:
        return self.path / "rollouts" / f"step_{step:06}.jsonl"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and keep other jobs out of it. A new folder that nothing was put in is removed again."""
        is_new, lock = not self.path.exists(), self.path / ".lock"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = lock.open("a")
        except OSError as error:
            raise UserError(f"run.dir: cannot write to {self.path}: {error.strerror}") from None
        try:
            with file, hold(file, f"run.dir: another job is running in {self.path}"):
                yield
        except UserError:
            if is_new and list(self.path.iterdir()) == [lock] and not lock.read_text():
                lock.unlink()
                self.path.rmdir()
            raise

    def write_config(self, config: Config) -> None:
        self.rewrite(self.path / "config.yaml", dump_config(config).encode())

    def rewrite(self, path: Path, content: bytes) -> None:
        """Replace a file atomically. What it held before is kept among the logs."""
        if path.exists():
            if (previous := path.read_bytes()) == content:
                return
            (self.logs / f"{path.stem}_before_{time.strftime('%Y%m%d_%H%M%S')}{path.suffix}").write_bytes(previous)
        draft = path.with_suffix(".partial")
        draft.write_bytes(content)
        flush_to_disk(draft)
        draft.replace(path)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
