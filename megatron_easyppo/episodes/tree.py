"""An episode's segments as a tree, for people to read."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np

from megatron_easyppo.episodes.episode import Segment

type Decode = Callable[[list[int]], str]


@dataclass(frozen=True)
class Branch:
    depth: int
    title: str
    parts: list[str]  # its prompt, and then by turns what the model wrote and what it was shown


def branches(segments: list[Segment], decode: Decode) -> list[Branch]:
    """The segments in reading order, each followed by its children.

    A continuation has the depth of the segment that it continues.
    """
    children = defaultdict(list)
    for index, segment in enumerate(segments):
        children[segment.parent].append(index)
    found, pending = [], [(index, 0) for index in reversed(children[None])]
    while pending:
        index, depth = pending.pop()
        found.append(Branch(depth, _title(index, segments[index]), _parts(segments[index], decode)))
        in_order = sorted(children[index], key=lambda child: segments[child].is_continuation)
        pending += [(child, depth + (not segments[child].is_continuation)) for child in reversed(in_order)]
    return found


def as_text(segments: list[Segment], decode: Decode) -> str:
    return "\n".join(f"--- {branch.title} ---\n{''.join(branch.parts)}" for branch in branches(segments, decode))


def _title(index: int, segment: Segment) -> str:
    relation = "which continues" if segment.is_continuation else "under"
    place = "" if segment.parent is None else f", {relation} segment {segment.parent}"
    runs = [[number + 1 for _, number in run] for _, run in groupby(enumerate(segment.turn_numbers), _run_key)]
    turns = ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)
    sizes = f"{len(segment.tokens):,} tokens, of which {len(segment.rewards):,} are trained on"
    return f"segment {index}{place}: {'turns' if segment.turn_numbers[1:] else 'turn'} {turns}; {sizes}"


def _run_key(entry: tuple[int, int]) -> int:
    """A key for `groupby` that stays the same along a run of consecutive numbers."""
    place, number = entry
    return number - place


def _parts(segment: Segment, decode: Decode) -> list[str]:
    edges = [0, *(np.flatnonzero(np.diff(segment.action_mask)) + 1), len(segment.tokens)]
    return [decode(segment.tokens[start:end].tolist()) for start, end in pairwise(edges)]
