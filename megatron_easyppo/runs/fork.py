"""Forks: new runs that begin at a copy of another run's checkpoint, and are then resumed like any other run."""

import json
import logging
import os
import shutil
import stat
from pathlib import Path

from megatron_easyppo.config import Config
from megatron_easyppo.errors import UserError, writing
from megatron_easyppo.runs.folder import RunFolder, step_of, write_lines
from megatron_easyppo.runs.last_save import record_last_save

log = logging.getLogger(__name__)


def starting_checkpoint(config: Config) -> Path | None:
    """Return the run's latest checkpoint, or else the one that `run.fork` names, or else None."""
    run, fork = RunFolder(Path(config.run.dir)), config.run.fork
    if own := run.complete_checkpoints():
        if fork and (origin := run.read_fork().get("fork")) != fork:
            instead = f" but from {origin}" if origin else ""
            raise UserError(
                f"{run.path} already holds a run that was not forked from {fork}{instead}: "
                "change run.dir for a new fork, or set run.fork=null to resume that run"
            )
        return own[-1]
    if not fork:
        return None
    source = Path(fork)
    if (source / "checkpoint.json").exists():
        return source
    if latest := RunFolder(source).complete_checkpoints():
        return latest[-1]
    others = ", ".join(path.name for path in RunFolder(source.parent.parent).complete_checkpoints())
    raise UserError(
        f"run.fork: {source} is neither a checkpoint nor a run folder that has one"
        + (f"; that run has {others}" if others else "")
    )


def is_inherited(checkpoint: Path, run: RunFolder) -> bool:
    """Whether the checkpoint was written by another run, from which `run` is forked."""
    return checkpoint.parent != run.checkpoints or step_of(checkpoint) == run.read_fork().get("step")


def inherit(checkpoint: Path, step: int, config: Config) -> None:
    """Copy the parent's checkpoint, which the parent may later delete, and its metrics so far into the fork."""
    run = RunFolder(Path(config.run.dir))
    # The checkpoint may be a link, and so may the folder that holds it.
    homes = (path.parents[1] for path in (checkpoint, checkpoint.resolve()) if path.parent.name == run.checkpoints.name)
    if not (rows := next((RunFolder(home).read_metrics() for home in homes), [])):
        log.warning(
            "no metrics.jsonl was found for %s, so the fork's plots and the collapse guard begin at step %d",
            checkpoint,
            step,
        )
    draft = run.checkpoint(step).with_suffix(".partial")
    with writing(f"the copy of {checkpoint} in {run.path}"):
        shutil.rmtree(draft, ignore_errors=True)
        shutil.copytree(checkpoint, draft, copy_function=_link_or_copy)
        for folder, _, _ in draft.walk():  # a parent that is write-protected must not keep us from deleting our copy
            folder.chmod(folder.stat().st_mode | stat.S_IRWXU)
        record_last_save(run, 0)  # otherwise a kill before the rename would look like a lost checkpoint
        run.rewrite(run.metrics, b"")
        write_lines(run.metrics, (row for row in rows if row["step"] <= step))
        origin = {"fork": config.run.fork, "checkpoint": str(checkpoint), "step": step}
        run.rewrite(run.fork, json.dumps(origin, indent=2).encode() + b"\n")
        draft.rename(run.checkpoint(step))


def _link_or_copy(source: str, destination: str) -> None:
    """Hard-link a file if possible. A checkpoint's files never change, so two runs can share them."""
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)
