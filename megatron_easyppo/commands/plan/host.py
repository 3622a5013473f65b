"""The host memory that a job takes on each of its nodes."""

from collections import defaultdict

from megatron_easyppo.cluster.host_memory import host_memory_limit
from megatron_easyppo.cluster.placement import Placement
from megatron_easyppo.config import Config
from megatron_easyppo.errors import UserError
from megatron_easyppo.trainer.memory import (
    GIB,
    Model,
    TrainerMemory,
    batch_routing_bytes,
    reward_model_of,
    sampler_weight_bytes,
)

_PROCESS_BYTES = 5 * GIB  # Python, the CUDA libraries and their buffers


def host_bytes(config: Config, actor: Model, trainer: TrainerMemory, placement: Placement) -> dict[int, int]:
    """Estimate the host memory that the job needs on each node.

    On CPUs this counts only what is certain to be needed: the models' state, and the copy that a save makes of it.
    """
    ranks_by_node: dict[int, list[int]] = defaultdict(list)
    for rank, device in enumerate(placement.ranks):
        ranks_by_node[device.node].append(rank)
    # A server that spans nodes has one worker process for each device, and each worker has a share of its weights.
    shares_by_node: dict[int, list[float]] = defaultdict(list)
    for devices in placement.servers:
        for device in devices:
            shares_by_node[device.node].append(1 / len(devices))
    # The nodes hold their episodes of the batches that are being sampled, and of the one before those.
    batches = config.rollout.max_staleness_steps + 2
    routing = batches * batch_routing_bytes(actor, config) / len(ranks_by_node)
    sampler_weights = sampler_weight_bytes(actor, config)

    def on_node(ranks: list[int], shares: list[float]) -> int:
        total = trainer.host[ranks].sum() + routing
        if placement.ranks[0].gpu is None:
            return int(total + trainer.resting[ranks].sum() + sum(shares) * sampler_weights)
        if config.rollout.placement == "colocated":  # a sleeping server's weights wait on the host
            total += sum(shares) * sampler_weights
        return int(total + (len(ranks) + len(shares)) * _PROCESS_BYTES)

    return {node: on_node(ranks_by_node[node], shares_by_node[node]) for node in {*ranks_by_node, *shares_by_node}}


def require_host_memory(config: Config, models: dict[str, Model], placement: Placement, node: int) -> None:
    """Refuse a job that exceeds this node's host memory, which the kernel would kill, often only at its first save."""
    on_gpu = placement.ranks[0].gpu is not None
    trainer = TrainerMemory.of(models, config, len(placement.ranks), on_gpu, reward_model_of(config))
    needed, limit = host_bytes(config, models["actor"], trainer, placement)[node], host_memory_limit()
    if needed > limit:
        raise UserError(
            f"this job needs {needed / GIB:,.1f} GiB of host memory on this node, but may use only {limit / GIB:,.1f} "
            "GiB. Ask the scheduler for more (sbatch --mem), or use more nodes. "
            f"To try other sizes, give this job's settings to `megatron-easyppo plan --host-memory={limit / GIB:.0f}`"
        )
