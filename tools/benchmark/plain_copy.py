"""The yardstick of a weight sync: the same bytes over the same transport, as one flat buffer."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from measuring import seconds

from megatron_easyppo.cluster.launch import Launch

_MOST_BYTES = 2**30  # a larger model's time is scaled up from this


def plain_copy_seconds(launch: Launch, device: torch.device, group: Any, size: int) -> list[float]:
    """Every rank calls it. NCCL is measured between the trainer's own ranks, so it needs two."""
    kind = launch.placement.transport if launch.servers else "ipc"
    if (group.size() == 1) if kind == "nccl" else dist.get_rank():
        return []
    source, target = torch.ones(2, min(size, _MOST_BYTES), dtype=torch.uint8, device=device)
    path = launch.scratch / "plain_copy"

    def through_a_file() -> None:
        path.write_bytes(source.cpu().numpy().data)
        target.copy_(torch.from_file(str(path), size=len(target), dtype=torch.uint8))
        path.unlink()

    copies: dict[str, Callable[[], Any]] = {
        "ipc": lambda: target.copy_(source),
        "files": through_a_file,
        "nccl": lambda: dist.broadcast(source, 0, group),
    }
    copy = _over_gloo(source, target) if kind == "gloo" else copies[kind]
    return [seconds(copy, device) * size / len(source) for _ in range(6)][1:]


def _over_gloo(*ends: torch.Tensor) -> Callable[[], Any]:
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        pair: list[Any] = list(pool.map(lambda rank: dist.ProcessGroupGloo(store, rank, 2, timedelta(hours=1)), (0, 1)))
    return lambda: [work.wait() for work in [group.broadcast(end, 0) for group, end in zip(pair, ends, strict=True)]]
