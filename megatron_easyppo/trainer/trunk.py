"""The frozen weights of a starting model, which exist once however many roles use them."""

from collections import defaultdict
from contextlib import AbstractContextManager

import torch

from megatron_easyppo.config.sections import ModelConfig
from megatron_easyppo.trainer.groups import Groups
from megatron_easyppo.trainer.offload import HostOffload
from megatron_easyppo.trainer.shards import Shard
from megatron_easyppo.weights.folder import ModelFolder


class Trunk:
    """A starting model in one layout. Each role builds modules of its own, and hands their frozen parameters over.

    Call `load` once all the roles are built. Until then no frozen weight has memory, so that building a role never
    takes room for a second copy.
    """

    def __init__(self, folder: ModelFolder, config: ModelConfig, groups: Groups) -> None:
        self.folder = folder
        self.config = config
        self.groups = groups
        self._shards: dict[str, list[Shard]] = defaultdict(list)  # by key, one for each role
        self._offloads: dict[str, HostOffload] = {}

    def freeze(self, shard: Shard) -> None:
        parameter = shard.parameter.requires_grad_(False)
        parameter.data = parameter.new_empty(()).expand(parameter.shape)
        self._shards[shard.key].append(shard)

    def load(self) -> None:
        for key, shards in self._shards.items():
            self._offloads[key] = self._load(shards)

    def _load(self, shards: list[Shard]) -> HostOffload:
        first = shards[0]
        weight = torch.empty_like(first.parameter, memory_format=torch.contiguous_format)
        first.fill(weight, self.folder.weights.read(first.key))
        for shard in shards:
            shard.parameter.data = weight
        return HostOffload(lambda: [weight], self.config.offload)

    def on_device(self, shard: Shard) -> AbstractContextManager[None]:
        """Each weight is offloaded on its own, so that a role brings back only those that it uses."""
        return self._offloads[shard.key].on_device(read_only=True)
