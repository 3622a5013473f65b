"""Which nodes and GPUs the trainer ranks and the vLLM servers take, and so how weights travel between them."""

import math
from dataclasses import dataclass
from typing import Literal

from megatron_easyppo.config import Config
from megatron_easyppo.errors import UserError

Transport = Literal["ipc", "nccl", "files", "gloo"]


@dataclass(frozen=True)
class Device:
    node: int
    gpu: int | None  # among those that the node shows to the job; None is the CPU


@dataclass(frozen=True)
class Placement:
    ranks: list[Device]  # rank 0 is on node 0
    servers: list[list[Device]]  # a server's devices are on one node
    transport: Transport


def place(config: Config, gpus: list[int]) -> Placement:
    """`gpus` counts each node's."""
    if any(gpus) and not all(gpus):
        raise UserError(f"node {gpus.index(0)} has no GPU, while others have")
    ranks, servers = _on_gpus(config, gpus) if any(gpus) else _on_cpus(config, len(gpus))
    training, sampling = {device.node for device in ranks}, {server[0].node for server in servers}
    if idle := sorted(set(range(len(gpus))) - training - sampling):
        raise UserError(
            f"the nodes of rank {idle} would be idle: raise parallel.data or rollout.replicas, or ask for fewer"
        )

    separate, on_gpus = config.rollout.placement == "separate", any(gpus)
    if separate and not config.rollout.sync_via_files:
        return Placement(ranks, servers, "nccl" if on_gpus else "gloo")
    if unfed := sorted(sampling - training):
        raise UserError(
            f"the nodes of rank {unfed} would have a vLLM server but no trainer rank to hand it weights: "
            "set rollout.placement=separate, without rollout.sync_via_files"
        )
    # A rank can share only the memory of its own GPU.
    shareable = on_gpus and not config.rollout.sync_via_files and {d for s in servers for d in s} <= set(ranks)
    return Placement(ranks, servers, "ipc" if shareable else "files")


def _on_gpus(config: Config, gpus: list[int]) -> tuple[list[Device], list[list[Device]]]:
    parallel, rollout = config.parallel, config.rollout
    replica_ranks, separate = parallel.tensor * parallel.pipeline, rollout.placement == "separate"
    devices = [Device(node, gpu) for node, count in enumerate(gpus) for gpu in range(count)]

    if not separate:
        room = gpus
    elif len(gpus) == 1:
        room = rollout.widths
    elif parallel.data:
        spare = devices[replica_ranks * parallel.data :]
        room = [sum(device.node == node for device in spare) for node in range(len(gpus))]
    else:
        room = gpus[-(len(gpus) // 2) :]
    # Separate servers fill the nodes from the end, and leave the trainer the start.
    servers = _pack(_widths(config, sum(count // rollout.widths[0] for count in room)), gpus, from_the_end=separate)

    taken = {device for server in servers for device in server} if separate else set()
    available = [device for device in devices if device not in taken]
    count = replica_ranks * (parallel.data or max(1, len(available) // replica_ranks))
    if count > len(available) or (count < len(available) and parallel.data is None):
        raise UserError(
            f"parallel.tensor x parallel.pipeline x parallel.data is {count}, but the trainer has {len(available)} GPUs"
            + (f" after {len(taken)} go to rollouts" if taken else "")
        )
    ranks = available[:count]
    if ranks[0].node != 0:
        raise UserError("the vLLM servers would take all of node 0, where the first trainer rank must run")
    for first in range(0, count, parallel.tensor):
        nodes = {device.node for device in ranks[first : first + parallel.tensor]}
        if len(nodes) > 1 and sum(gpus[node] for node in nodes) != parallel.tensor:
            raise UserError(
                f"with parallel.tensor={parallel.tensor}, a group of ranks would straddle the nodes {sorted(nodes)} "
                "and be slow: choose a size that divides the trainer's GPUs on each node"
            )
    return ranks, servers


def _pack(widths: list[int], gpus: list[int], from_the_end: bool) -> list[list[Device]]:
    """Widest first, each on the first node with room."""
    free = [[Device(node, gpu) for gpu in range(count)] for node, count in enumerate(gpus)]
    if from_the_end:
        free = [devices[::-1] for devices in free[::-1]]
    servers = []
    for width in sorted(widths, reverse=True):
        if not (devices := next((devices for devices in free if len(devices) >= width), None)):
            raise UserError(
                f"rollout.replicas x rollout.tensor_parallel is {sum(widths)}, but there are {sum(gpus)} GPUs"
                + (f", at most {max(gpus)} on a node, and a server cannot span nodes" if len(gpus) > 1 else "")
            )
        servers.append(devices[:width])
        del devices[:width]
    return [server[::-1] for server in servers[::-1]] if from_the_end else servers


def _on_cpus(config: Config, nodes: int) -> tuple[list[Device], list[list[Device]]]:
    """Ranks are spread from the first node, and servers from the last."""
    widths = _widths(config, 1)
    servers = [[Device(nodes - 1 - index % nodes, None)] * width for index, width in enumerate(widths)]
    to_fill = max(1, nodes - len(servers)) if config.rollout.placement == "separate" else nodes
    replica_ranks = config.parallel.tensor * config.parallel.pipeline
    count = replica_ranks * (config.parallel.data or math.ceil(to_fill / replica_ranks))
    return [Device(rank * min(nodes, count) // count, None) for rank in range(count)], servers


def _widths(config: Config, default_replicas: int) -> list[int]:
    """Each server's tensor parallel size."""
    rollout = config.rollout
    if rollout.engine != "vllm":
        return []
    if isinstance(rollout.tensor_parallel, list):
        return rollout.tensor_parallel
    return [rollout.tensor_parallel] * (rollout.replicas or max(1, default_replicas))
