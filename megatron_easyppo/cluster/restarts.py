"""Whether a job that has failed should be started again.

A file says so, if it has changed while the job ran. It is written as the job starts, and removed for every end but a
fault, so that it also speaks for a launcher that was killed. It counts the starts that have saved nothing new.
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
        if (restarts := _restarts_with_another(path, saved_step())) > limit:
            raise RunError(gives_up)
        with writing(str(path)):
            path.write_text(json.dumps({"step": saved_step(), "restarts": restarts}))
        yield
    except Fault as fault:
        if _restarts_with_another(path, saved_step()) <= limit:
            raise
        path.unlink(missing_ok=True)
        raise RunError(f"{fault}\n{gives_up.capitalize()}") from None
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    path.unlink(missing_ok=True)


def _restarts_with_another(path: Path, step: int) -> int:
    """How many there will have been since the last new checkpoint, if the job now starts from `step`."""
    with suppress(FileNotFoundError, ValueError):
        last = json.loads(path.read_bytes())
        return last["restarts"] + 1 if last["step"] == step else 1
    return 0
