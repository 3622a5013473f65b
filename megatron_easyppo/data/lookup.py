"""Looking up a row's columns by name, in any letter case. A dot in a name reaches into a nested column."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from megatron_easyppo.data.values import parsed


class Column(NamedTuple):
    name: str  # as the row spells it
    value: Any


@lru_cache(maxsize=4096)
def folded(name: Any) -> str:
    return str(name).strip().lower().replace(" ", "_")


def find(row: dict[str, Any], keys: Sequence[str]) -> Column | None:
    """The column for the first of `keys` that the row has. An exact name is preferred to another letter case."""
    names = _by_folded_name(tuple(row))
    for key in keys:
        if (name := key if key in row else names.get(folded(key))) is not None:
            return Column(name, row[name])
        outer, _, inner = key.partition(".")
        if inner and (holder := find(row, [outer])) and (found := find(_children(holder.value), [inner])):
            return Column(f"{holder.name}.{found.name}", found.value)
    return None


def value_of(row: dict[str, Any], *keys: str) -> Any:
    found = find(row, keys)
    return found.value if found else None


def has_column(header: Iterable[str], keys: Sequence[str]) -> bool:
    return any(folded(name) in (folded(key), folded(key.partition(".")[0])) for name in header for key in keys)


@lru_cache(maxsize=256)
def _by_folded_name(names: tuple[str, ...]) -> dict[str, str]:
    return {folded(name): name for name in names}


def _children(value: Any) -> dict[str, Any]:
    value = parsed(value)
    if isinstance(value, list):
        return {str(position): child for position, child in enumerate(value)}
    return value if isinstance(value, dict) else {}
