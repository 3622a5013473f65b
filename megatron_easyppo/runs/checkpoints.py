"""Checkpoints that are complete or absent: each is written under another name, and one rename commits it."""

import logging
import shutil
import socket
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from megatron_easyppo.cluster.host_memory import free_host_bytes
from megatron_easyppo.cluster.world import World
from megatron_easyppo.config import Config, flatten
from megatron_easyppo.errors import RunError, UserError
from megatron_easyppo.runs.best import best_saved, best_scores
from megatron_easyppo.runs.exports import Exports
from megatron_easyppo.runs.folder import RunFolder, flush_to_disk, step_of
from megatron_easyppo.runs.last_save import record_last_save
from megatron_easyppo.weights.checksums import file_checksum, write_checksums
from megatron_easyppo.weights.folder import (
    BASES,
    SEPARATE_CRITIC,
    TENSOR_PREFIX,
    VALUE_BINS,
    ModelFolder,
    write_manifest,
)
from megatron_easyppo.weights.partial import Base
from megatron_easyppo.weights.storage import write_for_export
from megatron_easyppo.weights.trainable import Trainable

log = logging.getLogger(__name__)

# A folder with this suffix is half written or half deleted.
_PARTIAL = ".partial"


class Saveable(Protocol):
    @property
    def counters(self) -> dict[str, int]: ...

    @property
    def snapshot_bytes(self) -> int: ...

    def snapshot(self) -> Callable[[Path], None]: ...


@dataclass(frozen=True)
class Progress:
    step: int = 0
    data_position: int = 0


def model_in(name: str) -> str:
    """Return the latest checkpoint if `name` is a run folder, and otherwise `name` itself."""
    run = RunFolder(Path(name))
    if checkpoints := run.complete_checkpoints():
        return str(checkpoints[-1])
    if run.logs.is_dir() and not (run.path / "config.json").exists():
        raise UserError(f"the run in {run.path} has no checkpoint yet")
    return name


def find_model(name: str, critic: bool = False) -> ModelFolder:
    return ModelFolder.find(model_in(name), critic)


def _bases(config: Config, models: dict[str, ModelFolder], fingerprints: dict[str, Any]) -> dict[str, Base]:
    """For each model that has frozen weights, where a checkpoint says to find them."""
    bases = {}
    for name in config.updates:
        model = models.get(name, models["actor"])
        if not (trainable := Trainable.of(name, config, model.architecture)).is_whole:
            weights = fingerprints["base_weights" if model is models["actor"] else "critic_weights"]
            bases[name] = Base(str(model.root.resolve()), model.hub_name, weights, trainable)
    return bases


