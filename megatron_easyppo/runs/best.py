"""The checkpoint with the best evaluation score. It follows from the metrics, so every release's runs have one."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from statistics import fmean

from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.folder import RunFolder, step_of


@dataclass(frozen=True)
class Score:
    step: int
    files: tuple[str, ...]
    value: float  # the mean of those files' mean rewards


def scores(rows: list[dict[str, float]]) -> list[Score]:
    found = []
    for row in rows:
        files = tuple(sorted({match[1] for name in row if (match := re.match("eval/([^/]+)/", name))}))
        rewards = [row.get(f"eval/{file}/reward", math.nan) for file in files]
        if files and all(isinstance(reward, int | float) and math.isfinite(reward) for reward in rewards):
            found.append(Score(int(row["step"]), files, fmean(rewards)))
    return found


def best_scores(rows: list[dict[str, float]], steps: Collection[int]) -> list[Score]:
    """Among those steps. Scores on other files cannot be compared, so each set of files has one, the latest set last.

    Of equal scores, the earliest is the best.
    """
    best: dict[tuple[str, ...], Score] = {}
    for score in (score for score in scores(rows) if score.step in steps):
        earlier = best.pop(score.files, score)
        best[score.files] = score if score.value > earlier.value else earlier
    return list(best.values())


def best_saved(run: RunFolder) -> list[Score]:
    return best_scores(run.read_metrics(), set(map(step_of, run.complete_checkpoints())))


def best_checkpoint(run: RunFolder) -> str:
    """For --best."""
    if not run.complete_checkpoints():
        raise UserError(f"--best needs a run folder with checkpoints, which {run.path} is not")
    if not (best := best_saved(run)):
        raise UserError(f"no checkpoint of {run.path} has an evaluation score, so none is the best")
    return str(run.checkpoint(best[-1].step))
