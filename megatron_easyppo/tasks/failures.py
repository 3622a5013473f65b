"""A call to a reward or a tool that gave no result, and whether it is worth making again."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from megatron_easyppo.config.secrets import without_secrets

# The classes, by name, with which openai, anthropic, httpx, aiohttp, requests and urllib report an outage.
_OUTAGES = {
    "ConnectionError",
    "TimeoutError",
    "APIConnectionError",
    "TransportError",
    "ClientConnectionError",
    "ClientPayloadError",
    "ChunkedEncodingError",
    "IncompleteRead",
    "Timeout",
    "URLError",
}
_FIRST_DELAY_SECONDS = 1
_LONGEST_REQUESTED_DELAY_SECONDS = 300


@dataclass(frozen=True)
class Failure:
    reason: str
    # True for an outage, a rate limit or a crash. Anything else would happen again to the same input.
    is_transient: bool = False
    requested_delay: float = 0.0  # in seconds, from the server's Retry-After header

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Classify an error. Secrets are removed from its text, which may quote a URL and is saved with the episode."""
        while isinstance(error, BaseExceptionGroup):  # as a task group raises, whose own message names no cause
            error = error.exceptions[0]
        reason = without_secrets(f"{type(error).__name__}: {error}")
        for cause in _causes(error):
            if status := _http_status(cause):
                return cls(reason, is_transient_status(status), _requested_delay(cause))
            if _is_outage(cause):
                return cls(reason, is_transient=True)
        return cls(reason)


CRASH = Failure("its process crashed or was killed", is_transient=True)


async def with_retries[T](
    call: Callable[[], Awaitable[T]], retries: int, result_of: Callable[[T], object] = lambda outcome: outcome
) -> T:
    """Call again while the result is a transient failure, each time after a longer delay."""
    outcome = await call()
    for retry in range(retries):
        if not (isinstance(result := result_of(outcome), Failure) and result.is_transient):
            break
        delay = max(_FIRST_DELAY_SECONDS * 4**retry, result.requested_delay)
        await asyncio.sleep(delay * random.uniform(1, 1.25))  # so that calls that failed together come back apart
        outcome = await call()
    return outcome


def is_transient_status(status: int) -> bool:
    """Whether an HTTP status reports a timeout, a rate limit or a server error."""
    return status in (408, 429) or status >= 500


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and those that it was raised from."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        yield cause
        seen.append(cause)
        cause = cause.__cause__


def _is_outage(error: BaseException) -> bool:
    return any(kind.__name__ in _OUTAGES for kind in type(error).__mro__)


def _http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    candidates = (getattr(holder, name, None) for holder in (error, response) for name in ("status_code", "status"))
    return next((status for status in candidates if isinstance(status, int) and 400 <= status < 600), None)


def _requested_delay(error: BaseException) -> float:
    headers: Any = getattr(getattr(error, "response", error), "headers", None) or {}
    seconds = str(headers.get("Retry-After", ""))
    return min(float(seconds), _LONGEST_REQUESTED_DELAY_SECONDS) if seconds.isdecimal() else 0.0
