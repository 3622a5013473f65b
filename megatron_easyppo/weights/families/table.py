"""The two-way table between Hugging Face tensors and Megatron's, and the rows that all dense decoders share.

A Megatron tensor here is the whole, unsharded one, under its key in a distributed checkpoint. Megatron's own sharded
state dict says which piece of it each rank holds, so a table knows nothing about layouts or layer specs.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"

Shape = tuple[int, ...]
Place = tuple[slice, ...]  # of a block within a tensor, along its first axes


@dataclass(frozen=True)
class Row:
    """One Megatron tensor: its HF parts, each cut into `groups` blocks of rows, interleaved block by block."""

    key: str
    parts: dict[str, Shape]
    groups: int = 1
    always_fp32: bool = False  # trained, synced and exported so, whatever the run's dtype

    def join(self, read: Callable[[str], Tensor]) -> Tensor:
        return torch.cat([read(name).unflatten(0, (self.groups, -1)) for name in self.parts], 1).flatten(0, 1)

    def join_block(self, read: Callable[[str, Place], Tensor], place: Place) -> Tensor:
        """`join(...)[place]`, for which only the rows of each part that it needs are read."""
        sizes = [shape[0] for shape in self.parts.values()]
        numbered = dict(zip(self.parts, torch.arange(sum(sizes)).split(sizes), strict=True))
        wanted, blocks, read_rows = self.join(numbered.__getitem__)[place[0]], [], []
        for name, numbers in numbered.items():
            needed = torch.isin(numbers, wanted).nonzero()[:, 0].tolist()
            rows = slice(needed[0], needed[-1] + 1) if needed else slice(0, 0)
            blocks.append(read(name, (rows, *place[1:])))
            read_rows.append(numbers[rows])
        return torch.cat(blocks)[torch.searchsorted(torch.cat(read_rows), wanted)]

    def split(self, tensor: Tensor) -> dict[str, Tensor]:
        """The inverse of `join`. Rows that pad the vocabulary are dropped."""
        sizes = [shape[0] // self.groups for shape in self.parts.values()]
        blocks = tensor[: sum(sizes) * self.groups].unflatten(0, (self.groups, -1)).split(sizes, 1)
        return {name: block.flatten(0, 1).clone() for name, block in zip(self.parts, blocks, strict=True)}

    @property
    def layer(self) -> int | None:
        """The number of its decoder layer, from 0. The embedding, the final norm and the head have none."""
        return int(self.key.split(".")[2]) // 2 if self.key.startswith("decoder.layers.") else None

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.parts.values()))

    def dtype_in(self, run_dtype: str) -> torch.dtype:
        return torch.float32 if self.always_fp32 else getattr(torch, run_dtype)


def head_size(hf: PreTrainedConfig) -> int:
    return getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads


def layer_types(hf: PreTrainedConfig) -> list[str]:
    return getattr(hf, "layer_types", None) or ["full_attention"] * hf.num_hidden_layers


def qkv_row(hf: PreTrainedConfig, kind: str, *columns: int) -> Row:
    """Megatron keeps each key-value head beside the query heads that use it."""
    heads = {"q": hf.num_attention_heads, "k": hf.num_key_value_heads, "v": hf.num_key_value_heads}
    parts = {f"self_attn.{name}_proj.{kind}": (count * head_size(hf), *columns) for name, count in heads.items()}
    return Row(f"self_attention.linear_qkv.{kind}", parts, groups=hf.num_key_value_heads)


def attention_rows(hf: PreTrainedConfig, qkv: Row | None = None) -> list[Row]:
    width, attended = hf.hidden_size, hf.num_attention_heads * head_size(hf)
    return [
        Row("self_attention.linear_qkv.layer_norm_weight", {"input_layernorm.weight": (width,)}),
        qkv or qkv_row(hf, "weight", width),
        Row("self_attention.linear_proj.weight", {"self_attn.o_proj.weight": (width, attended)}),
    ]


def qk_norm_rows(hf: PreTrainedConfig) -> list[Row]:
    return [Row(f"self_attention.{x}_layernorm.weight", {f"self_attn.{x}_norm.weight": (head_size(hf),)}) for x in "qk"]


def swiglu_rows(key: str, name: str, width: int, inner: int) -> list[Row]:
    return [
        Row(f"{key}.linear_fc1.weight", {f"{name}.{part}_proj.weight": (inner, width) for part in ("gate", "up")}),
        Row(f"{key}.linear_fc2.weight", {f"{name}.down_proj.weight": (width, inner)}),
    ]


def mlp_rows(hf: PreTrainedConfig) -> list[Row]:
    norm = Row("mlp.linear_fc1.layer_norm_weight", {"post_attention_layernorm.weight": (hf.hidden_size,)})
    return [norm, *swiglu_rows("mlp", "mlp", hf.hidden_size, hf.intermediate_size)]


@dataclass(frozen=True)
class Family:
    """What sets a model family apart from the plain dense decoder."""

    # For each of the config's layer types, the rows that come before a layer's MLP.
    mixers: Mapping[str, Callable[[PreTrainedConfig], list[Row]]]
    megatron_options: Callable[[PreTrainedConfig], dict[str, Any]] = lambda _: {}  # for TransformerConfig
    mlp: Callable[[PreTrainedConfig], list[Row]] = mlp_rows
    prefix: str = "model."  # of the decoder's HF names
    other_prefix: str | None = None  # that some files have in its place
    untrained: tuple[str, ...] = ()  # prefixes of HF tensors that are only carried through to exports
    partial_rotary: bool = False
    vllm_flags: tuple[str, ...] = ()
    stacks_expert_adapters: bool = False  # whether peft and vLLM expect one LoRA adapter for all of a layer's experts

    def body_rows(self, hf: PreTrainedConfig) -> list[Row]:
        """Everything but the head."""
        rows = [Row(EMBEDDING, {f"{self.prefix}embed_tokens.weight": (hf.vocab_size, hf.hidden_size)})]
        for layer, kind in enumerate(layer_types(hf)):
            # HybridModel makes two layers of each: the mixer, then the MLP.
            for index, half in enumerate([self.mixers[kind](hf), self.mlp(hf)], 2 * layer):
                for row in half:
                    parts = {f"{self.prefix}layers.{layer}.{name}": shape for name, shape in row.parts.items()}
                    rows.append(replace(row, key=f"decoder.layers.{index}.{row.key}", parts=parts))
        return [*rows, Row("decoder.final_norm.weight", {f"{self.prefix}norm.weight": (hf.hidden_size,)})]

    def policy_rows(self, hf: PreTrainedConfig) -> list[Row]:
        head = [] if hf.tie_word_embeddings else [Row(OUTPUT, {"lm_head.weight": (hf.vocab_size, hf.hidden_size)})]
        return self.body_rows(hf) + head

    def critic_rows(self, hf: PreTrainedConfig, bins: tuple[float, ...] = ()) -> list[Row]:
        """The head is named as in transformers' token classification models."""
        outputs = len(bins) or 1
        weight = Row(OUTPUT, {"score.weight": (outputs, hf.hidden_size)})
        return [*self.body_rows(hf), weight, Row("output_layer.bias", {"score.bias": (outputs,)})]
