"""Where `eval` keeps its results. Each evaluation has a folder of its own, and two links lead to the latest."""

import json
import re
from pathlib import Path
from typing import Any

from megatron_easyppo.errors import writing
from megatron_easyppo.runs.folder import RunFolder

_NAMES = ("eval", "eval.json")


def begin_results(run: RunFolder, label: str) -> Path:
    """Create a folder for a new evaluation, and return it. Results that are not in such a folder are moved to one."""
    with writing(f"the evaluation in {run.path}"):
        if unmoved := [path for name in _NAMES if (path := run.path / name).exists() and not path.is_symlink()]:
            earlier = _new_folder(run, "earlier")  # as the first release wrote them, or as a copy has left them
            for path in unmoved:
                path.rename(earlier / path.name)
        return _new_folder(run, label)


def write_results(run: RunFolder, folder: Path, summary: dict[str, Any], problems: dict[str, list[dict]]) -> None:
    """Write the results to `folder`, and point the run's links at them.

    `problems` holds, for each evaluation file, one JSON line for each problem.
    """
    with writing(f"the evaluation in {run.path}"):
        (folder / "eval").mkdir(exist_ok=True)
        for name, lines in problems.items():
            text = "".join(json.dumps(line, default=str) + "\n" for line in lines)
            (folder / "eval" / f"{name}.jsonl").write_text(text)
        (folder / "eval.json").write_text(json.dumps(summary, indent=2) + "\n")
        for name in _NAMES:
            (run.path / name).unlink(missing_ok=True)
            (run.path / name).symlink_to(folder.relative_to(run.path) / name)


def _new_folder(run: RunFolder, label: str) -> Path:
    taken = [int(found[0]) for path in run.evaluations.glob("*") if (found := re.match(r"\d+", path.name))]
    (folder := run.evaluations / f"{max(taken, default=0) + 1:03}_{label[:80]}").mkdir(parents=True)
    return folder
