"""The trainer ranks of a job, and how they wait for each other."""

import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megatron_easyppo.cluster.sharing import share
from megatron_easyppo.errors import attempt, unwrap

# The launcher notices a dead or frozen process, so this only has to outlast the slowest rollout, load or save.
_LONG_TIMEOUT = timedelta(hours=24)
JOIN_TIMEOUT = timedelta(minutes=30)
_FAILURE_SECONDS = 10


class World:
    """One rank's connection to all trainer ranks, for waiting and for exchanging Python objects.

    Long waits happen on a gloo group of their own, never in a training collective, which has `timeout` seconds.
    The default group is left to Megatron's checkpoints, which use it from a thread while training goes on.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, gpu: int | None, timeout: float) -> None:
        self.rank, self.is_leader = rank, rank == 0
        self.device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self.claim_device()
        self._store = store
        store.set(f"joined/{rank}", "")
        store.wait([f"joined/{other}" for other in range(size)], JOIN_TIMEOUT)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_LONG_TIMEOUT)
        self._long_wait_group: Any = dist.new_group(timeout=_LONG_TIMEOUT)
        self._timeout = timedelta(seconds=timeout)
        self._short_wait_group: Any = dist.new_group(timeout=self._timeout)

    def claim_device(self) -> None:
        """Select this rank's GPU. Each thread that uses torch must, or it would take memory on the node's first GPU."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def barrier(self) -> None:
        """Wait for ranks that should arrive at about the same time. If one times out, the error names it."""
        dist.monitored_barrier(self._short_wait_group, self._timeout, wait_all_ranks=True)

    def wait_for_all(self) -> None:
        """Wait for ranks that may arrive much later, as after reading from disk or waiting for a server."""
        dist.barrier(self._long_wait_group)

    def on_all[T](self, compute: Callable[[], T]) -> list[T]:
        """Run `compute` on every rank, and return all results. If it raises a RunError on one rank, all ranks do.

        The ranks must call this at about the same time.
        """
        outcomes: list[Any] = [None] * self._short_wait_group.size()
        outcome = attempt(compute)
        self.barrier()
        dist.all_gather_object(outcomes, outcome, group=self._short_wait_group)
        return [unwrap(outcome) for outcome in outcomes]

    def gather_from_few[T](self, own: list[T]) -> list[T]:
        """Gather all ranks' items on rank 0, when most ranks have none. A collective would pad all to the largest."""
        senders = [rank for rank, has_any in enumerate(self.on_all(lambda: bool(own))) if rank and has_any]
        if self.rank in senders:
            dist.send_object_list([own], 0, self._short_wait_group)
        gathered = list(own) if self.is_leader else []
        for rank in senders if self.is_leader else ():
            received: list[Any] = [None]
            dist.recv_object_list(received, rank, self._short_wait_group)
            gathered += received[0]
        return gathered

    def from_leader[T](self, compute: Callable[[], T]) -> T:
        """Rank 0 computes, however long it takes; every rank gets its result or its RunError."""
        self.barrier()
        return unwrap(self.broadcast(attempt(compute) if self.is_leader else None))

    def broadcast(self, value: Any) -> Any:
        """Return rank 0's value on every rank, however long the others have to wait for it."""
        return share(value, self._long_wait_group)

    def all_have_failed(self) -> bool:
        """On a rank that has failed, return whether all ranks fail within a few seconds, and so can save together.

        This uses the store, since ranks that have not failed may be inside any collective.
        """
        self._store.add("failed", 1)
        deadline = time.monotonic() + _FAILURE_SECONDS
        while self._store.add("failed", 0) < self._long_wait_group.size():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True


def host_store(address: str) -> dist.TCPStore:
    """Start the job's TCPStore on a free port. Unlike torch's default, it listens on one interface only."""
    listener = socket.create_server((address, 0), backlog=4096)
    port = listener.getsockname()[1]
    return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
