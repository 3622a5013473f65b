"""Settings by dotted key, such as `run.steps`, and the nested mappings that they stand for."""

from collections.abc import Mapping
from typing import Any


def with_settings(tree: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `tree` with these values. A whole mapping is set before any of its entries."""
    for key in sorted(settings, key=lambda key: key.count(".")):
        tree = _with_value(tree, key.split("."), settings[key])
    return tree


def _with_value(tree: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    name, *rest = path
    mapping = tree if isinstance(tree, dict) else {}
    return mapping | {name: _with_value(mapping.get(name), rest, value)}
