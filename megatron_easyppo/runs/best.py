"""The checkpoint with the best evaluation score. It follows from the metrics, so every release's runs have one."""

import logging
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from statistics import fmean

from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.folder import RunFolder, step_of

log = logging.getLogger(__name__)

# A metric of every step since a resume or a fork changed how responses are scored: the first such step.
COMPARABLE_SINCE = "reward/comparable_since"


@dataclass(frozen=True)
class Score:
    step: int
    kind: tuple[int, tuple[str, ...]]  # only scores of one kind can be compared: since when, and on which files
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
    """A sentence on a higher score that has no checkpoint, if there is one."""
    peak = max((score for score in scores(rows) if score.kind == best.kind), key=lambda score: score.value)
    which = f"Step {peak.step}, which has no checkpoint," if peak.step else "The starting model"
    return f"{which} scored {peak.value:.3g}." if peak.value > best.value else ""


def best_saved(run: RunFolder) -> list[Score]:
    return best_scores(run.read_metrics(), set(map(step_of, run.complete_checkpoints())))


def best_checkpoint(run: RunFolder) -> str:
    """Return the path of the checkpoint that --best stands for."""
    if not run.complete_checkpoints():
        raise UserError(f"--best needs a run folder with checkpoints, which {run.path} is not")
    if not (best := best_saved(run)):
        raise UserError(f"no checkpoint of {run.path} has an evaluation score, so none is the best")
    if caveat := better_than(best[-1], run.read_metrics()):
        log.warning("--best takes step %d, which scored %.3g. %s", best[-1].step, best[-1].value, caveat)
    return str(run.checkpoint(best[-1].step))
