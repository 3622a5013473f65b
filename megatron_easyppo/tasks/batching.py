"""Gathering the requests of many episodes into batches, of which one is processed at a time."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from itertools import batched
from queue import SimpleQueue
from threading import Thread


class Batcher[Item, Result]:
    """A thread that passes `function` the items that arrived during its previous call, oldest first.

    `function` returns a result for each item. If it raises, the batch is tried in halves, so that one bad item does
    not fail the others. If both halves fail too, that is taken for an outage, and all of their items get the error.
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
                if error := self._call(batch):
                    self._isolate(batch, error)
                batch = {}

    def _isolate(self, failed: dict[Future[Result], Item], error: Exception) -> None:
        while len(failed) > 1:
            halves = [dict(half) for half in batched(failed.items(), math.ceil(len(failed) / 2))]
            failures = [(half, own_error) for half in halves if (own_error := self._call(half))]
            if len(failures) == 2:
                break
            failed, error = failures[0] if failures else ({}, error)
        for future in failed:
            future.set_exception(error)

    def _call(self, batch: dict[Future[Result], Item]) -> Exception | None:
        try:
            results = dict(zip(batch, self._function(list(batch.values())), strict=True))
        except Exception as error:
            return error
        for future, result in results.items():
            future.set_result(result)
        return None