class Checkpoints:
    """Saves a run's checkpoints and deletes old ones. Every rank must call every method.

    A background thread writes each checkpoint, from a copy in host memory.
    """

    def __init__(
        self,
        run: RunFolder,
        config: Config,
        models: dict[str, ModelFolder],
        world: World,
        latest: Progress,
        inputs: dict[str, Any],
    ) -> None:
        """`models` are the run's starting models: the actor's, and the critic's if it has its own.

        `inputs` are the manifest's entries on the data, code and weights that this job started with.
        """
        self._run, self._config, self._models, self._world = run, config, models, world
        base_model = models["actor"].fingerprint if world.is_leader else None  # only rank 0 writes the manifest
        self._origin = {"base_model": base_model, **inputs, "config": flatten(config)}
        self._bases = _bases(config, models, inputs)
        # The untrained tensors are kept in memory, because the starting model's folder may be gone by the time of a
        # save. A model with frozen weights finds them in its base model, but a fully trained critic that began as a
        # copy of the actor still needs the actor's.
        is_needed = {name: name not in self._bases for name in models}
        is_needed["actor"] |= "critic" in config.updates and "critic" not in {*models, *self._bases}
        self._untrained = {
            name: list(model.weights.untrained()) if is_needed[name] and world.is_leader else []
            for name, model in models.items()
        }
        self.exports = Exports(run, config.run.export_every if world.is_leader else 0)
        self.latest = latest  # saved, or being saved
        self.longest_save_seconds = 0.0
        self._thread = ThreadPoolExecutor(1, initializer=world.claim_device)
        self._writing: Future = self._thread.submit(lambda: None)

    def save(self, progress: Progress, parts: Mapping[str, Saveable], last_calm_step: int | None) -> None:
        """Start saving a checkpoint, and return as soon as the parts have been copied and may change again.

        When old checkpoints are deleted, the latest one up to `last_calm_step` is kept.
        """
        self.finish()
        started, draft = time.monotonic(), self._run.checkpoint(progress.step).with_suffix(_PARTIAL)
        self._world.from_leader(lambda: self._handling_disk_errors(draft, lambda: self._prepare(draft, list(parts))))
        all_at_once, writers = self._memory_allows(sum(part.snapshot_bytes for part in parts.values())), {}
        for name, part in parts.items():
            writers[name] = part.snapshot()
            if not all_at_once:
                self._writing = self._thread.submit(
                    self._handling_disk_errors, draft, lambda: self._write(draft, writers)
                )
                self.finish()
        counters = {name: part.counters for name, part in parts.items()}

        def complete() -> None:
            self._write(draft, writers)
            checksums = self._hash_tensor_files(draft)
            if self._world.is_leader:
                self._commit(draft, progress, counters, checksums)
                self._delete_old(last_calm_step)
                self.exports.start_pending()
            dist.barrier()  # a rank that has failed reports only after this, and so cannot cut the commit short
            self.longest_save_seconds = max(self.longest_save_seconds, seconds := time.monotonic() - started)
            log.info("saved step %d in %.1f s", progress.step, seconds)

        self._writing, self.latest = self._thread.submit(self._handling_disk_errors, draft, complete), progress

    def finish(self) -> None:
        """Wait for the running save. This polls, because a rank whose thread has failed leaves the others waiting."""
        while not self.poll():
            wait([self._writing], timeout=0.5)

    def poll(self) -> bool:
        """Whether no save is under way. Raises the error of one that has failed on any rank."""
        return all(self._world.on_all(lambda: self._writing.done() and self._writing.result() is None))

    def close(self) -> None:
        """Wait for the running save. If only this rank has failed, its thread may still complete the save."""
        wait([self._writing], self._config.run.hang_timeout_seconds)
        self.exports.close()

    def finish_exports(self, last_calm_step: int | None) -> None:
        """After the run's last save, wait for the exports, and delete the checkpoints that were kept only for them."""

        def finish() -> None:
            self.exports.finish(self.latest.step)
            self._delete_old(last_calm_step)

        if self._config.run.export_every:
            self._world.from_leader(finish)

    def would_be_the_best(self, step: int) -> bool:
        """On rank 0: whether the step's evaluation has beaten that of every checkpoint."""
        steps = {step, self.latest.step, *map(step_of, self._run.complete_checkpoints())} - {0}
        return any(score.step == step for score in best_scores(self._run.read_metrics(), steps))

    def _memory_allows(self, snapshot_bytes: int) -> bool:
        """Whether every node can hold a copy of all parts, and keep as much again for training."""
        ranks = self._world.on_all(lambda: (socket.gethostname(), snapshot_bytes, free_host_bytes()))
        needed = dict.fromkeys((node for node, _, _ in ranks), 0)
        for node, size, _ in ranks:
            needed[node] += size
        return all(2 * needed[node] <= free for node, _, free in ranks)

    def _prepare(self, draft: Path, names: list[str]) -> None:
        for leftover in self._run.checkpoints.glob(f"step_*{_PARTIAL}"):
            shutil.rmtree(leftover)
        for name in names:
            (draft / name).mkdir(parents=True)

    @staticmethod
    def _write(draft: Path, writers: dict[str, Callable[[Path], None]]) -> None:
        """Write the parts' copies to disk, and free each as soon as it is written."""
        for name in list(writers):
            writers.pop(name)(draft / name)
        dist.barrier()

    def _hash_tensor_files(self, draft: Path) -> dict[Path, str]:
        """Each rank hashes the files that it has written, which its node is likely still to have in memory."""
        own = {path: file_checksum(path) for path in draft.glob(f"*/__{self._world.rank}_*")}
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, own)
        return {path: checksum for checksums in by_rank for path, checksum in checksums.items()}

    def _commit(
        self, draft: Path, progress: Progress, counters: dict[str, dict[str, int]], checksums: dict[Path, str]
    ) -> None:
        entries: dict[str, Any] = {VALUE_BINS: bins} if (bins := self._config.value_bins) else {}
        if self._bases:
            entries[BASES] = {name: base.as_entry() for name, base in self._bases.items()}
        for name, model in self._models.items():
            model.copy_description(draft if name == "actor" else draft / name)
            extras = write_for_export(self._untrained[name], model.weights.stacked_experts, draft / name)
            extras[TENSOR_PREFIX] = model.tensor_prefix
            entries |= extras if name == "actor" else {SEPARATE_CRITIC: extras}
        write_manifest(draft, dtype=self._config.model.dtype, **entries, **vars(progress), **counters, **self._origin)
        write_checksums(draft, known=checksums)
        for path in [*draft.rglob("*"), draft]:
            flush_to_disk(path)
        draft.rename(draft.with_suffix(""))
        flush_to_disk(self._run.checkpoints)
        record_last_save(self._run, progress.step)

    def _delete_old(self, last_calm_step: int | None) -> None:
        spared = [*self._run.pinned_checkpoints(), last_calm_step and self._run.checkpoint_up_to(last_calm_step)]
        spared += self.exports.pending()
        if self._config.run.keep_best:
            spared += [self._run.checkpoint(score.step) for score in best_saved(self._run, self._run.read_metrics())]
        for old in self._run.complete_checkpoints()[: -self._config.run.keep_last]:
            if old not in spared:
                shutil.rmtree(old.rename(old.with_suffix(_PARTIAL)))

    def _handling_disk_errors(self, draft: Path, write: Callable[[], None]) -> None:
        """Call `write`. If the disk refuses it, delete the partial checkpoint and raise an error that says why."""
        try:
            write()
        except (OSError, CheckpointException) as error:
            # torch's writer hides the disk's own error behind one about file positions.
            cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
            free = shutil.disk_usage(self._run.path).free
            if self._world.is_leader:
                shutil.rmtree(draft, ignore_errors=True)
            whole = self._run.complete_checkpoints()
            raise RunError(
                f"cannot write {draft.with_suffix('')}: is the disk ({free / 2**30:.1f} GiB free) or your quota full? "
                f"The error was: {cause}"
                + (f"\n{whole[-1]} is whole, and the same command resumes from it" if whole else "")
            ) from None
