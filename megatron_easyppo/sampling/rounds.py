"""Batching for the transformers engine: it samples once every open stream has asked.

So its batches, and with them its rounding, never depend on the speed of a tool or of a worker.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import count, groupby
from typing import NoReturn

from megatron_easyppo.sampling.requests import Completion, Request

# Bounds the key-value cache. A larger group is still sampled in one piece.
MAX_ROWS = 64

type _Place = tuple[int, int]  # a stream's group, and its number in the order of opening


class Rounds:
    def __init__(self, sample: Callable[[list[Request]], Awaitable[list[Completion]]]) -> None:
        self._sample = sample
        self._numbers = count()
        self._open: set[_Place] = set()
        self._asked: dict[_Place, tuple[Request, asyncio.Future[Completion]]] = {}
        self._changed = asyncio.Event()

    def open_stream(self, group: int) -> "_Stream":
        place = group, next(self._numbers)
        self._open.add(place)
        return _Stream(self, place)

    async def ask(self, place: _Place, request: Request) -> Completion:
        self._open.add(place)  # again, if the episode's worker has died and another plays it anew
        self._asked[place] = request, asyncio.Future()
        self._changed.set()
        return await self._asked[place][1]

    def close(self, place: _Place) -> None:
        self._open.discard(place)
        self._changed.set()

    async def serve(self) -> NoReturn:
        while True:
            await self._changed.wait()
            self._changed.clear()
            if len(self._asked) >= len(self._open):
                asked, self._asked = self._asked, {}
                for wave in _waves(sorted(asked)):  # the tools and rewards of one wave run during the next
                    await self._answer([asked[place] for place in wave])

    async def _answer(self, wave: list[tuple[Request, asyncio.Future[Completion]]]) -> None:
        outcomes: list[Completion] | list[Exception]
        try:
            outcomes = await self._sample([request for request, _ in wave])
        except Exception as error:
            outcomes = [error] * len(wave)
        for (_, answer), outcome in zip(wave, outcomes, strict=True):
            if answer.cancelled():
                continue
            if isinstance(outcome, Completion):
                answer.set_result(outcome)
            else:
                answer.set_exception(outcome)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Stream:
    rounds: Rounds
    place: _Place
    server: None = None

    async def generate(self, request: Request) -> Completion:
        return await self.rounds.ask(self.place, request)

    def close(self) -> None:
        self.rounds.close(self.place)


def _waves(places: list[_Place]) -> list[list[_Place]]:
    waves: list[list[_Place]] = []
    for group in (list(same) for _, same in groupby(places, lambda place: place[0])):
        if not waves or len(waves[-1]) + len(group) > MAX_ROWS:
            waves.append([])
        waves[-1] += group
    return waves
