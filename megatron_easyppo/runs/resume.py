"""The checkpoint that a job resumes from, and whether the changes since that checkpoint allow the resume."""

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
# Each row has an entry of the manifest, the config key that names its files, and their part of the experiment.
_FINGERPRINTED_FILES = [
    ("corpus", "task.corpus", "task"),
    ("problems", "task.problems_dir", "task"),
    ("reward_model", "task.reward_model", "reward"),
]


@dataclass(frozen=True)
class ResumePoint:
    path: Path
    manifest: dict[str, Any]
    is_inherited: bool  # whether it is the parent's checkpoint, in a fork that has saved no step of its own yet
    changes: list[str]  # the allowed changes to the settings and to the model's config and tokenizer files
    has_same_rewards: bool  # whether an episode from before would be played and scored as it was

    @property
    def progress(self) -> Progress:
        return Progress(self.manifest["step"], self.manifest["data_position"])

    def has_same_evaluation(self, config: Config) -> bool:
        """Whether the settings let earlier scores be compared with this job's. A replay scores nothing."""
        if config.run.replay:
            return True
        before, now = self.manifest["config"], flatten(config)
        return self.has_same_rewards and all(before[key] == now[key] for key in ("eval.temperature", "eval.top_p"))

    @property
    def eval_data(self) -> dict[str, str]:
        """The fingerprint of each evaluation file that the run has used, by name. Earlier releases recorded none."""
        return self.manifest.get("eval_data", {})

    def review_eval_data(self, eval_data: dict[str, str]) -> list[str]:
        """Return a notice for each evaluation file that held other problems when the run last used it."""
        return [
            f"the evaluation file {name} has changed, so the search for the best checkpoint begins again"
            for name, now in eval_data.items()
            if self.eval_data.get(name, now) != now
        ]

    def is_at_the_end(self, config: Config) -> bool:
        epoch_prompts = self.manifest.get("epoch_prompts", self.manifest["data"]["count"])
        if config.run.epochs and {"data.train", "data.weights"} & set(config.run.accept_changes):
            return False  # only the job knows the size of the new data
        return RunLength.of(config, epoch_prompts, self.progress).is_over(self.progress)

    @classmethod
    def find(cls, config: Config, model: ModelFolder) -> "ResumePoint | None":
        """Find the checkpoint to resume from, if any, and make the checks that need no large files.

        A damaged checkpoint is an error, never a reason to start again.
        """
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
                f"critic.loss={config.critic.loss or 'null'} has {now}: use the method that the run began with, "
                f"or {_how_to_begin_anew(config)}, perhaps from model.path={path}"
            )
        _require_same_trainable_weights(path, config)
        files = model.files_that_differ(saved)
        if files and model.tokenizer.get_vocab() != saved.tokenizer.get_vocab():
            raise UserError(
                f"the run of {path} began with another vocabulary than model.path now holds; "
                f"these files differ from the checkpoint's copies: {', '.join(files)}"
            )
        unchanged = {"run.dir", "run.fork"} if inherited else set()
        has_hash = manifest.get("critic_weights")  # then it is the weights that must stay, wherever they are
        if has_hash or _absolute_path(saved_settings(manifest)["critic.path"]) == _absolute_path(config.critic.path):
            unchanged.add("critic.path")
        changes = [change for change in find_changes(manifest, config) if change.key not in unchanged]
        descriptions = [change.description for change in changes] + [f"the model's {n} has changed" for n in files]
        has_same_rewards = not any(own.part in ("reward", "task") or own.key in _LENGTH_LIMITS for own in changes)
        point = cls(path, manifest, inherited, descriptions, has_same_rewards)
        # The training files may move. It is their prompts that must stay, which `review_data` compares.
        point._refuse_unless_accepted([change for change in changes if change.key != "data.train"], config)
        return point

    def verify_checksums(self, config: Config, parallel_map: ParallelMap) -> None:
        """Verify the checkpoint's files. Every node or rank must call this, since they share the reading."""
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
                f"({config.critic.path}). Put back the model that it began from, or {_how_to_begin_anew(config)}"
            )
        self._refuse_unless_accepted(changes := self.changed_files(fingerprints), config)
        return [change.description for change in changes]

    def changed_files(self, fingerprints: Fingerprints) -> list[Change]:
        """Return the changes to the files of the reward model, the search corpus and the judge's problems."""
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
        counts = f"{before['count']} prompts before, {data['count']} now"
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
                refused[change.key] = f"{change.description}: the run would continue with another {change.part}"
        if not refused:
            return
        run = config.run
        action = f"fork the run in {run.fork}" if self.is_inherited and run.fork else f"resume the run in {run.dir}"
        ways = [f"undo {'these changes' if len(refused) > 1 else 'this change'}", _how_to_begin_anew(config)]
        if not self.is_inherited and refused.keys().isdisjoint(harm):
            ways.append(f"change run.dir and set run.fork={self.path} to continue in a fork")
        accepted = ", ".join([*run.accept_changes, *refused])
        raise UserError(
            f"cannot {action}:\n"
            + "".join(f"  {reason}\n" for reason in refused.values())
            + f"Either {', or '.join(ways)}, or continue regardless with 'run.accept_changes=[{accepted}]'"
        )


def open_starting_checkpoint(config: Config) -> ModelFolder | None:
    """Open the checkpoint that the job starts from, if there is one.

    Its small files are verified before they are parsed, so that damage to them is not taken for a changed setting.
    """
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
    """Refuse a change to which weights train.

    A checkpoint has optimizer state only for the weights that trained, so not even run.accept_changes allows this.
    """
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
            + f". Undo that, or {_how_to_begin_anew(config)} "
            "from the models that `megatron-easyppo convert` exports from this checkpoint"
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
        f"Name the model that it began from, or {_how_to_begin_anew(config)}"
    )


def _absolute_path(name: str | None) -> str | None:
    """Return the absolute form of a path. A config makes a path absolute only if the path exists."""
    return name and os.path.normpath(Path(name).expanduser().absolute())


def _how_to_begin_anew(config: Config) -> str:
    return f"change run.dir{' and set run.fork=null' if config.run.fork else ''} to begin a new run"
