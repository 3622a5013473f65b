"""The frozen weights of a starting model, which exist once however many roles use them."""

from collections import defaultdict
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from megatron_easyppo.config.sections import ModelConfig
from megatron_easyppo.trainer.groups import Groups
from megatron_easyppo.trainer.offload import HostOffload
from megatron_easyppo.trainer.shards import Shard
from megatron_easyppo.weights.folder import ModelFolder
from megatron_easyppo.weights.table import Place


class Trunk:
    """A starting model in one layout. Each role builds modules of its own, and hands their frozen parameters over.

    Call `load` once all the roles are built. Until then no frozen weight has memory, so that building a role never
    takes room for a second copy.
    """

    def __init__(self, folder: ModelFolder, config: ModelConfig, groups: Groups, is_resumed: bool = False) -> None:
        """If the run `is_resumed`, the weights that train will come from its checkpoint, and are not read here."""
        self.folder = folder
        self.config = config
        self.groups = groups
        self._shards: dict[str, list[Shard]] = defaultdict(list)  # by key, one for each role
        self._offloads: dict[str, HostOffload] = {}
        self._is_resumed = is_resumed
        self._blocks: dict[tuple[str, Place], Tensor] = {}  # kept until `load`, so that no role reads one again

    def copy_into(self, shard: Shard) -> None:
        """Give a parameter that trains its initial values."""
        if not self._is_resumed:
            shard.fill(shard.parameter.detach(), partial(self._read, shard.key, keep=True))

    def freeze(self, shard: Shard) -> None:
        parameter = shard.parameter.requires_grad_(False)
        parameter.data = parameter.new_empty(()).expand(parameter.shape)
        self._shards[shard.key].append(shard)

    def load(self) -> None:
        for key, shards in self._shards.items():
            self._offloads[key] = self._load(shards)
        self._blocks.clear()

    def _load(self, shards: list[Shard]) -> HostOffload:
        first = shards[0]
        weight = torch.empty_like(first.parameter, memory_format=torch.contiguous_format)
        first.fill(weight, partial(self._read, first.key, keep=False))
        for shard in shards:
            shard.parameter.data = weight
        return HostOffload(lambda: [weight], self.config.offload)

    def _read(self, key: str, place: Place, keep: bool) -> Tensor:
        if (block := self._blocks.get((key, place))) is None:
            block = self.folder.weights.read(key, place)
        if keep:
            self._blocks[key, place] = block
        return block

    def on_device(self, shard: Shard) -> AbstractContextManager[None]:
        """Hold one frozen weight on the device. Each is offloaded separately, so a role loads only those it uses."""
        return self._offloads[shard.key].on_device(read_only=True)
