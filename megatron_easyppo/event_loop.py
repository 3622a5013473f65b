"""This process's lasting event loop. It runs in a thread of its own, so that code which blocks can hand it work."""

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


async def first_of[T](*works: Coroutine[Any, Any, T]) -> T:
    """The result or the error of whichever ends first. The others are cancelled."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()


async def interruptible[T](work: Coroutine[Any, Any, T], check: Callable[[], None]) -> T:
    """`check` is called several times a second, and ends the work by raising."""
    task = asyncio.create_task(work)
    try:
        while not task.done():
            check()
            await asyncio.wait([task], timeout=0.2)
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)  # until it has tidied up
    check()  # it overrules: the signal that asks for a shutdown may have ended servers and workers too
    return task.result()


def spare_from_garbage_collection() -> None:
    """Exempt all present objects, since each full collection would hold up the loop to go through the libraries'."""
    gc.collect()
    gc.freeze()


class WaitingThread(Executor):
    """Runs what coroutines submit in the thread that waits for them.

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
    """One for each process, as a forked child does not inherit its parent's thread."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="event loop", daemon=True).start()
    return loop
