"""Checkpoints that are complete or absent: each is written under another name, and one rename commits it."""

import logging
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from megatron_easyppo.cluster.world import World
from megatron_easyppo.config import Config, flatten
from megatron_easyppo.errors import UserError
from megatron_easyppo.models.folder import ModelFolder, write_manifest
from megatron_easyppo.runs.folder import flush_to_disk

log = logging.getLogger(__name__)

# A folder with this suffix is half written or half deleted.
_PARTIAL = ".partial"


class Saveable(Protocol):
    def save(self, folder: Path) -> dict[str, int]: ...

    def restore(self, folder: Path, counters: dict[str, int]) -> None: ...


@dataclass(frozen=True)
class Progress:
    step: int = 0
    data_position: int = 0


def complete_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    paths = [path for path in folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(paths, key=lambda path: int(path.name.removeprefix("step_")))


class Checkpoints:
    def __init__(self, folder: Path, config: Config, model: ModelFolder) -> None:
        self._folder, self._config, self._model = folder, config, model
        self._base_model = model.fingerprint
        self.latest, self._resumed = Progress(), None
        if existing := complete_checkpoints(folder):
            self._resumed = ModelFolder(existing[-1])
            if not (manifest := self._resumed.manifest) or "step" not in manifest:
                raise UserError(f"the checkpoint {existing[-1]} is damaged: it does not record a step")
            if manifest["base_model"] != self._base_model:
                raise UserError(
                    f"the run in {folder.parent} began from another model ({manifest['config']['model.path']}) "
                    f"than model.path now holds ({config.model.path}); change run.dir to begin a new run"
                )
            self.latest = Progress(manifest["step"], manifest["data_position"])

    def restore(self, parts: Mapping[str, Saveable]) -> None:
        """From the latest checkpoint, if there is one. A damaged one is an error, never a reason to start again."""
        if not (self._resumed and (manifest := self._resumed.manifest)):
            return
        log.info("resuming from %s", self._resumed.path)
        for key, value in flatten(self._config).items():
            if (before := manifest["config"].get(key, value)) != value:
                log.warning("%s was %s and is now %s", key, before, value)
        for name, part in parts.items():
            part.restore(self._resumed.path / name, manifest[name])

    def save(self, progress: Progress, parts: Mapping[str, Saveable], world: World) -> None:
        final = self._folder / f"step_{progress.step:06}"
        draft = final.with_suffix(_PARTIAL)
        world.from_leader(lambda: self._prepare(draft, list(parts)))
        counters = {name: part.save(draft / name) for name, part in parts.items()}
        world.from_leader(lambda: self._commit(draft, final, progress, counters))

    def _prepare(self, draft: Path, names: list[str]) -> None:
        for leftover in self._folder.glob(f"step_*{_PARTIAL}"):
            shutil.rmtree(leftover)
        for name in names:
            (draft / name).mkdir(parents=True)

    def _commit(self, draft: Path, final: Path, progress: Progress, counters: dict[str, dict[str, int]]) -> None:
        self._model.copy_description(draft)
        origin = {"base_model": self._base_model, "config": flatten(self._config)}
        write_manifest(draft, dtype=self._config.model.dtype, **vars(progress), **counters, **origin)
        for path in [*draft.rglob("*"), draft]:
            flush_to_disk(path)
        draft.rename(final)
        flush_to_disk(self._folder)
        for old in complete_checkpoints(self._folder)[: -self._config.run.keep_last]:
            shutil.rmtree(old.rename(old.with_suffix(_PARTIAL)))
