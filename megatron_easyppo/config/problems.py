"""Pydantic's validation errors, reworded as messages that name config keys."""

import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from megatron_easyppo.config.secrets import without_secrets

_PROBLEMS_SHOWN = 10
_SHORT = reprlib.Repr(maxlevel=2, maxstring=200, maxother=200)


def describe_problems(error: ValidationError, origins: Mapping[str, str]) -> list[str]:
    """Return a message for each error. `origins` names the file or the command line that set each key."""
    return [_describe(problem, origins) for problem in error.errors()[:_PROBLEMS_SHOWN]]


def _describe(problem: Any, origins: Mapping[str, str]) -> str:
    location = problem["loc"]
    reason = problem["msg"].removeprefix("Value error, ")
    if len(location) < 2:  # a rule between keys, which names them itself
        return reason
    key = ".".join(location if location[:2] == ("critic", "parallel") else location[:2])
    if problem["type"] == "missing":
        return f"{key} is required"
    description = f"{key} = {_SHORT.repr(without_secrets(problem['input']))}: {reason}"
    return f"{origins[key]}: {description}" if key in origins else description
