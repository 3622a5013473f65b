"""A checksum for each file of a checkpoint, so that a damaged one is refused before anything is loaded from it."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import xxhash

from megatron_easyppo.cluster.parallel_map import ParallelMap, on_threads
from megatron_easyppo.errors import UserError
from megatron_easyppo.weights.fingerprint import weights_fingerprint
from megatron_easyppo.weights.folder import ModelFolder

CHECKSUMS = "checksums.json"
_STATE_FOLDERS = ("actor/", "critic/", "replay_buffer/")

# A save hashes beside training, and waits for Python's global lock after each block. So the blocks are large.
_BLOCK_BYTES = 2**25


class DamagedCheckpoint(UserError):
    """A file is not as it was saved."""


def file_checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def write_checksums(folder: Path, known: Mapping[Path, str] | None = None, pattern: str = "**/*") -> None:
    """Record the checksums of the files that match `pattern`. Files whose checksums are `known` are not read again."""
    checksums = dict(known or {})
    others = [path for path in folder.glob(pattern) if path.is_file() and path not in checksums]
    checksums.update(zip(others, on_threads(file_checksum, others), strict=True))
    by_name = {str(path.relative_to(folder)): checksum for path, checksum in sorted(checksums.items())}
    (folder / CHECKSUMS).write_text(json.dumps(by_name, indent=2) + "\n")


def verify_checkpoint(folder: Path, parallel_map: ParallelMap = on_threads) -> None:
    _verify(folder, lambda _: True, parallel_map)


def verify_small_files(folder: Path) -> None:
    """Verify all files but those of the tensors, which may take minutes to read."""
    _verify(folder, lambda name: not name.endswith((".distcp", ".safetensors")), on_threads)


def verify_files(model: ModelFolder, parallel_map: ParallelMap = on_threads) -> None:
    """Verify the files of a checkpoint's actor or critic. The other model may be damaged, or deleted to save space."""
    own = ("critic/" if model.has_value_head else "actor/", "actor/untrained_")
    _verify(model.root, lambda name: name.startswith(own) or not name.startswith(_STATE_FOLDERS), parallel_map)


def verify_model(model: ModelFolder, parallel_map: ParallelMap = on_threads) -> None:
    """Verify a model's own files, and the frozen weights that it reads from its base model."""
    verify_files(model, parallel_map)
    if model.base and weights_fingerprint(model.base_folder, parallel_map) != model.base.weights:
        raise UserError(
            f"the checkpoint {model.root} holds only the trained weights, and {model.base_folder.root} does not hold "
            "the frozen weights that it was trained over. Name the model that its run began from, "
            "with `megatron-easyppo convert --base MODEL`"
        )


def _verify(folder: Path, is_wanted: Callable[[str], bool], parallel_map: ParallelMap) -> None:
    """Verify the wanted files. An HF folder or a checkpoint of the first release has no checksums, and passes."""
    saved = _read_checksums(folder)

    def verify(name: str) -> None:
        try:
            if file_checksum(folder / name) == saved[name]:
                return
            fault = "does not match its checksum"
        except (OSError, ValueError) as error:
            fault = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error})"
        remedy = "Restore it from a copy"
        if not name.startswith(_STATE_FOLDERS):
            remedy += f"; if you changed it on purpose, delete its entry in {CHECKSUMS}"
        raise DamagedCheckpoint(f"the checkpoint {folder} is damaged: {name} {fault}. {remedy}")

    parallel_map(verify, list(filter(is_wanted, saved)))


def _read_checksums(folder: Path) -> dict[str, str]:
    if not (path := folder / CHECKSUMS).exists() or not (folder / "actor").is_dir():
        return {}
    with suppress(ValueError):
        if isinstance(saved := json.loads(path.read_bytes()), dict):
            return saved
    raise DamagedCheckpoint(f"the checkpoint {folder} is damaged: {CHECKSUMS} cannot be read. Restore it from a copy")
