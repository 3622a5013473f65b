"""Logging of the metrics to TensorBoard, and to Weights & Biases if `run.wandb_project` is set."""

import logging
import secrets
from contextlib import suppress
from typing import Any, Literal

from torch.utils.tensorboard import SummaryWriter

from megatron_easyppo.config import Config, flatten
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.folder import RunFolder

log = logging.getLogger(__name__)


class Dashboards:
    """Writes each step's metrics to the dashboards. A failure of Weights & Biases never ends a run that has begun."""

    def __init__(self, run: RunFolder, config: Config, first_new_step: int) -> None:
        self._wandb = _open_wandb(run, config, is_resumed=first_new_step > 0) if config.run.wandb_project else None
        self._wandb_has_failed = False
        self._board = SummaryWriter(run.tensorboard, purge_step=first_new_step)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._board.add_scalar(name, value, step)
        self._board.flush()
        if not self._wandb:
            return
        try:
            self._wandb.log(metrics | {"step": step})
        except Exception as error:
            if not self._wandb_has_failed:
                log.warning(
                    "cannot log step %d to Weights & Biases (%s), and later steps may be missing there too; "
                    "metrics.jsonl has every step",
                    step,
                    error,
                )
            self._wandb_has_failed = True

    def close(self) -> None:
        with suppress(OSError):  # `write` has flushed everything, or has reported why it could not
            self._board.close()
        if self._wandb:
            with suppress(Exception):
                self._wandb.finish()


def _open_wandb(run: RunFolder, config: Config, is_resumed: bool) -> Any:
    """Start a Weights & Biases session, offline if the service cannot be reached. Return None if that fails too."""
    import wandb

    try:
        return _start_session(run, config, mode=None)
    except Exception as error:
        if isinstance(error, wandb.errors.UsageError) and not is_resumed:  # no login, say, and nothing to lose yet
            raise UserError(
                f"run.wandb_project: {error}\nRun `wandb login`, or on nodes without internet set WANDB_MODE=offline"
            ) from None
        log.warning(
            "cannot reach Weights & Biases (%s), so this job logs offline; upload that later with `wandb sync %s`",
            *(error, run.path / "wandb/offline-run-*"),
        )
    try:
        wandb.teardown()  # its background process still holds the run's id
        return _start_session(run, config, mode="offline")
    except Exception as error:
        log.warning("Weights & Biases does not work offline either (%s); metrics.jsonl has every step", error)
        return None


def _start_session(run: RunFolder, config: Config, mode: Literal["offline"] | None) -> Any:
    import wandb

    if not (identity := run.path / "wandb_id").exists():  # so that all jobs of a run log to one page
        identity.write_text(secrets.token_hex(8))
    session = wandb.init(
        project=config.run.wandb_project,
        name=run.path.name,
        id=identity.read_text(),
        resume="allow",
        dir=run.path,
        mode=mode,
        settings=wandb.Settings(console="off", finish_timeout=15),
    )
    session.config.update(flatten(config), allow_val_change=True)
    session.define_metric("*", step_metric="step")  # its own counter cannot go back, as a resumed run does
    return session
