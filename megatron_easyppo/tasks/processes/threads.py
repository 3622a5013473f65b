"""Where a task process runs a function that is not `async`: in its main thread, or if that is taken, in another."""

import re
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, NoReturn

# How sqlite3, asyncio and tokenizers complain when one of their objects is used from a second thread.
_COMPLAINT = re.compile(r"same thread|main thread|event loop|already borrowed", re.IGNORECASE)


class NeedsTheMainThread(Exception):
    """The call was made in another thread, where it cannot work. Its result is void."""


class Threads:
    def __init__(self) -> None:
        self._for_the_main_thread: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._in_the_main_thread: Future[Any] | None = None
        self._this_thread = threading.local()
        self._notice_signal_handlers()

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # a call cannot be taken back
        if self._in_the_main_thread is None or self._in_the_main_thread.done():
            self._in_the_main_thread = future
            self._for_the_main_thread.put((call, future))
        else:
            threading.Thread(target=self._run_beside_the_main_thread, args=(call, future), daemon=True).start()
        return future

    def serve_in_the_main_thread(self) -> NoReturn:
        while True:
            call, future = self._for_the_main_thread.get()
            future.set_result(_outcome(call))

    def _run_beside_the_main_thread(self, call: Callable[[], Any], future: Future[Any]) -> None:
        self._this_thread.has_set_a_handler = False
        outcome = _outcome(call)
        has_complained = isinstance(outcome, Exception) and _COMPLAINT.search(str(outcome))
        future.set_result(NeedsTheMainThread() if self._this_thread.has_set_a_handler or has_complained else outcome)

    def _notice_signal_handlers(self) -> None:
        """Many graders limit their time with an alarm, whose handler only the main thread may set.

        They often catch the error that another thread gets, and would then score a right answer as wrong.
        """
        set_handler = signal.signal

        def noticing(*arguments: Any, **keywords: Any) -> Any:
            self._this_thread.has_set_a_handler = True
            return set_handler(*arguments, **keywords)

        signal.signal = noticing


def _outcome(call: Callable[[], Any]) -> Any:
    """Its result, or what it raised."""
    try:
        return call()
    except BaseException as error:  # even sys.exit fails only this call
        return error
