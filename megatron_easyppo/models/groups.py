"""A layout's process groups. Models are handed them; Megatron's global ones stay unset."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from megatron_easyppo.config import Config
from megatron_easyppo.models import cpu, fp8


def create_groups(config: Config, device: torch.device) -> ProcessGroupCollection:
    """Every rank calls this before it builds a model. Tensor-parallel ranks are neighbours, so they share a node."""
    if device.type == "cpu":
        cpu.activate()
    backend = "gloo" if device.type == "cpu" else "nccl"
    parallel, timeout = config.parallel, timedelta(seconds=config.run.hang_timeout_seconds)
    ranks = torch.arange(dist.get_world_size()).view(parallel.pipeline, -1, parallel.tensor)  # [pipeline, data, tensor]

    def own_group(members: torch.Tensor) -> Any:
        """Make a group of each row, and return the one that this rank is in."""
        return dist.new_subgroups_by_enumeration(members.tolist(), timeout, backend)[0]

    pipelines = ranks.flatten(1).T
    alone = own_group(ranks.view(-1, 1))
    groups = ProcessGroupCollection()
    groups.tp = groups.tp_cp = groups.expt_tp = groups.tp_ep = own_group(ranks.flatten(0, 1))
    groups.dp = groups.dp_cp = groups.expt_dp = own_group(ranks.transpose(1, 2).flatten(0, 1))
    groups.pp = own_group(pipelines)
    groups.mp = groups.tp_ep_pp = own_group(ranks.transpose(0, 1).flatten(1))
    groups.embd = own_group(pipelines[:, [0, -1]]) if parallel.pipeline > 2 else groups.pp
    groups.cp = groups.ep = alone
    groups.pos_embd = None
    groups.intra_dist_opt = own_group(ranks.view(1, -1))  # all ranks; the default group belongs to checkpoints
    if config.model.fp8:
        fp8.share_scales_within(groups.tp)
    # Nothing is drawn from these generators, as there is no dropout, but Megatron's layers enter them.
    model_parallel_cuda_manual_seed(0, tp_rank=groups.tp.rank(), ep_rank=0, etp_rank=0)
    # Sequence parallelism gathers into a scratch buffer that only Megatron's global set-up would create.
    parallel_state.destroy_global_memory_buffer()
    parallel_state._set_global_memory_buffer()
    return groups
