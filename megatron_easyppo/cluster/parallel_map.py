"""Ways to share a large read, such as hashing a checkpoint, among threads, nodes or ranks."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import torch.distributed as dist

from megatron_easyppo.cluster.nodes import Peers
from megatron_easyppo.cluster.world import World
from megatron_easyppo.errors import attempt, unwrap

# Each thread may hold one of a model's largest tensors.
_MOST_THREADS = 8
_LONGEST_READ_SECONDS = 24 * 3600


class ParallelMap(Protocol):
    def __call__[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """The function's result for each item, in their order."""


def on_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as pool:
        return list(pool.map(function, items))


def on_nodes(peers: Peers) -> ParallelMap:
    """Return a map that shares the items among the nodes.

    Every launcher must call it with the same items, and gets all results or the same error.
    """

    def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        share = items[peers.rank :: len(peers.nodes)]
        return interleave(peers.on_all(lambda: on_threads(function, share), _LONGEST_READ_SECONDS))

    return parallel_map


def on_ranks(world: World) -> ParallelMap:
    """Return a map that shares the items among the ranks.

    Every rank must call it with the same items, and gets all results or the same error.
    """

    def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        share = items[world.rank :: dist.get_world_size()]
        outcome = attempt(lambda: [function(item) for item in share])
        world.wait_for_all()
        return interleave(world.on_all(lambda: unwrap(outcome)))

    return parallel_map


def interleave[R](shares: list[list[R]]) -> list[R]:
    """The results in their items' order, given that share n was made from `items[n :: len(shares)]`."""
    return [shares[index % len(shares)][index // len(shares)] for index in range(sum(map(len, shares)))]
