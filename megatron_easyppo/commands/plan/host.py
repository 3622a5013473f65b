"""The host memory that a job takes on each of its nodes."""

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


def host_bytes(config: Config, actor: Model, trainer: TrainerMemory, placement: Placement, node: int) -> int:
    """On CPUs it counts only what is certain to be needed: the models' state, and a save's copy of it."""
    ranks = [rank for rank, device in enumerate(placement.ranks) if device.node == node]
    # A server that spans nodes has a share of its weights on each.
    servers = sum(1 / len(devices) for devices in placement.servers for device in devices if device.node == node)
    workers = sum(device.node == node for devices in placement.servers for device in devices)
    # The nodes hold their episodes of the batches that are being sampled, and of the one before those.
    batches, nodes = config.rollout.max_staleness_steps + 2, len({device.node for device in placement.ranks})
    total = trainer.host[ranks].sum() + batches * batch_routing_bytes(actor, config) / nodes
    if placement.ranks[0].gpu is None:
        return int(total + trainer.resting[ranks].sum() + servers * sampler_weight_bytes(actor, config))
    if config.rollout.placement == "colocated":  # a sleeping server's weights wait on the host
        total += servers * sampler_weight_bytes(actor, config)
    return int(total + (len(ranks) + workers) * _PROCESS_BYTES)


def require_host_memory(config: Config, models: dict[str, Model], placement: Placement, node: int) -> None:
    """Otherwise the kernel would end the job without a word, often hours later at its first save."""
    on_gpu = placement.ranks[0].gpu is not None
    trainer = TrainerMemory.of(models, config, len(placement.ranks), on_gpu, reward_model_of(config))
    needed, limit = host_bytes(config, models["actor"], trainer, placement, node), host_memory_limit()
    if needed > limit:
        raise UserError(
            f"this job needs {needed / GIB:,.1f} GiB of host memory on this node, but may use only {limit / GIB:,.1f} "
            "GiB. Ask the scheduler for more (sbatch --mem), or use more nodes. "
            f"To try other sizes, give this job's settings to `megatron-easyppo plan --host-memory={limit / GIB:.0f}`"
        )
