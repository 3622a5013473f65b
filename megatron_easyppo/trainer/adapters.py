"""LoRA in Megatron's layers: each adapter's output is added to that of the linear layer whose weight it adapts."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from torch import Tensor

from megatron_easyppo.trainer.shards import Shard
from megatron_easyppo.weights.lora import Adapter, widened
from megatron_easyppo.weights.table import is_expert

# Megatron's optimizer reads these to find a parameter's replicas, and to count it once in the gradient's norm.
_PARALLEL_ATTRIBUTES = ("allreduce", "tensor_model_parallel", "partition_dim", "partition_stride")


class LowRankUpdate(torch.nn.Module):
    """This rank's part of one LoRA adapter.

    Of A and B, the factor on the side that tensor parallelism shards is sharded like the weight. Every rank has the
    whole of the other factor, and applies it to its own share of the tokens. The ranks therefore exchange only the
    low-rank activations between the two factors.
    """

    membership: Tensor  # [own outputs, blocks] this rank's rows of `Adapter.membership`

    def __init__(self, adapter: Adapter, weight: Shard, tensor_group: Any) -> None:
        super().__init__()
        self._scale = adapter.scale
        self._cuts_inputs = adapter.row.cut == "inputs"
        self._group = tensor_group if tensor_group.size() > 1 and not is_expert(weight.key) else None
        (outputs, inputs), new_empty = weight.parameter.shape, weight.parameter.new_empty
        self.a = torch.nn.Parameter(new_empty(adapter.blocks * adapter.rank, inputs))
        self.b = torch.nn.Parameter(new_empty(outputs, adapter.rank))
        self.shards = [
            self._shard(self.a, adapter.keys[0], weight, axis=1),
            self._shard(self.b, adapter.keys[1], weight, axis=0),
        ]
        pieces = weight.pieces(weight.parameter.detach())
        own = [adapter.membership[piece.global_offset[0] :][: piece.local_shape[0]] for piece in pieces]
        self.register_buffer("membership", torch.cat(own).to(self.b.device), persistent=False)

    def forward(self, inputs: Tensor, gain: Tensor | None = None) -> Tensor:
        """The adapter's output. `gain` scales each input feature, and is cheaper to apply to A than to every token."""
        narrow = F.linear(inputs, self.a if gain is None else (self.a * gain).to(self.a.dtype))
        if self._group and self._cuts_inputs:
            narrow = reduce_scatter_to_sequence_parallel_region(narrow, group=self._group)
        elif self._group:
            narrow = gather_from_sequence_parallel_region(narrow, group=self._group)
        return F.linear(narrow * self._scale, widened(self.b, self.membership))

    def _shard(self, factor: torch.nn.Parameter, key: str, weight: Shard, axis: int) -> Shard:
        """Describe how a factor is sharded. `axis` is the axis that it has in common with the weight."""
        is_copied = self._group is not None and self._cuts_inputs != (axis == 1)
        for name in _PARALLEL_ATTRIBUTES[: 1 if is_copied else None]:
            if hasattr(weight.parameter, name):
                setattr(factor, name, getattr(weight.parameter, name))
        factor.sequence_parallel = is_copied  # type: ignore[attr-defined]  # so Megatron sums its gradients
        places = [_place_along(piece, axis, factor) for piece in weight.pieces(weight.parameter.detach())]
        if axis == 1:  # the pieces of a fused weight differ only in their rows
            places = places[:1]
        pipeline, _, data = places[0].replica_id
        replica = (pipeline, self._group.rank() if self._group and is_copied else 0, data)

        def pieces(key: str, local: Tensor, *_: Any) -> list[ShardedTensor]:
            parts = local.split([place.local_shape[0] for place in places])
            return [
                replace(place, key=key, data=part, dtype=part.dtype, replica_id=replica)
                for place, part in zip(places, parts, strict=True)
            ]

        return Shard(factor, ShardedTensorFactory(key, factor, pieces, torch.cat, replica))


def _place_along(piece: ShardedTensor, axis: int, factor: Tensor) -> ShardedTensor:
    """A piece of the factor, which lies where the weight's `piece` does along `axis`, and spans the other axis."""

    def mixed(of_piece: tuple[int, ...], other: int) -> tuple[int, int]:
        return (of_piece[0], other) if axis == 0 else (other, of_piece[1])

    size = factor.shape[1 - axis]
    return replace(
        piece,
        data=None,
        local_shape=mixed(piece.local_shape, size),
        global_shape=mixed(piece.global_shape, size),
        global_offset=mixed(piece.global_offset, 0),
        axis_fragmentations=None,
    )


def attach_adapters(chunk: HybridModel, shards: list[Shard], adapters: Mapping[str, Adapter]) -> list[Shard]:
    """Give the chunk's weights their `adapters`, which are listed by the weights' keys. Returns the new shards."""
    layers = {parameter: module for module in chunk.modules() for parameter in module.parameters(recurse=False)}
    by_layer = defaultdict(list)
    for shard in (shard for shard in shards if shard.key in adapters):
        by_layer[layers[shard.parameter]].append(LowRankUpdate(adapters[shard.key], shard, chunk.tp_group))
    for layer, updates in by_layer.items():
        layer.low_rank_updates = torch.nn.ModuleList(updates)
        layer.register_forward_hook(partial(_add_updates, chunk.config))
    return [shard for updates in by_layer.values() for update in updates for shard in update.shards]


def _add_updates(config: Any, layer: Any, arguments: tuple, outputs: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
    inputs, updates = arguments[0], layer.low_rank_updates
    if len(updates) > 1:  # Transformer Engine's layer for several experts, which is told how many tokens each has
        change = torch.cat([update(own) for update, own in zip(updates, inputs.split(arguments[1]), strict=True)])
    elif hasattr(layer, "layer_norm_weight"):  # Transformer Engine's layer that includes the norm before it
        normalised = F.rms_norm(inputs, inputs.shape[-1:], eps=config.layernorm_epsilon)
        change = updates[0](normalised, layer.layer_norm_weight.float() + float(config.layernorm_zero_centered_gamma))
    else:
        change = updates[0](inputs)
    return outputs[0] + change, outputs[1]
