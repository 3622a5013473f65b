"""Which sequences each data-parallel rank takes, and which of them go through the model together."""

import heapq
import math
import random
from collections.abc import Callable, Sequence


def distribute(
    lengths: Sequence[int],
    ranks: int,
    budget: int,
    count_multiple: int = 1,
    costs: Sequence[float] | None = None,
    owners: Sequence[int] | None = None,
    seed: int | None = None,
    largest: Callable[[int], int] = lambda own: own,
) -> list[list[list[int]]]:
    """For each rank, its micro-batches, as indices into `lengths`. The ranks' sums of `costs` are nearly equal.

    A sequence longer than the budget goes alone. Every rank has the same number of micro-batches, some perhaps empty.
    With `owners`, each sequence goes to that rank, whatever it costs. With a `seed`, ties are broken at random.
    `largest` takes a number's maximum over all teams of ranks, so that they agree on the number of micro-batches.
    """
    if owners is None:
        order = list(range(len(lengths)))
        if seed is not None:
            random.Random(seed).shuffle(order)
        shares = _balance(order, costs or lengths, ranks)
        shares = [shares[(rank + (seed or 0)) % ranks] for rank in range(ranks)]
    else:
        shares = [[] for _ in range(ranks)]
        for index, owner in enumerate(owners):
            shares[owner].append(index)
    count = largest(max(1, *(math.ceil(sum(min(lengths[i], budget) for i in share) / budget) for share in shares)))
    while True:
        count += -count % count_multiple
        packs = [_balance(share, lengths, count) for share in shares]
        overfull = sum(len(pack) > 1 and sum(lengths[i] for i in pack) > budget for rank in packs for pack in rank)
        if not largest(overfull):
            return packs
        count += 1 + count // 64


def _balance(items: Sequence[int], weights: Sequence[float], count: int) -> list[list[int]]:
    """Divide the items among `count` bins: the heaviest goes first, and each goes into the lightest bin so far."""
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = [(0.0, index) for index in range(count)]
    for item in sorted(items, key=lambda item: -weights[item]):
        load, lightest = loads[0]
        bins[lightest].append(item)
        heapq.heapreplace(loads, (load + weights[item], lightest))
    return bins


def bundle(lengths: Sequence[int], shared: Sequence[int], limit: float) -> list[list[int]]:
    """Group neighbouring sequences that share a long prefix, up to `limit` tokens in a group, to pack them together.

    `shared` has the length of the prefix that each sequence shares with the one before it.
    """
    bundles: list[list[int]] = []
    room = 0.0
    for index, length in enumerate(lengths):
        if length > room or shared[index] < length / 10:
            bundles.append([])
            room = limit
        bundles[-1].append(index)
        room -= length
    return bundles
