"""What a task process tells its pool, beside the results of calls."""

from dataclasses import dataclass
from enum import Enum, auto


@dataclass(frozen=True)
class Greeting:
    pid: int
    is_async: bool
    sources: dict[str, int]  # the checksums of the user's files, as this process has imported them
    findings: dict[str, str | None]  # what each task that it has started says of itself


class Unfinished(Enum):
    """Why a call has no result."""

    TIMED_OUT = auto()
    NEEDS_THE_MAIN_THREAD = auto()
