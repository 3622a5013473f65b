"""The kinds of value that a key can have, and the base of every section."""

import difflib
import re
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]
Count = Annotated[int, Field(gt=0, le=10**9)]
CountOrZero = Annotated[int, Field(ge=0, le=10**9)]
# These limits are on what sizes a list in memory or starts processes, where a slip of the finger would fill a node.
SmallCount = Annotated[int, Field(gt=0, le=2**16)]
Seconds = Annotated[float, Field(gt=0, le=10**6)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]
# vLLM refuses temperatures above 2 and silently raises those below 0.01.
Temperature = Annotated[float, Field(ge=0.01, le=2)]


def _is_import_path(name: str) -> bool:
    return (":" in name or "." in name) and not name.endswith((".py", ":", "."))


def one_of(*names: str, own: str = "FUNCTION") -> AfterValidator:
    """Accept one of the names, or the import path of a user's function or class."""

    def check(name: str) -> str:
        if name in names or _is_import_path(name):
            return name
        guess = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name.lower(), names, n=1))
        raise ValueError(f"must be {', '.join(names)}, FILE.py:{own} or MODULE:{own}{guess}")

    return AfterValidator(check)


def names_mcp_servers(tool: str) -> bool:
    """Whether an entry of task.tools is a server's URL, a server's command, or a file that lists servers."""
    return tool.startswith(("http://", "https://", "mcp:")) or tool.lower().endswith(".json")


def _require_a_tool(entry: str) -> str:
    if not (entry in ("python", "search") or names_mcp_servers(entry) or _is_import_path(entry)):
        raise ValueError(
            "each must be python, search, FILE.py:FUNCTION, MODULE:FUNCTION, or for MCP servers a URL, mcp:COMMAND "
            "or FILE.json"
        )
    return entry


def _require_http(url: str) -> str:
    if not re.match(r"https?://[^/\s]+", url):
        raise ValueError("must begin with http:// or https://, and name a host")
    return url


def _require_increasing(bounds: list[float]) -> list[float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("must be [lowest, highest]")
    return bounds


ToolEntries = Annotated[list[Annotated[str, AfterValidator(_require_a_tool)]], BeforeValidator(_listed)]
Url = Annotated[str, AfterValidator(_require_http)]
Range = Annotated[list[float], Field(min_length=2, max_length=2), AfterValidator(_require_increasing)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )
