"""Converts between whole tensors and the pieces that ranks hold, as Megatron's sharded state dict describes them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.models.hybrid.hybrid_model import HybridModel
from torch import Tensor

from megatron_easyppo.trainer.groups import Groups
from megatron_easyppo.weights.table import Place, Shape, is_expert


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

    def fill(self, local: Tensor, read: Callable[[Place], Tensor], span: slice = slice(None)) -> Tensor:
        """Fill `local` with this rank's pieces of the whole tensor, of which `read` returns a block.

        Only the rows that hold `span` of the flattened `local` are filled.
        Layouts pad the vocabulary differently, so rows that the whole tensor lacks are zeroed.
        """
        wanted, width = range(local.numel())[span], local[0].numel()
        for piece in self.pieces(local):
            first = (piece.data.storage_offset() - local.storage_offset()) // width  # its first row in `local`
            start, stop = max(0, wanted.start // width - first), min(len(piece.data), -(-wanted.stop // width) - first)
            if start < stop:
                rows, *columns = _place(piece)
                block = read((slice(rows.start + start, rows.start + stop), *columns))
                piece.data[start : start + len(block)] = block
                piece.data[start + len(block) : stop] = 0
        return local


def shards_of(chunk: HybridModel) -> list[Shard]:
    state = chunk.sharded_state_dict(metadata={"dp_cp_group": chunk.pg_collection.dp_cp})
    descriptions = {id(entry.data): entry for entry in state.values()}
    return [Shard(parameter, descriptions[id(parameter)]) for parameter in chunk.parameters()]


class Shards:
    """All the parameters of one model on this rank. All the ranks build it together."""

    def __init__(self, shards: list[Shard], groups: Groups) -> None:
        self._shards = shards
        # The ranks that hold one copy between them: of everything but the experts, and of the experts.
        self._replicas = {False: groups.mp, True: groups.tp_ep_pp}
        self._by_key: dict[str, list[Shard]] = defaultdict(list)
        for shard in shards:
            self._by_key[shard.key].append(shard)
        self._directory = self._survey(of_experts=False) | self._survey(of_experts=True)

    @property
    def keys(self) -> set[str]:
        """The keys of all the model's parameters, including those on other ranks."""
        return set(self._directory)

    def __iter__(self) -> Iterator[Shard]:
        return iter(self._shards)

    def gather(self, key: str) -> Tensor:
        """A whole parameter, on every rank, from the ranks of its own replica. It may be the parameter itself."""
        shape, dtype, places = self._directory[key]
        rank, device = dist.get_rank(), self._shards[0].parameter.device
        replica, pieces = self._replicas[is_expert(key)], []
        local = {_place(piece): piece.data for piece in self._pieces(key)}
        for place, holder in places.items():
            size = [axis.stop - axis.start for axis in place]
            mine = local[place].contiguous() if holder == rank else None
            pieces.append(torch.empty(size, dtype=dtype, device=device) if mine is None else mine)
            if replica.size() > 1:
                dist.broadcast(pieces[-1], holder, replica)
        if len(pieces) == 1:
            return pieces[0]
        whole = pieces[0].new_empty(shape)
        for piece, place in zip(pieces, places, strict=True):
            whole[place] = piece
        return whole

    def _pieces(self, key: str) -> list[ShardedTensor]:
        return [piece for shard in self._by_key.get(key, ()) for piece in shard.pieces(shard.parameter.detach())]

    def _survey(self, of_experts: bool) -> dict[str, tuple[Shape, torch.dtype, dict[Place, int]]]:
        """For each whole tensor, its shape, its dtype, and by each piece's place the first rank that has it."""
        keys = [key for key in self._by_key if is_expert(key) == of_experts]
        own = [(p.key, p.global_shape, p.dtype, _place(p)) for key in keys for p in self._pieces(key)]
        replica = self._replicas[of_experts]
        by_rank: list[Any] = [own] * replica.size()
        if replica.size() > 1:
            dist.all_gather_object(by_rank, own, group=replica)
        directory: dict[str, tuple[Shape, torch.dtype, dict[Place, int]]] = {}
        for holder, pieces in zip(dist.get_process_group_ranks(replica), by_rank, strict=True):
            for key, shape, dtype, place in pieces:
                directory.setdefault(key, (shape, dtype, {}))[2].setdefault(place, holder)
        return directory


def _end_to_end(key: str, pieces: list[ShardedTensor]) -> list[ShardedTensor]:
    """Put a fused tensor's sections end to end under one key, where Megatron gives each section its own."""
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
    """Give an expert's piece a key of its own. Megatron stacks all of a layer's experts under one key."""
    layer, _, weight = piece.key.rpartition(".experts.")
    return replace(
        piece,
        key=f"{layer}.experts.{piece.global_offset[0]}.{weight}",
        global_shape=piece.global_shape[1:],
        global_offset=piece.global_offset[1:],
        axis_fragmentations=piece.axis_fragmentations[1:],
        prepend_axis_num=0,
    )


def _place(piece: ShardedTensor) -> Place:
    return tuple(slice(start, start + size) for start, size in zip(piece.global_offset, piece.local_shape, strict=True))
