"""Which GPUs of a node the trainer ranks and the vLLM servers take."""

from dataclasses import dataclass

from megatron_easyppo.config import Config
from megatron_easyppo.errors import UserError


@dataclass(frozen=True)
class Placement:
    ranks: list[int | None]  # each trainer rank's GPU; None is the CPU
    servers: list[list[int]]  # each vLLM server's GPUs


def place(config: Config, gpus: int) -> Placement:
    parallel, rollout = config.parallel, config.rollout
    replica_ranks = parallel.tensor * parallel.pipeline
    has_servers = rollout.engine == "vllm"
    if not gpus:
        ranks, replicas = replica_ranks * (parallel.data or 1), has_servers * (rollout.replicas or 1)
        return Placement([None] * ranks, [[] for _ in range(replicas)])

    separate = rollout.placement == "separate"
    width = rollout.tensor_parallel
    replicas = has_servers * (rollout.replicas or (1 if separate else max(1, gpus // width)))
    if replicas * width > gpus:
        raise UserError(f"rollout.replicas x rollout.tensor_parallel is {replicas * width}, but there are {gpus} GPUs")
    available = gpus - separate * replicas * width
    ranks = replica_ranks * (parallel.data or max(1, available // replica_ranks))
    if ranks > available or (ranks < available and parallel.data is None):
        raise UserError(
            f"parallel.tensor x parallel.pipeline x parallel.data is {ranks}, but the trainer has {available} GPUs"
            + (f" after {gpus - available} go to rollouts" if available < gpus else "")
        )
    first = available if separate else 0
    servers = [list(range(first + index * width, first + (index + 1) * width)) for index in range(replicas)]
    return Placement(list(range(ranks)), servers)
