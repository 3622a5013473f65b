"""The GPUs that the trainer hands over to a colocated sampler."""

import torch

from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.world import World
from megatron_easyppo.errors import NoRoomToWake

_GIB = 2**30


class SharedGpus:
    """Frees the trainer's cached GPU memory for a colocated vLLM.

    Every rank builds it while the vLLM servers are awake, and so learns how much memory they leave.
    """

    def __init__(self, launch: Launch, world: World) -> None:
        self._launch, self._world = launch, world
        self._are_shared = launch.config.rollout.placement == "colocated" and launch.placement.ranks[0].gpu is not None
        if self._are_shared:
            free, self._capacity = torch.cuda.mem_get_info()
            self._room = free + torch.cuda.memory_reserved()
        world.barrier()  # before rank 0 sends the servers to sleep

    def hand_over(self) -> None:
        """On every rank: return the allocator's unused memory to the driver, and make sure that vLLM can wake."""
        if self._are_shared:
            self._world.on_all(self._make_room)

    def _make_room(self) -> None:
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
        if (reserved := torch.cuda.memory_reserved()) > self._room:
            remedy = (
                "Remove any expandable_segments:False from PYTORCH_CUDA_ALLOC_CONF"
                if self._launch.config.model.offload
                else "Set model.offload=true"
            )
            raise NoRoomToWake(
                f"vLLM has no room to wake: {self._launch.name_of(self._world.rank)} has {reserved / _GIB:.1f} GiB "
                f"reserved, of which {torch.cuda.memory_allocated() / _GIB:.1f} GiB hold tensors, but vLLM leaves only "
                f"{self._room / _GIB:.1f} of the GPU's {self._capacity / _GIB:.1f} GiB. "
                f"{remedy}, or give vLLM a lower --gpu-memory-utilization in rollout.vllm_args"
            )
