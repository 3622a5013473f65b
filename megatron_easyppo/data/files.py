"""The files behind a file's name, a folder, a glob or a hub data set."""

import glob
import logging
import re
from collections import Counter
from pathlib import Path

from megatron_easyppo.config.loading import SHIPPED, user_path
from megatron_easyppo.errors import UserError
from megatron_easyppo.hub import download_data

log = logging.getLogger(__name__)

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
_HUB = re.compile(r"hf://datasets/(?P<name>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<pattern>.*))?")
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_UNREAD = (".zst", ".ndjson", ".arrow", ".bz2", ".xz", ".xlsx")
_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}  # the `datasets` library's


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def stem_of(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def named_files(entries: list[str]) -> dict[str, Path]:
    """By each file's stem, which gains its folder's name where two are alike."""
    paths = [path for entry in entries for path in find_files(entry)]
    stems = Counter(map(stem_of, paths))
    names = [stem_of(path) if stems[stem_of(path)] == 1 else f"{path.parent.name}_{stem_of(path)}" for path in paths]
    if repeated := [str(path) for path, name in zip(paths, names, strict=True) if names.count(name) > 1]:
        raise UserError(f"these data files have the same name, so results would be mixed: {', '.join(repeated)}")
    return dict(zip(names, paths, strict=True))


def find_files(entry: str) -> list[Path]:
    if entry.startswith("hf://"):
        return _from_hub(entry)
    for path in (user_path(entry), SHIPPED / entry):
        if path.is_file():
            return [path]
        if path.is_dir():
            return _one_split(entry, path, _data_among(entry, list(path.iterdir())))
    if glob.has_magic(entry):
        return _data_among(entry, [Path(name) for name in glob.iglob(str(user_path(entry)), recursive=True)])  # noqa: PTH207
    hint = f"; a hub data set is written hf://datasets/{entry}" if re.fullmatch(r"[\w.-]+/[\w-]+", entry) else ""
    raise UserError(f"the data file {entry} does not exist{hint}")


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
    shown = [path for path in paths if not path.name.startswith(".") and path.name not in _NOT_DATA]
    if found := sorted(path for path in shown if suffix_of(path) in SUFFIXES and path.is_file()):
        if unread := [path.name for path in shown if path.suffix.lower() in _UNREAD]:
            log.warning("%s: left out %d files in a format that is not read, such as %s", entry, len(unread), unread[0])
        return found
    is_problem_set = any((path / "statement.txt").is_file() for path in paths)
    hint = "; tools/prepare_data.py makes one from Frontier-CS problem folders" if is_problem_set else ""
    raise UserError(f"{entry} holds no data file ({', '.join(SUFFIXES)}){hint}")


def _one_split(entry: str, folder: Path, paths: list[Path]) -> list[Path]:
    """Or a run would quietly train on its test set."""
    names = [str(path.relative_to(folder)) for path in paths]
    kinds = {bool(_TRAINING.search(name)): name for name in names}
    if len(kinds) > 1:
        raise UserError(f"{entry} holds several splits ({', '.join(kinds.values())}); choose files by name or glob")
    return paths
