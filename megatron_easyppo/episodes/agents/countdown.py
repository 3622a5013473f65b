"""A time limit that can be paused."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class Countdown:
    """Sets `expired` after `seconds` of running time. It does not run before `start`, or while it is paused."""

    def __init__(self, seconds: float) -> None:
        self.expired = asyncio.Event()
        self._seconds_left = seconds
        self._pauses = 1
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._resume()

    def stop(self) -> None:
        self._pause()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._pause()
        try:
            yield
        finally:
            self._resume()

    def shorten_to(self, seconds: float) -> None:
        with self.paused():
            self._seconds_left = min(self._seconds_left, seconds)

    def _pause(self) -> None:
        self._pauses += 1
        if self._timer:
            self._seconds_left = self._timer.when() - asyncio.get_running_loop().time()
            self._timer.cancel()
            self._timer = None

    def _resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self._timer = asyncio.get_running_loop().call_later(self._seconds_left, self.expired.set)
