"""The JSON files of a model folder."""

import json
from pathlib import Path
from typing import Any

from megatron_easyppo.errors import UserError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_contradictions)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} cannot be read: it must hold a JSON object")
    return content


def read_as_transformers_does(path: Path) -> dict[str, Any]:
    """Read a file, and raise if transformers and vLLM could not. Their errors name neither the file nor the cause."""
    content = read_json(path)
    try:
        json.loads(path.read_text(encoding="utf-8"))
    except ValueError:
        raise UserError(f"transformers cannot read {path}: save it as UTF-8 without a byte-order mark") from None
    return content


def _without_contradictions(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a key that has two values. The last would win, so a setting pasted in above it would have no effect."""
    content = dict(pairs)
    for key, value in pairs:
        if value is not content[key] and value != content[key]:
            raise ValueError(f"it gives {key} twice, as {json.dumps(value)} and {json.dumps(content[key])}; delete one")
    return content
