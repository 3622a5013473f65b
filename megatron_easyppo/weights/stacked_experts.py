"""A layer's experts as two stacked tensors, which is how some checkpoints, and transformers in memory, hold them.

The weight table has a row for each expert instead, so that no tensor grows with their number.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor

_ONE_EXPERT = re.compile(r"(?<=\.experts\.)\d+\.(gate|up|down)_proj\.weight$")


def unstacked(name: str, shape: Sequence[int]) -> dict[str, Any]:
    """The table's names for what a tensor holds, each with its index into that tensor."""
    prefix, _, last = name.rpartition(".")
    if not prefix.endswith(".experts") or len(shape) != 3:
        return {name: ...}
    half = shape[1] // 2
    parts = {"gate_proj": slice(half), "up_proj": slice(half, None)} if last == "gate_up_proj" else {last: slice(None)}
    return {f"{prefix}.{e}.{part}.weight": (e, rows) for e in range(shape[0]) for part, rows in parts.items()}


def stacked(tensors: Iterable[tuple[str, Tensor]], experts: int) -> Iterator[tuple[str, Tensor]]:
    """Stack each layer's experts, as the inverse of `unstacked`. The tensors must come in the table's order."""

    def stack_of(item: tuple[str, Tensor]) -> str:
        return _ONE_EXPERT.sub(lambda match: "down_proj" if match[1] == "down" else "gate_up_proj", item[0])

    for name, members in groupby(tensors, stack_of):
        first_name, first = next(members)
        if first_name == name:
            yield name, first
            continue
        stack = first.new_empty(experts * (2 if name.endswith("gate_up_proj") else 1), *first.shape)
        stack[0] = first
        for slot, (_, tensor) in zip(stack[1:], members, strict=True):
            slot.copy_(tensor)
        yield name, stack.view(experts, -1, first.shape[1])
