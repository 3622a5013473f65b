"""The weights of one role: the actor, its reference or the critic."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from torch import Tensor

from megatron_easyppo.trainer.adapters import attach_adapters
from megatron_easyppo.trainer.build import build_chunks
from megatron_easyppo.trainer.heads import PolicyHead, ValueHead
from megatron_easyppo.trainer.offload import HostOffload
from megatron_easyppo.trainer.shards import Shard, Shards, shards_of
from megatron_easyppo.trainer.trunk import Trunk
from megatron_easyppo.weights.trainable import Trainable


class Role:
    """A head on a trunk, with its own copy of whatever it trains. Every rank calls every method."""

    def __init__(self, trunk: Trunk, head: PolicyHead | ValueHead, trainable: Trainable | None, seed: str = "") -> None:
        """With no `trainable`, the role is frozen. `seed` decides the initial values of its adapters."""
        folder, groups = trunk.folder, trunk.groups
        architecture = folder.architecture
        self.trunk = trunk
        self.head = head
        self.groups = groups
        self.config = trunk.config
        self.device = torch.device(torch.cuda.current_device())
        self.rows = architecture.critic_rows(head.bins) if isinstance(head, ValueHead) else architecture.policy_rows()
        rows = {row.key: row for row in self.rows}
        self.adapters = {adapter.row.key: adapter for adapter in trainable.adapters(self.rows)} if trainable else {}
        tied = isinstance(head, PolicyHead) and architecture.hf.tie_word_embeddings
        self.modules = build_chunks(architecture, trunk.config, groups, tied)
        self.megatron_config = self.modules[0].config
        fresh = head.attach(self.modules[-1]) if self.modules[-1].post_process else {}
        fresh = {} if folder.has_value_head else fresh

        shards = []
        for module in self.modules:
            shards += (own := shards_of(module)) + attach_adapters(module, own, self.adapters)
        self.shards = Shards(shards, groups)
        factors = {key: adapter for adapter in self.adapters.values() for key in adapter.keys}
        if unmatched := self.shards.keys ^ {*rows, *factors}:
            raise AssertionError(f"the weight table and the model disagree about {sorted(unmatched)}")

        self._frozen_shards: list[Shard] = []  # these point to the trunk's memory
        self.fixed_shards: list[Shard] = []  # these are the role's own and are saved, although they never change
        for shard in shards:
            if adapter := factors.get(shard.key):
                shard.fill(shard.parameter.detach(), adapter.initial_value(shard.key, seed).__getitem__)
            elif not (trainable and trainable.stores(rows[shard.key])):
                trunk.freeze(shard)
                self._frozen_shards.append(shard)
            elif shard.key in fresh:
                shard.fill(shard.parameter.detach(), fresh[shard.key].__getitem__)
            else:
                trunk.copy_into(shard)
                self.fixed_shards += [shard] if rows[shard.key].is_fixed else []
        self.trained_shards = [shard for shard in shards if shard.parameter.requires_grad]
        self.chunks = self._with_gradients() if trainable else [module.eval() for module in self.modules]
        self.offload = HostOffload(lambda: (shard.parameter for shard in self.trained_shards), self.config.offload)

    def _with_gradients(self) -> list[DistributedDataParallel]:
        options = DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=True, overlap_grad_reduce=self.groups.dp_cp.size() > 1
        )
        chunks = [
            DistributedDataParallel(self.megatron_config, options, module, pg_collection=self.groups)
            for module in self.modules
        ]
        holds = [chunk.no_sync for chunk in chunks]  # the schedule holds the reduction back until the last micro-batch
        self.megatron_config.no_sync_func = holds if len(holds) > 1 else holds[0]
        if self.modules[0].pre_process and not self.modules[0].embedding.word_embeddings.weight.requires_grad:
            self.modules[0].embedding.register_forward_hook(_require_gradient)
        return chunks

    @contextmanager
    def on_device(self, read_only: bool = False) -> Iterator[None]:
        """Hold the role's own weights, and the trunk's weights that it uses, on the GPU within the block."""
        with ExitStack() as stack:
            stack.enter_context(self.offload.on_device(read_only))
            for shard in self._frozen_shards:
                stack.enter_context(self.trunk.on_device(shard))
            yield

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors under their HF names, with the adapters merged. Every rank exhausts the iterator."""
        with self.on_device(read_only=True):
            for row in self.rows:
                whole = self.shards.gather(row.key)
                if adapter := self.adapters.get(row.key):
                    a, b = map(self.shards.gather, adapter.keys)
                    whole = adapter.merge(whole, a, b, whole.dtype)
                yield from row.split(whole).items()


def _require_gradient(_module: Any, _inputs: Any, embedded: Tensor) -> Tensor:
    """A hook for a frozen embedding. A recomputed layer's weights get no gradient unless its input requires one."""
    return embedded.detach().requires_grad_(torch.is_grad_enabled())
