"""The checkpoint that a job goes on from, and whether what has changed since allows it to."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_easyppo.cluster.parallel_map import ParallelMap
from megatron_easyppo.config import Config, flatten
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.changes import Change, find_changes, saved_settings
from megatron_easyppo.runs.checkpoints import Progress
from megatron_easyppo.runs.fingerprints import Fingerprints
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.runs.fork import is_inherited, starting_checkpoint
from megatron_easyppo.runs.last_save import how_to_fall_back
from megatron_easyppo.runs.length import RunLength
from megatron_easyppo.weights.checksums import CHECKSUMS, DamagedCheckpoint, verify_checkpoint, verify_small_files
from megatron_easyppo.weights.folder import MANIFEST, ModelFolder
from megatron_easyppo.weights.trainable import Trainable

_WRONG_POSITION = "the saved data position would skip some prompts and repeat others"
_WRONG_VALUES = "the saved critic predicts a different return, so the advantages would be wrong"
# These keys give the saved state its meaning, so not even a fork may change them unasked.
_HARM_TO_THE_DATA_POSITION = dict.fromkeys(("data.train", "data.weights", "run.seed"), _WRONG_POSITION)
_HARM_TO_THE_CRITIC = {
    "advantage.gamma": _WRONG_VALUES,
    "task.reward_range": _WRONG_VALUES,
    "critic.path": "the run would go on with its saved critic, and not start from this one",
}
_LENGTH_LIMITS = ("rollout.max_response_tokens", "data.max_prompt_tokens")
_TRAINABLE_KEYS = ("own_layers", "freeze", "lora_rank", "lora_alpha", "lora_target_modules")  # of a model's section
# Each has its entry in the manifest, the key that names its files, and the part of the experiment that they make.
_FINGERPRINTED_FILES = [
    ("corpus", "task.corpus", "task"),
    ("problems", "task.problems_dir", "task"),
    ("reward_model", "task.reward_model", "reward"),
]


@dataclass(frozen=True)
class ResumePoint:
    path: Path
    manifest: dict[str, Any]
    is_inherited: bool  # from another run, so that this one has no saved step of its own yet
    changes: list[str]  # to the settings and the model's description; the run can bear them
    has_same_rewards: bool  # whether an episode from before would be played and scored as it was

    @property
    def progress(self) -> Progress:
        return Progress(self.manifest["step"], self.manifest["data_position"])

    def has_same_evaluation(self, config: Config) -> bool:
        """Whether its scores can be compared with this job's. A replay scores nothing."""
        if config.run.replay:
            return True
        before, now = self.manifest["config"], flatten(config)
        return self.has_same_rewards and all(before[key] == now[key] for key in ("eval.temperature", "eval.top_p"))

    def is_at_the_end(self, config: Config) -> bool:
        epoch_prompts = self.manifest.get("epoch_prompts", self.manifest["data"]["count"])
        if config.run.epochs and {"data.train", "data.weights"} & set(config.run.accept_changes):
            return False  # only the job knows the size of the new data
        return RunLength.of(config, epoch_prompts, self.progress).is_over(self.progress)

    @classmethod
    def find(cls, config: Config, model: ModelFolder) -> "ResumePoint | None":
        """Makes the checks that take no time. A damaged checkpoint is an error, never a reason to start again."""
        if not (saved := open_starting_checkpoint(config)):
            return None
        assert saved.manifest
        path, manifest = saved.path, saved.manifest
        inherited = is_inherited(path, RunFolder(Path(config.run.dir)))
        # The hash of one tensor is all that a checkpoint of the first release knows of its starting model.
        if "base_weights" not in manifest and manifest["base_model"] != model.fingerprint:
            raise _another_model(path, manifest, config)
        # A fork may leave its critic behind, as its parent still has that.
        if ("critic" in manifest) != bool(config.critic.loss) and (config.critic.loss or not inherited):
            then, now = ("a", "none") if "critic" in manifest else ("no", "one")
            raise UserError(
                f"the run of {path} has {then} critic, but advantage.estimator={config.advantage.estimator} with "
                f"critic.loss={config.critic.loss or 'null'} has {now}: give the run's own method, "
                f"or {_way_out(config)}, perhaps from model.path={path}"
            )
        _require_same_trainable_weights(path, config)
        files = model.files_that_differ(saved)
        if files and model.tokenizer.get_vocab() != saved.tokenizer.get_vocab():
            raise UserError(
                f"the run of {path} began with another vocabulary than model.path now holds; "
                f"{path} has its copies of {', '.join(files)}"
            )
        unchanged = {"run.dir", "run.fork"} if inherited else set()
        has_hash = manifest.get("critic_weights")  # then it is the weights that must stay, wherever they are
        if has_hash or _place_of(saved_settings(manifest)["critic.path"]) == _place_of(config.critic.path):
            unchanged.add("critic.path")
        changes = [change for change in find_changes(manifest, config) if change.key not in unchanged]
        descriptions = [change.description for change in changes] + [f"the model's {n} has changed" for n in files]
        has_same_rewards = not any(own.part in ("reward", "task") or own.key in _LENGTH_LIMITS for own in changes)
        point = cls(path, manifest, inherited, descriptions, has_same_rewards)
        # The training files may move. It is their prompts that must stay, which `review_data` compares.
        point._refuse_unless_accepted([change for change in changes if change.key != "data.train"], config)
        return point

    def verify_checksums(self, config: Config, parallel_map: ParallelMap) -> None:
        """Reads the whole checkpoint, so every node or rank calls this."""
        with _offering_to_fall_back(self.path, config):
            verify_checkpoint(self.path, parallel_map)

    def review_fingerprints(self, config: Config, fingerprints: Fingerprints) -> list[str]:
        """Refuse another model, reward model, corpus or set of problems. Returns the changes that are let through."""
        weights = fingerprints["base_weights"]
        if self.manifest.get("base_weights", weights) != weights:
            raise _another_model(self.path, self.manifest, config)
        if (critic := fingerprints["critic_weights"]) and self.manifest["critic_weights"] != critic:
            raise UserError(
                f"the critic of {self.path} was trained over other frozen weights than critic.path now holds "
                f"({config.critic.path}). Put back the model that it began from, or {_way_out(config)}"
            )
        self._refuse_unless_accepted(changes := self.changed_files(fingerprints), config)
        return [change.description for change in changes]

    def changed_files(self, fingerprints: Fingerprints) -> list[Change]:
        """Among those of the reward model, the corpus and the problems."""
        changes = []
        for entry, key, part in _FINGERPRINTED_FILES:
            then, now = self.manifest.get(entry), fingerprints.get(entry)
            if then and now and then != now:
                changes.append(Change(key, f"the files of {key} have changed", part))
        return changes

    def review_data(self, config: Config, data: dict[str, Any]) -> list[str]:
        """Refuse other training prompts, which `data` sums up. Returns the changes that are let through."""
        before = self.manifest["data"]
        if before["prompts"] == data["prompts"]:
            return [] if before["answers"] == data["answers"] else ["the answers of data.train have changed"]
        counts = f"{before['count']} then, {data['count']} now"
        change = Change("data.train", f"the prompts of data.train, or their order, have changed ({counts})")
        self._refuse_unless_accepted([change], config)
        return [change.description]

    def _refuse_unless_accepted(self, changes: list[Change], config: Config) -> None:
        harm = _HARM_TO_THE_DATA_POSITION | (_HARM_TO_THE_CRITIC if config.critic.loss else {})
        refused = {}
        for change in changes:
            if change.key in config.run.accept_changes:
                continue
            if change.key in harm:
                refused[change.key] = f"{change.description}: {harm[change.key]}"
            elif change.part and not self.is_inherited:  # a fork is there to try another method, reward or task
                refused[change.key] = f"{change.description}: the run would go on with another {change.part}"
        if not refused:
            return
        run = config.run
        action = f"fork the run in {run.fork}" if self.is_inherited and run.fork else f"resume the run in {run.dir}"
        ways = [f"undo {'these changes' if len(refused) > 1 else 'this change'}", _way_out(config)]
        if not self.is_inherited and refused.keys().isdisjoint(harm):
            ways.append(f"change run.dir and set run.fork={self.path} to go on in a fork")
        accepted = ", ".join([*run.accept_changes, *refused])
        raise UserError(
            f"cannot {action}:\n"
            + "".join(f"  {reason}\n" for reason in refused.values())
            + f"Either {', or '.join(ways)}, or go on regardless with 'run.accept_changes=[{accepted}]'"
        )


