"""A layout's process groups. Models are handed them; Megatron's global ones stay unset."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from megatron_easyppo.config import Config
from megatron_easyppo.config.sections import ParallelConfig
from megatron_easyppo.trainer import cpu, fp8


class Groups(ProcessGroupCollection):
    virtual_stages: int  # chunks of the model on each rank


def create_groups(config: Config, parallel: ParallelConfig, device: torch.device) -> Groups:
    """Every rank calls this before it builds a model. Tensor-parallel ranks are neighbours, so they share a node."""
    if device.type == "cpu":
        cpu.activate()
    backend, timeout = "gloo" if device.type == "cpu" else "nccl", timedelta(seconds=config.run.hang_timeout_seconds)
    everyone = torch.arange(dist.get_world_size())
    # A stage's ranks form two grids: one for the experts, which have no tensor parallelism, and one for the rest.
    ranks = everyone.view(parallel.pipeline, -1, parallel.context, parallel.tensor)
    expert_ranks = everyone.view(parallel.pipeline, -1, parallel.expert)
    pipeline, data, context, tensor, expert = 0, 1, 2, 3, 2
    made: dict[str, Any] = {}

    def along(grid: torch.Tensor, *axes: int) -> Any:
        """The group of the ranks that differ from this one only along `axes`. Groups cost memory, so are reused."""
        members = grid.movedim(axes, tuple(range(-len(axes), 0))).flatten(0, -len(axes) - 1).flatten(1).tolist()
        if str(members) not in made:
            made[str(members)] = dist.new_subgroups_by_enumeration(members, timeout, backend)[0]
        return made[str(members)]

    groups = Groups()
    groups.virtual_stages = parallel.virtual_pipeline
    groups.tp, groups.cp, groups.dp, groups.pp = (along(ranks, axis) for axis in (tensor, context, data, pipeline))
    groups.tp_cp, groups.dp_cp = along(ranks, context, tensor), along(ranks, data, context)
    groups.tp_dp_cp, groups.mp = along(ranks, data, context, tensor), along(ranks, pipeline, tensor)
    groups.ep = groups.tp_ep = along(expert_ranks, expert)
    groups.expt_dp = groups.expt_dp_gtp_remat = along(expert_ranks, data)
    groups.expt_tp, groups.tp_ep_pp = along(everyone[:, None], 1), along(expert_ranks, pipeline, expert)
    groups.embd = along(ranks[[0, -1]], pipeline) if parallel.pipeline > 2 else groups.pp
    groups.pos_embd = None
    groups.intra_dist_opt = along(everyone[None], 1)  # all ranks; the default group belongs to checkpoints
    if config.model.fp8:
        fp8.share_scales_within(groups.tp)
    # Nothing is drawn from these generators, as there is no dropout, but Megatron's layers enter them.
    model_parallel_cuda_manual_seed(0, tp_rank=groups.tp.rank(), ep_rank=groups.ep.rank(), etp_rank=0)
    # Sequence parallelism gathers into a scratch buffer that only Megatron's global set-up would create.
    parallel_state.destroy_global_memory_buffer()
    parallel_state._set_global_memory_buffer()
    return groups
