"""Between whole tensors and the pieces that ranks hold, as Megatron's own sharded state dict describes them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory, is_main_replica
from megatron.core.models.hybrid.hybrid_model import HybridModel
from torch import Tensor

from megatron_easyppo.weights.families.table import Shape


@dataclass(frozen=True)
class Shard:
    """One parameter on this rank. Its methods take any tensor of the parameter's shape: a gradient, an Adam moment."""

    parameter: torch.nn.Parameter
    description: ShardedTensor | ShardedTensorFactory

    @cached_property
    def key(self) -> str:
        return self.pieces(self.parameter.detach())[0].key

    def pieces(self, local: Tensor) -> list[ShardedTensor]:
        """Views of `local`, each with its place in the whole tensor. A fused gate and up projection has two."""
        if isinstance(self.description, ShardedTensorFactory):
            pieces = list(nested_values(replace(self.description, data=local).build()))
        else:
            pieces = [replace(self.description, data=local, dtype=local.dtype)]
        return [_of_one_expert(p) if p.prepend_axis_num else p for p in _end_to_end(self.description.key, pieces)]

    def fill(self, local: Tensor, whole: Tensor) -> Tensor:
        """Layouts pad the vocabulary differently; rows that `whole` lacks are zeroed."""
        for piece in self.pieces(local):
            rows = whole[_place(piece)]
            piece.data[: len(rows)] = rows
            piece.data[len(rows) :] = 0
        return local


def shards_of(chunk: HybridModel) -> list[Shard]:
    state = chunk.sharded_state_dict(metadata={"dp_cp_group": chunk.pg_collection.dp_cp})
    descriptions = {id(entry.data): entry for entry in state.values()}
    return [Shard(parameter, descriptions[id(parameter)]) for parameter in chunk.parameters()]


class Shards:
    """All the parameters of one model on this rank. All the ranks, `everyone`, build it together."""

    def __init__(self, shards: list[Shard], everyone: dist.ProcessGroup) -> None:
        self._shards, self._everyone = shards, everyone
        self._by_key: dict[str, list[Shard]] = defaultdict(list)
        for shard in shards:
            self._by_key[shard.key].append(shard)
        self._directory = self._survey()

    @property
    def keys(self) -> set[str]:
        """Of the whole model, on whichever rank."""
        return set(self._directory)

    def __iter__(self) -> Iterator[Shard]:
        return iter(self._shards)

    def gather(self, key: str) -> Tensor:
        """A whole parameter, on every rank. It may be the parameter itself."""
        shape, dtype, places = self._directory[key]
        rank, device = dist.get_rank(), self._shards[0].parameter.device
        local, pieces = iter(self._main_pieces(key)), []
        for holder, place in places:
            size = [axis.stop - axis.start for axis in place]
            mine = next(local).data.contiguous() if holder == rank else None
            pieces.append(torch.empty(size, dtype=dtype, device=device) if mine is None else mine)
            if self._everyone.size() > 1:
                dist.broadcast(pieces[-1], holder, self._everyone)
        if len(pieces) == 1:
            return pieces[0]
        whole = pieces[0].new_empty(shape)
        for piece, (_, place) in zip(pieces, places, strict=True):
            whole[place] = piece
        return whole

    def _main_pieces(self, key: str) -> list[ShardedTensor]:
        """Of the ranks that hold the same piece, exactly one lists it."""
        pieces = (piece for shard in self._by_key.get(key, ()) for piece in shard.pieces(shard.parameter.detach()))
        return [piece for piece in pieces if is_main_replica(piece.replica_id)]

    def _survey(self) -> dict[str, tuple[Shape, torch.dtype, list[tuple[int, Any]]]]:
        """For each whole tensor, its shape, its dtype, and the holder and place of each piece."""
        own = [(p.key, p.global_shape, p.dtype, _place(p)) for key in self._by_key for p in self._main_pieces(key)]
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, own)
        directory: dict[str, tuple[Shape, torch.dtype, list[tuple[int, Any]]]] = {}
        for holder, pieces in enumerate(everyone):
            for key, shape, dtype, place in pieces:
                directory.setdefault(key, (shape, dtype, []))[2].append((holder, place))
        return directory


def _end_to_end(key: str, pieces: list[ShardedTensor]) -> list[ShardedTensor]:
    """Megatron gives each section of Gated DeltaNet's fused tensors a key of its own. Here a parameter has one."""
    if all(piece.key == key for piece in pieces):
        return pieces
    *starts, rows = accumulate((piece.global_shape[0] for piece in pieces), initial=0)
    return [
        replace(
            piece,
            key=key,
            global_shape=(rows, *piece.global_shape[1:]),
            global_offset=(start + piece.global_offset[0], *piece.global_offset[1:]),
            axis_fragmentations=None,  # the pieces differ in size
        )
        for start, piece in zip(starts, pieces, strict=True)
    ]


def _of_one_expert(piece: ShardedTensor) -> ShardedTensor:
    """Megatron stacks a layer's experts under one key. Here each has its own."""
    layer, _, weight = piece.key.rpartition(".experts.")
    return replace(
        piece,
        key=f"{layer}.experts.{piece.global_offset[0]}.{weight}",
        global_shape=piece.global_shape[1:],
        global_offset=piece.global_offset[1:],
        axis_fragmentations=piece.axis_fragmentations[1:],
        prepend_axis_num=0,
    )


def _place(piece: ShardedTensor) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(piece.global_offset, piece.local_shape, strict=True))
