"""How far a batch's sampling has come, for a rollout that takes long."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

from megatron_easyppo import progress
from megatron_easyppo.episodes.rows import EpisodeRow
from megatron_easyppo.errors import RunError

log = logging.getLogger(__name__)

TERMINAL_SECONDS = 3.0  # between updates
FIRST_LOG_SECONDS = 60.0
LOG_SECONDS = 300.0  # between the later lines of a log


class RolloutProgress:
    def __init__(self, title: str, episodes: int, most_tokens: int) -> None:
        """`most_tokens` is the length limit of one episode."""
        self._title = title
        self._episodes = episodes
        self._most_tokens = most_tokens
        self._started = time.monotonic()
        self._done = 0
        self._finished_tokens = 0

    def add(self, episode: EpisodeRow) -> None:
        self._done += 1
        self._finished_tokens += episode.action_count

    async def show(self, generated_tokens: Callable[[], Awaitable[float | None]]) -> NoReturn:
        """Report the progress at intervals, until cancelled.

        `generated_tokens` gives the engine's running count, if it has one. A short rollout never calls it.
        """
        on_terminal = progress.is_on_terminal()
        pause = TERMINAL_SECONDS if on_terminal else FIRST_LOG_SECONDS
        try:
            while True:
                await asyncio.sleep(pause)
                line = self.line(await _rate_of(generated_tokens))
                if on_terminal:
                    progress.show_detail(line)
                else:
                    log.info("%s", line)
                    pause = LOG_SECONDS
        finally:
            progress.show_detail("")

    def line(self, rate: float | None) -> str:
        """The progress as a line of text.

        Without the engine's `rate`, that of the finished episodes' tokens is used.
        """
        elapsed, left = time.monotonic() - self._started, self._episodes - self._done
        rate = self._finished_tokens / elapsed if rate is None else rate
        cells = [f"{self._title}: {self._done:,} of {self._episodes:,} episodes done"]
        cells += [f"{rate:,.0f} tokens/s"] if rate else []
        # Episodes run side by side, so the first to finish say little. The length limit then gives the better bound.
        estimates = [elapsed * left / self._done] if self._done else []
        estimates += [left * self._most_tokens / rate] if rate else []
        return ", ".join(cells + ([f"about {_duration(min(estimates))} left"] if estimates else []))


async def _rate_of(count: Callable[[], Awaitable[float | None]]) -> float | None:
    """The growth of `count` per second over the next few seconds, or None if it cannot be read.

    A server that does not answer is left for the sampling itself to report.
    """
    before = after = None
    with suppress(RunError):
        before = await count()
    started = time.monotonic()
    await asyncio.sleep(TERMINAL_SECONDS)
    with suppress(RunError):
        after = await count()
    return None if before is None or after is None else (after - before) / (time.monotonic() - started)


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
