"""Which nodes and GPUs the trainer ranks and the vLLM servers take, and so how weights travel between them."""

import math
from dataclasses import dataclass
from itertools import batched
from typing import Literal

from megatron_easyppo.config import Config
from megatron_easyppo.errors import UserError

Transport = Literal["ipc", "nccl", "files", "gloo"]
PLAN_HINT = ". `megatron-easyppo plan` lists layouts that fit"


@dataclass(frozen=True)
class Device:
    node: int
    gpu: int | None  # among those that the node shows to the job; None is the CPU


@dataclass(frozen=True)
class Placement:
    ranks: list[Device]  # rank 0 is on node 0
    servers: list[list[Device]]  # a server that spans nodes has equally many devices on each
    transport: Transport


def place(config: Config, gpus: list[int]) -> Placement:
    """Assign devices to the trainer ranks and the vLLM servers. `gpus` is the number of GPUs on each node."""
    if any(gpus) and not all(gpus):
        raise UserError(f"node {gpus.index(0)} has no GPU, but other nodes of this job do")
    ranks, servers = _on_gpus(config, gpus) if any(gpus) else _on_cpus(config, len(gpus))
    training, sampling = {device.node for device in ranks}, {device.node for server in servers for device in server}
    if idle := sorted(set(range(len(gpus))) - training - sampling):
        raise UserError(
            f"the nodes of rank {idle} would be idle: raise parallel.data or rollout.replicas, or ask for fewer nodes"
        )

    separate, on_gpus = config.rollout.placement == "separate", any(gpus)
    if separate and not config.rollout.sync_via_files:
        return Placement(ranks, servers, "nccl" if on_gpus else "gloo")
    if without_trainer := sorted(sampling - training):
        raise UserError(
            f"the nodes of rank {without_trainer} would have a vLLM server but no trainer rank to hand it weights: "
            + ("" if separate else "raise parallel.data (null takes every GPU), or ")
            + "set rollout.placement=separate, without rollout.sync_via_files"
        )
    # A rank can share only the memory of its own GPU.
    shareable = on_gpus and not config.rollout.sync_via_files and {d for s in servers for d in s} <= set(ranks)
    return Placement(ranks, servers, "ipc" if shareable else "files")


def fewest_ranks(config: Config) -> int:
    """Return the fewest trainer ranks that the layouts allow. Every allowed number is a multiple of this."""
    return math.lcm(*(layout.fewest_ranks for layout in config.layouts.values()))


def ranks_asked(config: Config) -> int | None:
    """Return the number of trainer ranks that the config asks for, or None if it sets no data-parallel size."""
    counts = {key: layout.replica_ranks * layout.data for key, layout in config.layouts.items() if layout.data}
    if len(set(counts.values())) > 1:
        raise UserError(
            f"the actor and the critic share their ranks, but parallel has {counts['parallel']} ranks and "
            f"critic.parallel has {counts['critic.parallel']}: set critic.parallel.data=null"
        )
    for key, count in counts.items():
        if count % (fewest := fewest_ranks(config)):
            raise UserError(
                f"{key} has {count} ranks, but {_multiple_needed(config)}: "
                f"use {key}.data={math.ceil(count / fewest) * fewest // config.layouts[key].replica_ranks}"
            )
    return next(iter(counts.values()), None)


def _multiple_needed(config: Config) -> str:
    sizes = [
        f"{key}.{name}={size}"
        for key, layout in config.layouts.items()
        for name, size in layout.model_dump(exclude={"data", "virtual_pipeline"}).items()
        if size > 1
    ]
    return f"with {' '.join(sizes)} the ranks must be a multiple of {fewest_ranks(config)}"