def open_starting_checkpoint(config: Config) -> ModelFolder | None:
    """Its small files are verified before they are parsed, so that damage to them is not taken for a change."""
    if not (path := starting_checkpoint(config)):
        return None
    with _offering_to_fall_back(path, config):
        verify_small_files(path)
        saved = ModelFolder(path)
        if not saved.manifest or "step" not in saved.manifest:
            raise DamagedCheckpoint(
                f"the checkpoint {path} is damaged: it does not record a step. Restore its {MANIFEST}"
            )
        if "base_weights" in saved.manifest and not (path / CHECKSUMS).exists():  # the two are written together
            raise DamagedCheckpoint(f"the checkpoint {path} is damaged: {CHECKSUMS} is missing. Restore it from a copy")
    return saved


def _require_same_trainable_weights(checkpoint: Path, config: Config) -> None:
    """A checkpoint has the optimizer's state for exactly what trained, so not even run.accept_changes lifts this."""
    for name in config.updates:
        saved = ModelFolder(checkpoint, critic=name == "critic")
        then, now = saved.base and saved.base.trainable, Trainable.of(name, config, saved.architecture)
        if then == (None if now.is_whole else now):
            continue
        assert saved.manifest
        before, settings = saved_settings(saved.manifest), flatten(config)
        keys = [key for key in (f"{name}.{own}" for own in _TRAINABLE_KEYS) if key in settings]
        changed = [key for key in keys if before.get(key, settings[key]) != settings[key]]
        raise UserError(
            f"the run of {checkpoint} trains other weights of the {name} than this job would: "
            + ", ".join(f"{key} was {before[key]} and is now {settings[key]}" for key in changed)
            + f". Undo that, or {_way_out(config)} from the models that `megatron-easyppo convert` exports from there"
        )


@contextmanager
def _offering_to_fall_back(checkpoint: Path, config: Config) -> Iterator[None]:
    try:
        yield
    except DamagedCheckpoint as error:
        is_own = checkpoint.parent == RunFolder(Path(config.run.dir)).checkpoints
        remedy = how_to_fall_back(checkpoint) if is_own else "Or name another checkpoint in run.fork"
        raise UserError(f"{error}. {remedy}") from None


def _another_model(checkpoint: Path, manifest: dict[str, Any], config: Config) -> UserError:
    return UserError(
        f"the run of {checkpoint} began from another model ({saved_settings(manifest)['model.path']}) "
        f"than model.path now holds ({config.model.path}): their weights differ. "
        f"Name the model that it began from, or {_way_out(config)}"
    )


def _place_of(name: str | None) -> str | None:
    """A config has a path in full only while it exists."""
    return name and os.path.normpath(Path(name).expanduser().absolute())


def _way_out(config: Config) -> str:
    return f"change run.dir{' and set run.fork=null' if config.run.fork else ''} to begin a new run"
