"""The order of the training prompts. It depends only on the seed and the position, so a resume needs no other state."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np


class Order:
    """An endless weighted mix of parts (files or data sources), each shuffled anew for each of its own epochs."""

    def __init__(self, parts: Sequence[np.ndarray], weights: Sequence[float], seed: int) -> None:
        """Each part lists the indices of its prompts. The weights are above 0."""
        self._parts = parts
        self._seed = seed
        self._shares = [Fraction(weight) / sum(map(Fraction, weights)) for weight in weights]
        self._shuffles: dict[int, tuple[int, np.ndarray]] = {}  # by part, its latest epoch and that epoch's order

    def indices(self, position: int, count: int) -> list[int]:
        return [self._draw(part, number) for part, number in self._schedule(position, position + count)]

    def _schedule(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """For each position, yield the part that supplies its prompt, and how many prompts that part supplied before.

        A part's nth prompt is due at the time (n + 1/2) / share, so any stretch has each part in nearly its share.
        """
        shares, half = self._shares, Fraction(1, 2)
        earlier = max(0, start - len(shares))  # a time by which no more than `start` prompts have been due
        given = [math.ceil(earlier * share - half) for share in shares]
        for position in range(sum(given), stop):
            part = min(range(len(shares)), key=lambda part: (given[part] + half) / shares[part])
            if position >= start:
                yield part, given[part]
            given[part] += 1

    def _draw(self, part: int, number: int) -> int:
        epoch, place = divmod(number, len(self._parts[part]))
        if part not in self._shuffles or self._shuffles[part][0] != epoch:
            # The legacy generator is the one whose stream numpy promises never to change.
            generator = np.random.RandomState([self._seed, epoch, part] if part else [self._seed, epoch])
            self._shuffles[part] = epoch, generator.permutation(len(self._parts[part]))
        return int(self._parts[part][self._shuffles[part][1][place]])
