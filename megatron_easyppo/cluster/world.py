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
_PATIENCE = timedelta(hours=24)
JOIN_TIMEOUT = timedelta(minutes=30)
_FAILURE_SECONDS = 10


class World:
    """Long waits happen on a gloo group of their own, never in a training collective, which has `timeout` seconds.

    The default group is left to Megatron's checkpoints, which use it from a thread while training goes on.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, gpu: int | None, timeout: float) -> None:
        self.rank, self.is_leader = rank, rank == 0
        self.device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self.claim_device()
        self._store = store
        store.set(f"joined/{rank}", "")
        store.wait([f"joined/{other}" for other in range(size)], JOIN_TIMEOUT)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_PATIENCE)
        self._patient: Any = dist.new_group(timeout=_PATIENCE)
        self._timeout = timedelta(seconds=timeout)
        self._punctual: Any = dist.new_group(timeout=self._timeout)

    def claim_device(self) -> None:
        """For each thread that uses torch: it would otherwise take memory on the node's first GPU."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def barrier(self) -> None:
        """For ranks that are in step. If one stays away, the error names it."""
        dist.monitored_barrier(self._punctual, self._timeout, wait_all_ranks=True)

    def wait_for_all(self) -> None:
        """For ranks that may be far apart, as after reading from disk or waiting for a server."""
        dist.barrier(self._patient)

    def on_all[T](self, compute: Callable[[], T]) -> list[T]:
        """Every rank's result, for ranks that are in step. If one raises a RunError, all do."""
        outcomes: list[Any] = [None] * self._punctual.size()
        outcome = attempt(compute)
        self.barrier()
        dist.all_gather_object(outcomes, outcome, group=self._punctual)
        return [unwrap(outcome) for outcome in outcomes]

    def gather_from_few[T](self, own: list[T]) -> list[T]:
        """All ranks' items on rank 0, where most have none. A collective would pad each rank's to the largest."""
        senders = [rank for rank, has_any in enumerate(self.on_all(lambda: bool(own))) if rank and has_any]
        if self.rank in senders:
            dist.send_object_list([own], 0, self._punctual)
        gathered = list(own) if self.is_leader else []
        for rank in senders if self.is_leader else ():
            received: list[Any] = [None]
            dist.recv_object_list(received, rank, self._punctual)
            gathered += received[0]
        return gathered

    def from_leader[T](self, compute: Callable[[], T]) -> T:
        """Rank 0 computes, however long it takes; every rank gets its result or its RunError."""
        self.barrier()
        return unwrap(self.broadcast(attempt(compute) if self.is_leader else None))

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value, however long the others have to wait for it."""
        return share(value, self._patient)

    def all_have_failed(self) -> bool:
        """For a rank that has failed: whether the others soon say the same, and so can still work together with it.

        It goes through the store, since ranks that have not failed may be inside any collective.
        """
        self._store.add("failed", 1)
        deadline = time.monotonic() + _FAILURE_SECONDS
        while self._store.add("failed", 0) < self._patient.size():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True


def host_store(address: str) -> dist.TCPStore:
    """On a free port, and unlike torch's own, on one interface only."""
    listener = socket.create_server((address, 0), backlog=4096)
    port = listener.getsockname()[1]
    return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
