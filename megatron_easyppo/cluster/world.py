"""The trainer ranks of a job, and how they wait for each other."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# The launcher notices a dead process, so this only has to outlast the slowest rollout or save.
_PATIENCE = timedelta(hours=24)


class World:
    """Long waits happen on a gloo group of their own: NCCL gives up after ten minutes."""

    def __init__(self, rendezvous: str, rank: int, size: int, gpu: int | None) -> None:
        self.is_leader = rank == 0
        self.device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        if gpu is not None:
            torch.cuda.set_device(gpu)
        # Megatron's checkpoints exchange host objects on the default group, so it has gloo as well.
        backend = "gloo" if gpu is None else "cpu:gloo,cuda:nccl"
        dist.init_process_group(backend, init_method=rendezvous, rank=rank, world_size=size, timeout=_PATIENCE)
        self._waiting: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def barrier(self) -> None:
        dist.barrier(self._waiting)

    def from_leader[T](self, compute: Callable[[], T]) -> T:
        """Rank 0 computes; every rank gets the result."""
        result: list[Any] = [compute() if self.is_leader else None]
        dist.broadcast_object_list(result, src=0, group=self._waiting)
        return result[0]

    def release_cached_memory(self) -> None:
        """Return to the driver what torch's allocator holds unused, on every rank, before a server claims it."""
        torch.cuda.empty_cache()
        self.barrier()
