"""Batching for the transformers engine: it samples once every stream that it waits for has asked.

So its batches, and with them its rounding, never depend on the speed of a tool or of a worker. An agent's stream is not
waited for, since it may ask several times at once, or be waiting for a process itself. It joins the next round.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import NoReturn

from megatron_easyppo.sampling.requests import Completion, Request

# Bounds the key-value cache. A larger group is still sampled in one piece.
MAX_ROWS = 64
_QUIET_SECONDS = 0.01  # without a new request, after which agents' requests are taken to have all arrived

type _Place = tuple[int, int]  # a stream's group, and its number in the order of opening


@dataclass(frozen=True)
class _Asked:
    place: _Place
    request: Request
    answer: asyncio.Future[Completion] = field(default_factory=asyncio.Future)


class Rounds:
    def __init__(self, sample: Callable[[list[Request]], Awaitable[list[Completion]]]) -> None:
        self._sample = sample
        self._numbers = count()
        self._awaited: set[_Place] = set()  # the open streams that a round waits for
        self._asked: list[_Asked] = []
        self._changed = asyncio.Event()

    def open_stream(self, group: int, is_agent: bool = False) -> "_Stream":
        place = group, next(self._numbers)
        if not is_agent:
            self._awaited.add(place)
        return _Stream(self, place, is_agent)

    async def ask(self, stream: "_Stream", request: Request) -> Completion:
        if not stream.is_agent:
            self._awaited.add(stream.place)  # again, if the episode's worker has died and another plays it anew
        self._asked.append(asked := _Asked(stream.place, request))
        self._changed.set()
        return await asked.answer

    def close(self, place: _Place) -> None:
        self._awaited.discard(place)
        self._changed.set()

    async def serve(self) -> NoReturn:
        while True:
            await self._changed.wait()
            self._changed.clear()
            if len(self._asked) < len(self._awaited):
                continue
            await self._let_agents_catch_up()
            self._asked = [asked for asked in self._asked if not asked.answer.cancelled()]
            if self._awaited <= {asked.place for asked in self._asked}:
                whole_round, self._asked = sorted(self._asked, key=lambda asked: asked.place), []
                for wave in _waves(whole_round):  # the tools and rewards of one wave run during the next
                    await self._answer(wave)

    async def _let_agents_catch_up(self) -> None:
        seen = len(self._awaited)
        while seen < len(self._asked) < MAX_ROWS:
            seen = len(self._asked)
            await asyncio.sleep(_QUIET_SECONDS)

    async def _answer(self, wave: list[_Asked]) -> None:
        outcomes: list[Completion] | list[Exception]
        try:
            outcomes = await self._sample([asked.request for asked in wave])
        except Exception as error:
            outcomes = [error] * len(wave)
        for asked, outcome in zip(wave, outcomes, strict=True):
            if asked.answer.cancelled():
                continue
            if isinstance(outcome, Completion):
                asked.answer.set_result(outcome)
            else:
                asked.answer.set_exception(outcome)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Stream:
    rounds: Rounds
    place: _Place
    is_agent: bool

    async def generate(self, request: Request) -> Completion:
        return await self.rounds.ask(self, request)

    def close(self) -> None:
        self.rounds.close(self.place)


def _waves(whole_round: list[_Asked]) -> list[list[_Asked]]:
    waves: list[list[_Asked]] = []
    for group in (list(same) for _, same in groupby(whole_round, lambda asked: asked.place[0])):
        if not waves or len(waves[-1]) + len(group) > MAX_ROWS:
            waves.append([])
        waves[-1] += group
    return waves
