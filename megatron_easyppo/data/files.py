"""Finding the data files that an entry names: a file, a folder, a glob or a hub data set."""

import glob
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from megatron_easyppo.config.loading import SHIPPED, user_path
from megatron_easyppo.errors import UserError
from megatron_easyppo.hub import download_data

log = logging.getLogger(__name__)

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
_HUB = re.compile(r"hf://datasets/(?P<name>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<pattern>.*))?")
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_UNREAD = (".zst", ".ndjson", ".arrow", ".bz2", ".xz", ".xlsx")
_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}  # `datasets` metadata


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def stem_of(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def named_files(entries: list[str]) -> dict[str, Path]:
    """The entries' files by name. A name is the file's stem, prefixed with its folder's name if two stems are equal."""
    paths = [path for entry in entries for path in find_files(entry)]
    stems = Counter(map(stem_of, paths))
    names = [stem_of(path) if stems[stem_of(path)] == 1 else f"{path.parent.name}_{stem_of(path)}" for path in paths]
    if repeated := [str(path) for path, name in zip(paths, names, strict=True) if names.count(name) > 1]:
        raise UserError(
            "these data files have the same name, so their prompt ids and metrics would be mixed up: "
            f"{', '.join(repeated)}; rename them, and list each file only once"
        )
    return dict(zip(names, paths, strict=True))


def find_files(entry: str) -> list[Path]:
    if entry.startswith("hf://"):
        return _from_hub(entry)
    for path in (user_path(entry), SHIPPED / entry):
        if path.is_file():
            return [path]
        if path.is_dir():
            return _from_folder(entry, path)
    if glob.has_magic(entry):
        return _data_among(entry, [Path(name) for name in glob.iglob(str(user_path(entry)), recursive=True)])  # noqa: PTH207
    hint = f"; a hub data set is written hf://datasets/{entry}" if re.fullmatch(r"[\w.-]+/[\w-]+", entry) else ""
    raise UserError(f"the data file {entry} does not exist{hint}")


def _from_folder(entry: str, folder: Path) -> list[Path]:
    """The data files directly in a local folder. Those in its subfolders are not read, and the user is told so."""
    paths = sorted(folder.iterdir())
    if nested := next(_data_in_subfolders(paths), None):
        notice = (
            f"the data files in its subfolders, such as {nested.relative_to(folder)}, are not read; "
            "to read them, name each subfolder as an entry of its own, or choose files with a glob"
        )
        if not any(map(_is_data_file, paths)) and not _is_problem_set(paths):
            raise UserError(f"{entry} holds no data file at its top level, and {notice}")
        log.warning("%s: %s", entry, notice)
    return _one_split(entry, folder, _data_among(entry, paths))


def _data_in_subfolders(paths: list[Path]) -> Iterator[Path]:
    """The data files at any depth below those of `paths` that are folders. Hidden folders are skipped."""
    for path in paths:
        if path.name.startswith(".") or not path.is_dir():
            continue
        for parent, subfolders, names in os.walk(path):
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            yield from (Path(parent, name) for name in sorted(names) if _has_data_name(Path(name)))


def _from_hub(entry: str) -> list[Path]:
    if not (parts := _HUB.fullmatch(entry)):
        raise UserError(f"{entry}: a hub data set is written hf://datasets/OWNER/NAME[@REVISION][/PATH]")
    inside = (parts["pattern"] or "").strip("/")
    patterns = [inside, inside.replace("**/", ""), f"{inside}/*"] if inside else [f"*{suffix}*" for suffix in SUFFIXES]
    folder = download_data(parts["name"], patterns, parts["revision"])
    if (folder / inside).is_dir():
        return _one_split(entry, folder, _data_among(entry, list((folder / inside).rglob("*"))))
    return _data_among(entry, list(folder.glob(inside)))


def _data_among(entry: str, paths: list[Path]) -> list[Path]:
    if found := sorted(filter(_is_data_file, paths)):
        if unread := [path.name for path in paths if path.suffix.lower() in _UNREAD and not path.name.startswith(".")]:
            log.warning("%s: left out %d files in a format that is not read, such as %s", entry, len(unread), unread[0])
        return found
    hint = "; tools/prepare_data.py makes one from Frontier-CS problem folders" if _is_problem_set(paths) else ""
    raise UserError(f"{entry} holds no data file ({', '.join(SUFFIXES)}){hint}")


def _is_data_file(path: Path) -> bool:
    return _has_data_name(path) and path.is_file()


def _has_data_name(path: Path) -> bool:
    return suffix_of(path) in SUFFIXES and not path.name.startswith(".") and path.name not in _NOT_DATA


def _is_problem_set(paths: list[Path]) -> bool:
    return any((path / "statement.txt").is_file() for path in paths)


def _one_split(entry: str, folder: Path, paths: list[Path]) -> list[Path]:
    """Refuse a folder that holds both training files and others, so that a run cannot train on its test set."""
    names = [str(path.relative_to(folder)) for path in paths]
    kinds = {bool(_TRAINING.search(name)): name for name in names}
    if len(kinds) > 1:
        raise UserError(f"{entry} holds several splits ({', '.join(kinds.values())}); choose files by name or glob")
    return paths
