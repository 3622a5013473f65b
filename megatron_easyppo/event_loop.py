"""This process's long-lived event loop. It has its own thread, so that blocking code can hand it work."""

import asyncio
import gc
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from functools import cache, partial
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

_starting = Lock()


def submit[T](work: Coroutine[Any, Any, T]) -> Future[T]:
    """Start a coroutine on the event loop. Cancelling the returned future cancels the coroutine."""
    with _starting:
        return asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))


def run[T](work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the event loop and wait for its result. Never call this from the loop's own thread."""
    return submit(work).result()


async def gather[T](*works: Coroutine[Any, Any, T]) -> list[T]:
    """Like `asyncio.gather`, but the first error cancels the rest, which might otherwise run for hours."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def first_of[T](*works: Coroutine[Any, Any, T]) -> T:
    """Return the result, or raise the error, of whichever coroutine ends first. The others are cancelled."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()


async def interruptible[T](work: Coroutine[Any, Any, T], check: Callable[[], None]) -> T:
    """Await `work` while calling `check` several times a second. If `check` raises, the work is cancelled."""
    task = asyncio.create_task(work)
    try:
        while not task.done():
            check()
            await asyncio.wait([task], timeout=0.2)
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)  # wait until the task has cleaned up
    check()  # a shutdown request overrides the task's error, as its signal may have ended servers and workers too
    return task.result()


def spare_from_garbage_collection() -> None:
    """Exempt all existing objects from garbage collection.

    Each full collection would otherwise stall the event loop while it scans the libraries' objects.
    """
    gc.collect()
    gc.freeze()


class WaitingThread(Executor):
    """An executor that runs the calls that coroutines submit in the thread that waits for those coroutines.

    That is a rank's main thread, which alone may take part in collectives and whose OpenMP threads already exist.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((partial(function, *arguments, **keywords), future))
        return future

    def wait_for[T](self, awaited: Future[T]) -> T:
        awaited.add_done_callback(lambda _: self._calls.put(None))
        while not awaited.done():
            if entry := self._calls.get():
                self._run(*entry)
        return awaited.result()

    @staticmethod
    def _run(call: Callable[[], Any], future: Future[Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)


@cache
def _loop(_process: int) -> asyncio.AbstractEventLoop:
    """Start one loop for each process id, because a forked child does not inherit its parent's thread."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="event loop", daemon=True).start()
    return loop
