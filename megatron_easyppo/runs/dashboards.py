"""The metrics again, for TensorBoard and on request for Weights & Biases."""

import secrets
from contextlib import suppress
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from megatron_easyppo.config import Config, flatten
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.folder import RunFolder


class Dashboards:
    def __init__(self, run: RunFolder, config: Config, first_new_step: int) -> None:
        self._wandb = _open_wandb(run, config) if config.run.wandb_project else None
        self._board = SummaryWriter(run.tensorboard, purge_step=first_new_step)

    def write(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._board.add_scalar(name, value, step)
        self._board.flush()
        if self._wandb:
            self._wandb.log(metrics | {"step": step})

    def close(self) -> None:
        with suppress(OSError):  # `write` has flushed everything, or has reported why it could not
            self._board.close()
        if self._wandb:
            self._wandb.finish()


def _open_wandb(run: RunFolder, config: Config) -> Any:
    import wandb

    if not (identity := run.path / "wandb_id").exists():  # so that all jobs of a run log to one page
        identity.write_text(secrets.token_hex(8))
    try:
        session = wandb.init(
            project=config.run.wandb_project,
            name=run.path.name,
            id=identity.read_text(),
            resume="allow",
            dir=run.path,
            settings=wandb.Settings(console="off", finish_timeout=15),
        )
    except wandb.Error as error:
        raise UserError(
            f"run.wandb_project: {error}\nRun `wandb login`, or on nodes without internet set WANDB_MODE=offline"
        ) from None
    session.config.update(flatten(config), allow_val_change=True)
    session.define_metric("*", step_metric="step")  # its own counter cannot go back, as a resumed run does
    return session
