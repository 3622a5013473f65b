"""Causal attention within each sequence of a pack, in plain torch. Megatron's own refuses packs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from megatron_easyppo.trainer.packing import context_share, without_waiting


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Unlike indexing, an embedding adds up the gradients of a repeated row in a fixed order."""
    return F.embedding(rows, tensor.flatten(1)).unflatten(1, tensor.shape[1:])


@dataclass
class PackedSequences(PackedSeqParams):
    lengths: list[int] = field(default_factory=list)  # on the host, so that no layer waits for the device
    sharing: tuple[Tensor, Tensor] | None = None  # as a MicroBatch's
    rotation: tuple[Tensor, Tensor] | None = None  # the first attention layer leaves it for the others
    # For a model whose lower layers run once for each batch, one of these is set. The first means that only the
    # lower layers run in this pass, and the second that only the others do.
    keep_lower_output: Callable[[Tensor], None] | None = None
    recall_lower_output: Callable[[], Tensor] | None = None

    @classmethod
    def of(
        cls, lengths: list[int], device: torch.device, sharing: tuple[Tensor, Tensor] | None = None
    ) -> "PackedSequences":
        bounds = without_waiting(torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32), device)
        sizes = {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds}
        longest = {"max_seqlen_q": max(lengths), "max_seqlen_kv": max(lengths)}
        arguments: dict[str, Any] = {"qkv_format": "thd", **sizes, **longest}
        return cls(lengths=lengths, sharing=sharing, **arguments)


class PackedAttention(torch.nn.Module):
    """It also applies RoPE, since Megatron would take a token's position from its place in the pack."""

    frequencies: Tensor  # on the device

    def __init__(self, config: TransformerConfig, pg_collection: ProcessGroupCollection, **_: Any) -> None:
        super().__init__()
        self.scale, self.context = config.softmax_scale, pg_collection.cp

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackedSequences, **__: Any
    ) -> Tensor:
        """[tokens, heads, head size] each, to [tokens, heads x head size]."""
        pack = packed_seq_params
        pack.rotation = pack.rotation or self._rotation(pack, query.dtype)
        query, key = _rotated(query, *pack.rotation), _rotated(key, *pack.rotation)
        if self.context.size() > 1:
            parts = self._with_their_prefixes(query, key, value, pack.lengths)
            outputs = [self._attend(q, k, v, attn_mask=causal_lower_right(len(q), len(k))) for q, k, v in parts]
            return torch.cat(outputs).flatten(1)
        if not pack.sharing:
            return self._within_each(pack, query, key, value).flatten(1)
        # Only here do shared tokens exist once for each sequence.
        places, firsts = pack.sharing
        whole = self._within_each(pack, *(take_rows(tensor, places) for tensor in (query, key, value)))
        return take_rows(whole.flatten(1), firsts)

    def _rotation(self, pack: PackedSequences, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """[own tokens, 1, rotating dimensions] The factors of each dimension, and of its partner."""
        positions = torch.cat([torch.arange(length) for length in pack.lengths])
        own = positions[context_share(pack.lengths, self.context.rank(), self.context.size())]
        own = without_waiting(own, self.frequencies.device)
        angles = (own[pack.sharing[1]] if pack.sharing else own)[:, None, None] * self.frequencies
        cosines, sines = angles.cos().to(dtype), angles.sin().to(dtype)
        return torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)

    def _within_each(self, pack: PackedSequences, *heads: Tensor) -> Tensor:
        if heads[0].is_cuda and heads[0].dtype == torch.bfloat16:
            return flash_attention(*heads, pack=pack, scale=self.scale)
        sequences = zip(*(tensor.split(pack.lengths) for tensor in heads), strict=True)
        return torch.cat([self._attend(*sequence, is_causal=True) for sequence in sequences])

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, **mask: Any) -> Tensor:
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        return F.scaled_dot_product_attention(q, k, v, scale=self.scale, enable_gqa=True, **mask)[0].transpose(0, 1)

    def _with_their_prefixes(
        self, query: Tensor, key: Tensor, value: Tensor, lengths: list[int]
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """This rank's two parts of each sequence, each with every rank's keys and values up to its end."""
        rank, ranks = self.context.rank(), self.context.size()
        order = torch.cat([context_share(lengths, other, ranks) for other in range(ranks)]).argsort()
        keys, values = (
            gather_from_sequence_parallel_region(tensor.contiguous(), group=self.context)[order].split(lengths)
            for tensor in (key, value)
        )
        for q, k, v in zip(query.split([length // ranks for length in lengths]), keys, values, strict=True):
            for part, index in zip(q.chunk(2), (rank, 2 * ranks - 1 - rank), strict=True):
                end = (index + 1) * len(part)
                yield part, k[:end], v[:end]


def flash_attention(*heads: Tensor, pack: PackedSequences, scale: float) -> Tensor:
    """One call for a whole pack. torch's public wrapper of this kernel takes other arguments in each release."""
    bounds, longest = pack.cu_seqlens_q, pack.max_seqlen_q
    return torch.ops.aten._flash_attention_forward(
        *(tensor.contiguous() for tensor in heads),
        *(bounds, bounds, longest, longest),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
    )[0]


def _rotated(heads: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    width = cosines.shape[-1]
    if width < heads.shape[-1]:
        rotating, still = heads.split([width, heads.shape[-1] - width], -1)
        return torch.cat([_rotated(rotating, cosines, sines), still], -1)
    return torch.addcmul(heads * cosines, heads.roll(width // 2, -1), sines)
