"""Calls from many episodes, gathered into one call at a time."""

from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread


class Batcher[Item, Result]:
    """A thread that passes `function` the items that arrived during its previous call, oldest first.

    `function` returns a result for each item. If it raises, every item of that batch gets the error.
    """

    def __init__(self, function: Callable[[list[Item]], list[Result]], max_items: int) -> None:
        self._function, self._max_items = function, max_items
        self._waiting: SimpleQueue[tuple[Item, Future[Result]] | None] = SimpleQueue()  # None ends the thread
        # As a daemon, it cannot hold up a shutdown while it waits for a server.
        Thread(target=self._serve, daemon=True).start()

    def submit(self, item: Item) -> Future[Result]:
        future: Future[Result] = Future()
        self._waiting.put((item, future))
        return future

    def close(self) -> None:
        self._waiting.put(None)

    def _serve(self) -> None:
        batch: dict[Future[Result], Item] = {}
        while entry := self._waiting.get():
            item, future = entry
            if future.set_running_or_notify_cancel():
                batch[future] = item
            if batch and (len(batch) == self._max_items or self._waiting.empty()):
                self._call(batch)
                batch = {}

    def _call(self, batch: dict[Future[Result], Item]) -> None:
        try:
            results = dict(zip(batch, self._function(list(batch.values())), strict=True))
        except Exception as error:
            for future in batch:
                future.set_exception(error)
        else:
            for future, result in results.items():
                future.set_result(result)
