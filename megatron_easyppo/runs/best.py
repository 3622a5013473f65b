"""The checkpoint with the best evaluation score. It is found from the metrics, also in runs of earlier releases."""

import logging
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from statistics import fmean

from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.folder import RunFolder, step_of

log = logging.getLogger(__name__)

# Once a resume or a fork has changed the scoring or an evaluation file, this metric holds the first step after that.
COMPARABLE_SINCE = "reward/comparable_since"


@dataclass(frozen=True)
class Score:
    step: int
    kind: tuple[int, tuple[str, ...]]  # `comparable_since` and the files' names; only equal kinds can be compared
    value: float  # the mean of those files' mean rewards


def comparable_since(row: dict[str, float]) -> int:
    return int(row.get(COMPARABLE_SINCE, 0))


def scores(rows: list[dict[str, float]]) -> list[Score]:
    found = []
    for row in rows:
        files = tuple(sorted({match[1] for name in row if (match := re.match("eval/([^/]+)/", name))}))
        rewards = [row.get(f"eval/{file}/reward", math.nan) for file in files]
        if files and all(isinstance(reward, int | float) and math.isfinite(reward) for reward in rewards):
            found.append(Score(int(row["step"]), (comparable_since(row), files), fmean(rewards)))
    return found


def best_scores(rows: list[dict[str, float]], steps: Collection[int]) -> list[Score]:
    """Return the best score of each kind among the given steps. The latest kind comes last.

    Of equal scores, the earliest is the best.
    """
    best: dict[object, Score] = {}
    for score in (score for score in scores(rows) if score.step in steps):
        earlier = best.pop(score.kind, score)
        best[score.kind] = score if score.value > earlier.value else earlier
    return list(best.values())


def better_than(best: Score, rows: list[dict[str, float]]) -> str:
    """Return a sentence on a step that scored higher than `best` but has no checkpoint, or an empty string."""
    peak = max((score for score in scores(rows) if score.kind == best.kind), key=lambda score: score.value)
    which = f"Step {peak.step}, which has no checkpoint," if peak.step else "The starting model"
    return f"{which} scored {peak.value:.3g}." if peak.value > best.value else ""


def best_saved(run: RunFolder, rows: list[dict[str, float]]) -> list[Score]:
    """Return the best score of each kind among the steps that have a checkpoint. `rows` are the run's metrics."""
    return best_scores(rows, set(map(step_of, run.complete_checkpoints())))


def best_checkpoint(run: RunFolder) -> str:
    """Return the path of the checkpoint that --best stands for."""
    if not run.complete_checkpoints():
        raise UserError(f"--best needs a run folder with checkpoints, but {run.path} has none")
    rows = run.read_metrics()
    if not (best := best_saved(run, rows)):
        raise UserError(f"no checkpoint of {run.path} has an evaluation score, so none is the best")
    if caveat := better_than(best[-1], rows):
        log.warning("--best takes step %d, which scored %.3g. %s", best[-1].step, best[-1].value, caveat)
    return str(run.checkpoint(best[-1].step))
