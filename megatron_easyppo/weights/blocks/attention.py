"""Grouped-query attention, over all earlier tokens or over a sliding window."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from megatron_easyppo.weights.blocks.block import Block, Pass, Rule, divides
from megatron_easyppo.weights.rope_settings import rope, rotary_share
from megatron_easyppo.weights.table import Row, norm, projection


@dataclass(frozen=True)
class _GatedQkvRow(Row):
    """HF keeps each query head beside its gate. Megatron keeps a group's query heads together, and then their gates."""

    head_size: int = 0

    def join(self, read: Callable[[str], Tensor]) -> Tensor:
        return super().join(lambda name: self._swap(read(name), -1, 2) if "q_proj" in name else read(name))

    def split(self, tensor: Tensor) -> dict[str, Tensor]:
        parts = super().split(tensor).items()
        return {name: self._swap(part, 2, -1) if "q_proj" in name else part for name, part in parts}

    def _swap(self, queries: Tensor, outer: int, inner: int) -> Tensor:
        return queries.unflatten(0, (self.groups, outer, inner, self.head_size)).transpose(1, 2).flatten(0, 3)


@dataclass(frozen=True, eq=False)
class Attention(Block):
    has_qkv_bias: bool = False
    has_qk_norm: bool = False
    has_output_gate: bool = False
    may_rotate_partly: bool = False  # whether transformers heeds partial_rotary_factor in this family
    window: int | None = None  # the number of tokens that a token sees, itself included

    symbol = "*"

    def __post_init__(self) -> None:
        if getattr(self.hf, "attention_bias", False) and not self.has_qkv_bias:
            raise ValueError("attention_bias = True is not implemented for this model type")
        # YaRN's factor is folded into the attention's scale, which is right only if every dimension rotates.
        share, rope_type = rotary_share(self.hf), self.hf.rope_parameters["rope_type"]
        if share != 1 and not (self.may_rotate_partly and rope_type == "default"):
            raise ValueError(
                f"partial_rotary_factor = {share!r} is not implemented with {rope_type} RoPE for this model type"
            )

    @property
    def head_size(self) -> int:
        return getattr(self.hf, "head_dim", None) or self.hf.hidden_size // self.hf.num_attention_heads

    def rows(self) -> list[Row]:
        width, attended = self.hf.hidden_size, self.hf.num_attention_heads * self.head_size
        rows = [
            norm("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight", width),
            replace(self._qkv_row("weight", width), is_projection=True),
            projection("self_attention.linear_proj.weight", {"self_attn.o_proj.weight": (width, attended)}, "inputs"),
        ]
        if self.has_qkv_bias:
            rows.append(self._qkv_row("bias"))
        for x in "qk" if self.has_qk_norm else "":
            rows.append(norm(f"self_attention.{x}_layernorm.weight", f"self_attn.{x}_norm.weight", self.head_size))
        return rows

    def _qkv_row(self, kind: str, *columns: int) -> Row:
        """The fused QKV weight or bias. Megatron keeps each key-value head beside the query heads that use it."""
        key, groups = f"self_attention.linear_qkv.{kind}", self.hf.num_key_value_heads
        heads = {"q": self.hf.num_attention_heads * (2 if self.has_output_gate else 1), "k": groups, "v": groups}
        parts = {f"self_attn.{name}_proj.{kind}": (count * self.head_size, *columns) for name, count in heads.items()}
        if self.has_output_gate:
            return _GatedQkvRow(key, parts, groups, head_size=self.head_size)
        return Row(key, parts, groups)

    def megatron_options(self) -> dict[str, Any]:
        _, rope_scale = rope(self.hf)
        return {
            "num_query_groups": self.hf.num_key_value_heads,
            "kv_channels": self.head_size,
            # YaRN scales the rotation of both queries and keys, which is to scale the attention logits by its square.
            "softmax_scale": rope_scale**2 / math.sqrt(self.head_size),
            "add_qkv_bias": self.has_qkv_bias,
            "qk_layernorm": self.has_qk_norm,
            "attention_output_gate": self.has_output_gate,
        }

    def tensor_rules(self) -> list[Rule]:
        groups = self.hf.num_key_value_heads
        return [
            divides("num_attention_heads", self.hf.num_attention_heads),
            Rule(f"divide or be a multiple of num_key_value_heads ({groups})", lambda n: 0 in (groups % n, n % groups)),
        ]

    def saved_bytes(self, run: Pass) -> float:
        hf, head, size = self.hf, self.head_size, run.number_bytes
        queries, keys = hf.num_attention_heads * head / run.tensor, max(1, hf.num_key_value_heads / run.tensor) * head
        whole = sum(shape[0] for shape in self._qkv_row("bias").parts.values())
        projected = whole if run.tensor > hf.num_key_value_heads else whole / run.tensor  # or each rank gathers it all
        total = size * (projected + 2 * queries + 2 * keys + 4 * head)
        if self.has_output_gate:
            total += (4 + size) * queries
        if self.has_qk_norm:
            total += run.norm_bytes(queries + keys)
        if not run.transformer_engine or (self.window and run.context > 1):
            total += plain_attention_bytes(run, queries, keys)
        return total

    def cache_bytes(self, tokens: int, width: int, number_bytes: int) -> float:
        heads = max(1, self.hf.num_key_value_heads / width)
        return min(tokens, self.window or tokens) * 2 * heads * self.head_size * number_bytes

    @property
    def flops_per_attended_pair(self) -> float:
        return 4 * self.hf.num_attention_heads * self.head_size


def plain_attention_bytes(run: Pass, queries: float, keys: float) -> float:
    """What attention in plain torch saves beyond Transformer Engine's, for queries and keys of these widths."""
    total = run.number_bytes * (queries + 2 * keys * (run.context - 1))
    if run.context > 1 and not run.on_gpu:  # a CPU is given a mask for queries that start in the middle of their keys
        total += run.number_bytes * run.longest * (0.5 + 0.25 / run.context)
    return total


def attention_layers(hf: PreTrainedConfig, **features: bool) -> list[Attention]:
    """Each layer's attention, with the window that transformers gives it. Without `layer_types`, all are alike."""
    window = getattr(hf, "sliding_window", None)
    full = Attention(hf, **features)
    sliding = replace(full, window=window) if window and window < hf.max_position_embeddings else full
    by_type = {"full_attention": full, "sliding_attention": sliding}
    return of_layer_types(hf, by_type) if getattr(hf, "layer_types", None) else [sliding] * hf.num_hidden_layers


def of_layer_types[T](hf: PreTrainedConfig, by_type: dict[str, T]) -> list[T]:
    if unknown := sorted(set(hf.layer_types) - by_type.keys()):
        raise ValueError(
            f"layer_types has {unknown[0]!r}, which is not implemented; the supported types are {', '.join(by_type)}"
        )
    return [by_type[kind] for kind in hf.layer_types]
