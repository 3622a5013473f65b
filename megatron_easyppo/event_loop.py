"""This process's lasting event loop. It runs in a thread of its own, so that code which blocks can hand it work."""

import asyncio
import os
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from threading import Lock, Thread
from typing import Any

_starting = Lock()


def submit[T](work: Coroutine[Any, Any, T]) -> Future[T]:
    """Cancelling the future cancels the work."""
    with _starting:
        return asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))


def run[T](work: Coroutine[Any, Any, T]) -> T:
    """Wait for the result. It must not be called from a coroutine on the same loop."""
    return submit(work).result()


async def gather[T](*works: Coroutine[Any, Any, T]) -> list[T]:
    """Like asyncio's, but the first error cancels the rest, which might otherwise go on for hours."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


@cache
def _loop(_process: int) -> asyncio.AbstractEventLoop:
    """One for each process, as a forked child does not inherit its parent's thread."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="event loop", daemon=True).start()
    return loop
