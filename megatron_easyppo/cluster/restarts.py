"""Whether a job that has failed should be started again.

The batch script restarts the job if the restart file has changed while the job ran. The file is written as the job
starts, and removed unless the job ends in a fault, so a launcher that was killed is restarted too. The file counts the
restarts since the last new checkpoint.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megatron_easyppo.errors import Fault, RunError, writing


@contextmanager
def restarting_after_faults(path: Path | None, limit: int, saved_step: Callable[[], int]) -> Iterator[None]:
    """Keep the restart file at `path` while the head's launcher runs. `limit` is run.max_restarts."""
    if not (path and limit):
        if path:
            path.unlink(missing_ok=True)
        yield
        return
    gives_up = (
        f"the job has started again {limit} time(s) without saving a new checkpoint (run.max_restarts), so it ends"
    )
    try:
        if (restarts := _next_restart_count(path, saved_step())) > limit:
            raise RunError(gives_up)
        with writing(str(path)):
            path.write_text(json.dumps({"step": saved_step(), "restarts": restarts}))
        yield
    except Fault as fault:
        if _next_restart_count(path, saved_step()) <= limit:
            raise
        path.unlink(missing_ok=True)
        raise RunError(f"{fault}\n{gives_up.capitalize()}") from None
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    path.unlink(missing_ok=True)


def _next_restart_count(path: Path, step: int) -> int:
    """Return the number of restarts since the last new checkpoint, counting a start from `step` now."""
    with suppress(FileNotFoundError, ValueError):
        last = json.loads(path.read_bytes())
        return last["restarts"] + 1 if last["step"] == step else 1
    return 0
