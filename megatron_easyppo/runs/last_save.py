"""The last step that a run has saved. It is recorded outside `checkpoints/`, so that losing that folder is noticed."""

import shlex
from pathlib import Path

import yaml

from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.folder import RunFolder, read_lines, step_of, write_lines

# A checkpoint's folder with this suffix says that the user has given up that step's checkpoint.
DISCARDED = ".discarded"


def record_last_save(run: RunFolder, step: int) -> None:
    """Record the step of the run's latest checkpoint. Step 0 means that the run has saved nothing yet."""
    write_lines(run.last_save, [{"step": step}])


def require_last_save(run: RunFolder) -> None:
    """Refuse a run that has lost its latest checkpoint.

    A job runs every step after the latest checkpoint again, and would overwrite the results of saved steps.
    """
    checkpoints = run.complete_checkpoints()
    latest = step_of(checkpoints[-1]) if checkpoints else 0
    logged = int(max((row["step"] for row in run.read_metrics()), default=0))
    if logged <= latest:
        return
    record = read_lines(run.last_save)
    saved = record[0]["step"] if record else _last_scheduled_save(run, logged)
    discarded = run.checkpoint(saved).with_suffix(DISCARDED)
    if saved <= latest or discarded.exists():
        return
    going_back = f"go back to step {latest}" if latest else "start again"
    raise UserError(
        f"the run in {run.path} has metrics up to step {logged}, but has lost its checkpoint of step {saved}. "
        f"Restore {run.checkpoint(saved)}, or change run.dir to begin a new run. "
        f"To {going_back} in this folder and overwrite the later steps' results, first run:\n"
        f"  mkdir -p {shlex.quote(str(discarded))}"
    )


def how_to_fall_back(checkpoint: Path) -> str:
    """Return the advice on how to discard a run's latest checkpoint, for when that is damaged."""
    earlier = RunFolder(checkpoint.parents[1]).complete_checkpoints()[:-1]
    going_back = f"go back to {earlier[-1].name}" if earlier else "start the run again, as it has no other checkpoint"
    return f"Or, to {going_back}, run:\n  {shlex.join(['mv', str(checkpoint), str(checkpoint.with_suffix(DISCARDED))])}"


def _last_scheduled_save(run: RunFolder, logged: int) -> int:
    """Infer the last saved step from the config, for a folder of the first release, which has no `last_save.json`."""
    try:
        schedule = yaml.safe_load(run.config.read_bytes())["run"]
        every, last = schedule["save_every"], schedule["steps"]
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return logged  # nothing shows that these steps were never saved
    due = [step for step in range(1, logged + 1) if step == last or (every and step % every == 0)]
    # A save that was cut short has left its draft.
    return max((step for step in due if not run.checkpoint(step).with_suffix(".partial").exists()), default=0)
