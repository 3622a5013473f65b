"""Where things are in a run folder, and who may write to it."""

import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from megatron_easyppo.config import Config, dump_config
from megatron_easyppo.config.secrets import without_secrets
from megatron_easyppo.errors import Collapsed, Stopped, UserError
from megatron_easyppo.runs.lock import hold, is_held

_SHOWN_CHARACTERS = 2000  # from each end of a long text


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.fork = path / "fork.json"
        self.metrics = path / "metrics.jsonl"
        self.evaluation = path / "eval.json"
        self.evaluations = path / "evals"
        self.ending = path / "ending.json"
        self.exports = path / "exports"
        self.checkpoints = path / "checkpoints"
        self.last_save = path / "last_save.json"
        self.lease = path / ".lease"
        self.draft = path / ".mtp_head"  # the draft model for speculative decoding, while a job runs
        self.tensorboard = path / "tensorboard"
        self.logs = path / "logs"

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank_{rank}.log"

    def server_log(self, index: int, part: int = 0) -> Path:
        """Return the path of a vLLM server's log. A server that spans nodes has a part, with its own log, on each."""
        return self.logs / (f"vllm_{index}_part_{part}.log" if part else f"vllm_{index}.log")

    def episodes_log(self, node: int) -> Path:
        return self.logs / f"episodes_{node}.log" if node else self.rank_log(0)

    def rollouts(self, step: int) -> Path:
        return self.path / "rollouts" / f"step_{step:06}.jsonl"

    def recent_batch(self, step: int) -> Path:
        return self.path / "recent" / f"step_{step:06}.pickle"

    def samples(self, step: int) -> Path:
        return self.path / "samples" / f"step_{step:06}.jsonl"

    def probe(self, step: int) -> Path:
        return self.path / "probes" / f"step_{step:06}.jsonl"

    def inspection(self, step: int) -> Path:
        return self.path / "values" / f"step_{step:06}.jsonl"

    def export(self, step: int) -> Path:
        return self.exports / f"step_{step:06}"

    def alarm(self, step: int) -> Path:
        return self.path / "alarms" / f"step_{step:06}"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step_{step:06}"

    def complete_checkpoints(self) -> list[Path]:
        """Return the checkpoints that have been written in full, oldest first."""
        paths = [path for path in self.checkpoints.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
        return sorted(paths, key=step_of)

    def checkpoint_up_to(self, step: int) -> Path | None:
        return next((path for path in self.complete_checkpoints()[::-1] if step_of(path) <= step), None)

    def pinned_checkpoints(self) -> list[Path]:
        names = (_read_record(path).get("checkpoint") for path in self.path.glob("alarms/*/alarm.json"))
        return [self.checkpoints / name for name in names if name]

    def read_fork(self) -> dict[str, Any]:
        return _read_record(self.fork)

    def read_ending(self) -> dict[str, Any]:
        """Return the record of why the latest job ended early. It is empty if that job did not, or left no record."""
        return _read_record(self.ending)

    def begin_job(self) -> None:
        """Write an empty `ending.json`, which says that the job has passed its checks and has not yet ended."""
        self.rewrite(self.ending, b"{}\n")

    @contextmanager
    def recording_the_ending(self) -> Iterator[None]:
        """Record the error that ends a job, for the report. A resume that is refused leaves the record as it was."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            is_a_failure = not isinstance(error, Stopped | Collapsed | KeyboardInterrupt)
            record = {"failed": is_a_failure, "message": without_secrets(str(error)) or type(error).__name__}
            with suppress(OSError, UserError):  # a full disk may be the very error
                has_begun = self.ending.exists() and not self.read_ending()
                if has_begun or not (isinstance(error, UserError) and self.config.exists()):
                    self.ending.write_text(json_line(record))
            raise
        self.ending.unlink(missing_ok=True)

    def read_metrics(self) -> list[dict[str, float]]:
        rows = read_lines(self.metrics)
        if not all(isinstance(row.get("step"), int) for row in rows):
            raise UserError(
                f"{self.metrics} holds a line that is not a step's metrics: every line needs an integer `step`"
            )
        return rows

    def is_in_use(self) -> bool:
        return is_held(self.lease)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and keep other jobs out of it. A new folder that nothing was put in is removed again."""
        is_new = not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"run.dir: cannot write to {self.path}: {error.strerror}") from None
        try:
            with hold(self.lease):
                yield
        except UserError:
            if is_new:
                with suppress(OSError):  # rmdir raises this unless the folder is empty
                    self.path.rmdir()
            raise

    def write_config(self, config: Config) -> None:
        self.rewrite(self.config, dump_config(config).encode())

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


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step_"))


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Read a JSON Lines file, or return an empty list if there is no file.

    A last line without its newline is skipped, since it is still being written or was cut off.
    """
    lines = []
    for number, text in enumerate(path.read_bytes().splitlines(True) if path.exists() else (), 1):
        if text.endswith(b"\n") and text.strip():
            lines.append(_parse_object(text, f"{path}, line {number},"))
    return lines


def write_lines(path: Path, lines: Iterable[dict[str, Any]]) -> None:
    path.parent.mkdir(exist_ok=True)
    with (draft := path.with_suffix(".partial")).open("w") as file:
        file.writelines(map(json_line, lines))
    draft.replace(path)


def json_line(line: dict[str, Any]) -> str:
    return json.dumps(line, default=lambda array: array.tolist()) + "\n"


def abridged(text: str, shown: int = _SHOWN_CHARACTERS) -> str:
    """Shorten a long text to `shown` characters from each end."""
    left_out = len(text) - 2 * shown
    if left_out < 100:
        return text
    return f"{text[:shown]}\n[... {left_out:,} characters ...]\n{text[-shown:]}"


def _read_record(path: Path) -> dict[str, Any]:
    return _parse_object(path.read_bytes(), str(path)) if path.exists() else {}


def _parse_object(text: bytes, place: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    raise UserError(f"{place} is damaged: it is not a JSON object")


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
