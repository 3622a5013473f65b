"""The checkpoint that a job goes on from, and whether what has changed since allows it to."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_easyppo.config import Config, flatten
from megatron_easyppo.errors import UserError
from megatron_easyppo.models.folder import ModelFolder
from megatron_easyppo.runs.checkpoints import Progress
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.runs.fork import is_inherited, starting_checkpoint

log = logging.getLogger(__name__)

_WRONG_POSITION = "the saved data position would skip some prompts and repeat others"
_WRONG_VALUES = "the saved critic predicts a different return, so the advantages would be wrong"
# What gives the saved state its meaning. Any other setting only changes what happens from here on.
_HARM = {
    "data.train": _WRONG_POSITION,
    "run.seed": _WRONG_POSITION,
    "advantage.gamma": _WRONG_VALUES,
    "task.reward_range": _WRONG_VALUES,
    "critic.path": "the run would go on with its saved critic, and not start from this one",
}
# What a run used, if its checkpoint does not record the key.
_BEFORE_THE_KEY_EXISTED = {"critic.path": None, "task.math_rule": "equivalent"}


@dataclass(frozen=True)
class ResumePoint:
    path: Path
    manifest: dict[str, Any]
    changes: list[str]  # that the run can bear

    @property
    def progress(self) -> Progress:
        return Progress(self.manifest["step"], self.manifest["data_position"])

    @classmethod
    def find(cls, config: Config, model: ModelFolder) -> "ResumePoint | None":
        """A damaged checkpoint is an error, never a reason to start again."""
        if not (path := starting_checkpoint(config)):
            return None
        saved, inherited = ModelFolder(path), is_inherited(path, RunFolder(Path(config.run.dir)))
        if not (manifest := saved.manifest) or "step" not in manifest:
            raise UserError(f"the checkpoint {saved.path} is damaged: it does not record a step")
        before, files = _BEFORE_THE_KEY_EXISTED | manifest["config"], model.files_that_differ(saved)
        if manifest["base_model"] != model.fingerprint:
            raise UserError(
                f"the run of {path} began from another model ({before['model.path']}) "
                f"than model.path now holds ({config.model.path}); {_way_out(config)}"
            )
        # A fork may leave its critic behind, as its parent still has that.
        if ("critic" in manifest) != bool(config.critic.loss) and (config.critic.loss or not inherited):
            then, now = ("a", "none") if "critic" in manifest else ("no", "one")
            raise UserError(
                f"the run of {path} has {then} critic, but advantage.estimator={config.advantage.estimator} with "
                f"critic.loss={config.critic.loss or 'null'} has {now}: give the run's own method, "
                f"or {_way_out(config)}, perhaps from model.path={path}"
            )
        if files and model.tokenizer.get_vocab() != saved.tokenizer.get_vocab():
            raise UserError(
                f"the run of {path} began with another vocabulary than model.path now holds; "
                f"{saved.path} has its copies of {', '.join(files)}"
            )
        changes = {
            k: f"{k} was {before[k]} and is now {v}" for k, v in flatten(config).items() if before.get(k, v) != v
        }
        if _place_of(before["critic.path"]) == _place_of(config.critic.path):
            changes.pop("critic.path", None)
        for key in ("run.dir", "run.fork") if inherited else ():
            changes.pop(key, None)
        # The training files may move. It is their prompts that must stay. The other keys concern the critic.
        harmless = {"data.train"} | (set() if config.critic.loss else _HARM.keys() - {"run.seed"})
        _refuse_harm({key: change for key, change in changes.items() if key not in harmless}, config)
        return cls(saved.path, manifest, [*changes.values(), *(f"the model's {name} has changed" for name in files)])

    def review(self, config: Config, data: dict[str, Any]) -> None:
        """Say what differs. `data` sums up the training prompts; the earliest checkpoints do not record it."""
        changes, before = list(self.changes), self.manifest.get("data", data)
        if before["prompts"] != data["prompts"]:
            counts = f"{before['count']} then, {data['count']} now"
            changes.append(f"the prompts of data.train, or their order, have changed ({counts})")
            _refuse_harm({"data.train": changes[-1]}, config)
        elif before["answers"] != data["answers"]:
            changes.append("the answers of data.train have changed")
        log.info("resuming from %s", self.path)
        for change in changes:
            log.warning(change)


def _place_of(name: str | None) -> str | None:
    """A config has a path in full only while it exists."""
    return name and os.path.normpath(Path(name).expanduser().absolute())


def _way_out(config: Config) -> str:
    return f"change run.dir{' and set run.fork=null' if config.run.fork else ''} to begin a new run"


def _refuse_harm(changes: dict[str, str], config: Config) -> None:
    if harmful := [key for key in changes if key in _HARM and key not in config.run.accept_changes]:
        raise UserError(
            f"cannot {'fork' if config.run.fork else 'resume'} the run in {config.run.fork or config.run.dir}:\n"
            + "".join(f"  {changes[key]}: {_HARM[key]}\n" for key in harmful)
            + f"Either {_way_out(config)}, or go on regardless with 'run.accept_changes=[{', '.join(harmful)}]'"
        )
