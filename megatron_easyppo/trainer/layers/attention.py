"""Causal attention within each sequence of a pack, in plain torch. Megatron's own refuses packs."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from megatron_easyppo.trainer.layers.parts import Parts
from megatron_easyppo.trainer.layers.rotary import Rotary
from megatron_easyppo.trainer.packing import context_share
from megatron_easyppo.trainer.sequences import PackedSequences, take_rows
from megatron_easyppo.weights.blocks.attention import Attention
from megatron_easyppo.weights.blocks.block import Block
from megatron_easyppo.weights.rope_settings import rope


def spec(parts: Parts, block: Attention) -> ModuleSpec:
    half = parts.mixer_half()
    attention = half.self_attention.submodules
    if has_plain_attention(parts.config):
        frequencies, _ = rope(block.hf)
        attention.core_attention = partial(PackedAttention, rotary=Rotary(frequencies, parts.groups.cp))
    if block.has_qk_norm and not parts.has_transformer_engine:
        attention.q_layernorm = attention.k_layernorm = parts.norm
    return ModuleSpec(TransformerLayer, submodules=half)


def window_options(halves: list[Block]) -> dict[str, Any]:
    """The sliding-window options of Megatron's TransformerConfig: one window size, and a flag for each layer."""
    windows = [block.window or 0 if isinstance(block, Attention) else 0 for block in halves]
    if not any(windows):
        return {}
    return {"window_size": (max(windows) - 1, 0), "window_attn_skip_freq": [int(size > 0) for size in windows]}


def has_plain_attention(config: TransformerConfig) -> bool:
    """Whether the model uses `PackedAttention`, and not Transformer Engine's attention."""
    if config.window_size and config.context_parallel_size > 1:  # Transformer Engine's ring has no window
        return True
    return config.transformer_impl != "transformer_engine" or not _has_packed_kernel(config.kv_channels)


def _has_packed_kernel(head_size: int) -> bool:
    """Whether Transformer Engine has a fused attention kernel for packed sequences on this GPU.

    cuDNN trains on packs on Hopper and data-centre Blackwell only. Elsewhere, without flash-attn, Transformer Engine
    would silently pad them and store whole attention matrices.
    """
    first_without = (12, 0) if head_size <= 128 else (10, 0)  # larger heads are relied on for Hopper alone
    return (9, 0) <= torch.cuda.get_device_capability() < first_without or find_spec("flash_attn") is not None


class PackedAttention(torch.nn.Module):
    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        pg_collection: ProcessGroupCollection,
        rotary: Rotary | None = None,
        **_: Any,
    ) -> None:
        """With no `rotary`, the queries and keys arrive rotated."""
        super().__init__()
        self.scale = config.softmax_scale
        self.context = pg_collection.cp
        self.rotary = rotary
        slides = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        self.window = config.window_size[0] + 1 if slides else None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackedSequences, **__: Any
    ) -> Tensor:
        """Each input is [tokens, heads, head size], and the result is [tokens, heads x head size]."""
        pack = packed_seq_params
        if self.rotary:
            query, key = self.rotary(query, pack), self.rotary(key, pack)
        if self.context.size() > 1:
            parts = self._with_their_prefixes(query, key, value, pack.lengths)
            return torch.cat([self._attend(*part) for part in parts]).flatten(1)
        if not pack.sharing:
            return self._within_each(pack, query, key, value).flatten(1)
        # Only here do shared tokens exist once for each sequence.
        places, firsts = pack.sharing
        whole = self._within_each(pack, *(take_rows(tensor, places) for tensor in (query, key, value)))
        return take_rows(whole.flatten(1), firsts)

    def _within_each(self, pack: PackedSequences, *heads: Tensor) -> Tensor:
        if _has_flash_kernel(heads[0]):
            return flash_attention(*heads, pack=pack, scale=self.scale, window=self.window)
        sequences = zip(*(tensor.split(pack.lengths) for tensor in heads), strict=True)
        return torch.cat([self._attend(*sequence) for sequence in sequences])

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Causal attention within one sequence. If there are fewer queries than keys, they are the last tokens'."""
        if not self.window or len(key) <= self.window:
            if len(query) == len(key):
                return self._masked(query, key, value, is_causal=True)
            return self._masked(query, key, value, attn_mask=causal_lower_right(len(query), len(key)))
        if _has_flash_kernel(query):
            return flash_attention(
                query[None], key[None], value[None], pack=None, scale=self.scale, window=self.window
            )[0]
        # A window's worth of queries at a time, so that no mask grows with the sequence.
        positions, outputs = torch.arange(len(key), device=key.device), []
        for start, queries in zip(
            range(len(key) - len(query), len(key), self.window), query.split(self.window), strict=True
        ):
            seen = slice(max(0, start - self.window + 1), start + len(queries))
            distances = positions[start : seen.stop, None] - positions[seen]
            mask = (distances >= 0) & (distances < self.window)
            outputs.append(self._masked(queries, key[seen], value[seen], attn_mask=mask))
        return torch.cat(outputs)

    def _masked(self, query: Tensor, key: Tensor, value: Tensor, **mask: Any) -> Tensor:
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


def _has_flash_kernel(heads: Tensor) -> bool:
    return heads.is_cuda and heads.dtype == torch.bfloat16


def flash_attention(*heads: Tensor, pack: PackedSequences | None, scale: float, window: int | None = None) -> Tensor:
    """Causal flash attention over a whole pack, in one call.

    It calls torch's private operator, because the public wrapper takes other arguments in each release.
    With no `pack`, the tensors are [1, tokens, heads, head size], and the queries are those of the last keys.
    """
    if pack:
        lengths = (pack.cu_seqlens_q, pack.cu_seqlens_q, pack.max_seqlen_q, pack.max_seqlen_q)
    else:
        lengths = (None, None, heads[0].shape[1], heads[1].shape[1])
    return torch.ops.aten._flash_attention_forward(
        *(tensor.contiguous() for tensor in heads),
        *lengths,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        **({"window_size_left": window - 1, "window_size_right": 0} if window else {}),
    )[0]