def _on_gpus(config: Config, gpus: list[int]) -> tuple[list[Device], list[list[Device]]]:
    rollout = config.rollout
    asked, separate = ranks_asked(config), rollout.placement == "separate"
    devices = [Device(node, gpu) for node, count in enumerate(gpus) for gpu in range(count)]

    if not separate:
        room = gpus
    elif len(gpus) == 1:
        room = rollout.widths
    elif asked:
        spare = devices[asked:]
        room = [sum(device.node == node for device in spare) for node in range(len(gpus))]
    else:
        room = gpus[-(len(gpus) // 2) :]
    # Separate servers fill the nodes from the end, and leave the trainer the start.
    span = _nodes_per_server(config, rollout.widths[0], gpus)
    widths = _server_widths(config, sum(count // (rollout.widths[0] // span) for count in room) // span)
    servers = _place_servers(config, widths, gpus, from_the_end=separate)

    taken = {device for server in servers for device in server} if separate else set()
    available = [device for device in devices if device not in taken]
    count = asked or len(available)
    if not 0 < count <= len(available) or count % fewest_ranks(config):
        need = (
            f"the layout has {count} ranks" if asked else _multiple_needed(config) if count else "training needs a GPU"
        )
        raise UserError(
            f"{need}, but the trainer has {len(available)} GPUs"
            + (f" after {len(taken)} go to rollouts" if taken else "")
            + PLAN_HINT
        )
    ranks = available[:count]
    if ranks[0].node != 0:
        raise UserError("the vLLM servers would take all of node 0, where the first trainer rank must run")
    for key, layout in config.layouts.items():
        for group in batched(ranks, layout.tensor):
            nodes = {device.node for device in group}
            if len(nodes) > 1 and sum(gpus[node] for node in nodes) != layout.tensor:
                raise UserError(
                    f"with {key}.tensor={layout.tensor}, a group of ranks would straddle the nodes {sorted(nodes)} "
                    "and be slow: choose a size that divides the trainer's GPUs on each node"
                )
    return ranks, servers


def _nodes_per_server(config: Config, width: int, gpus: list[int]) -> int:
    """Return the number of nodes that a server takes, given its tensor-parallel size `width`."""
    if not config.starts_vllm:
        return 1
    if not (span := config.rollout.nodes_per_server):
        return next(
            count for count in range(1, width + 1) if width % count == 0 and width / count <= (max(gpus) or width)
        )
    if width % span or span > len(gpus):
        raise UserError(
            f"rollout.nodes_per_server ({span}) must divide rollout.tensor_parallel ({width}), "
            f"and not exceed the job's {len(gpus)} node(s)"
        )
    return span


def _place_servers(config: Config, widths: list[int], gpus: list[int], from_the_end: bool) -> list[list[Device]]:
    """Assign GPUs to the servers. The widest server goes first, and each takes the first nodes that have room."""
    free = [[Device(node, gpu) for gpu in range(count)] for node, count in enumerate(gpus)]
    if from_the_end:
        free = [devices[::-1] for devices in free[::-1]]
    servers = []
    for width in sorted(widths, reverse=True):
        span = _nodes_per_server(config, width, gpus)
        share = width // span
        if len(nodes := [devices for devices in free if len(devices) >= share][:span]) < span:
            raise UserError(
                f"rollout.replicas x rollout.tensor_parallel is {sum(widths)}, but there are {sum(gpus)} GPUs"
                + (f", and a server needs {share} free ones on each of {span} node(s)" if len(gpus) > 1 else "")
            )
        servers.append([device for devices in nodes for device in devices[:share]])
        for devices in nodes:
            del devices[:share]
    return [server[::-1] for server in servers[::-1]] if from_the_end else servers


def _on_cpus(config: Config, nodes: int) -> tuple[list[Device], list[list[Device]]]:
    """Place a job that has no GPUs. The ranks are spread from the first node, and the servers from the last."""
    servers, taken = [], 0
    for width in _server_widths(config, 1):
        span = _nodes_per_server(config, width, [0] * nodes)
        spanned = sorted(nodes - 1 - (taken + part) % nodes for part in range(span))
        servers.append([Device(node, None) for node in spanned for _ in range(width // span)])
        taken += span
    to_fill = max(1, nodes - taken) if config.rollout.placement == "separate" else nodes
    count = ranks_asked(config) or math.ceil(to_fill / fewest_ranks(config)) * fewest_ranks(config)
    return [Device(rank * min(nodes, count) // count, None) for rank in range(count)], servers


def _server_widths(config: Config, default_replicas: int) -> list[int]:
    """Each server's tensor parallel size."""
    rollout = config.rollout
    if not config.starts_vllm:
        return []
    if isinstance(rollout.tensor_parallel, list):
        return rollout.tensor_parallel
    return [rollout.tensor_parallel] * (rollout.replicas or max(1, default_replicas))
