"""Qwen3.5: Gated DeltaNet layers between gated attention layers, stored inside a vision-language model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from megatron_easyppo.weights.families.table import Family, Row, attention_rows, qk_norm_rows, qkv_row

_DELTA_SIZES = ("linear_key_head_dim", "linear_value_head_dim", "linear_num_key_heads", "linear_num_value_heads")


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


def _gated_attention_rows(hf: PreTrainedConfig) -> list[Row]:
    plain = qkv_row(hf, "weight", hf.hidden_size)
    parts = plain.parts | {"self_attn.q_proj.weight": (2 * hf.num_attention_heads * hf.head_dim, hf.hidden_size)}
    return attention_rows(hf, _GatedQkvRow(plain.key, parts, plain.groups, head_size=hf.head_dim)) + qk_norm_rows(hf)


def _delta_net_rows(hf: PreTrainedConfig) -> list[Row]:
    width, heads = hf.hidden_size, hf.linear_num_value_heads
    values = heads * hf.linear_value_head_dim
    mixed = 2 * hf.linear_num_key_heads * hf.linear_key_head_dim + values
    projections = {"qkv": mixed, "z": values, "b": heads, "a": heads}
    return [
        Row("self_attention.in_proj.layer_norm_weight", {"input_layernorm.weight": (width,)}),
        Row(
            "self_attention.in_proj.weight",
            {f"linear_attn.in_proj_{x}.weight": (n, width) for x, n in projections.items()},
        ),
        Row("self_attention.conv1d.weight", {"linear_attn.conv1d.weight": (mixed, 1, hf.linear_conv_kernel_dim)}),
        Row("self_attention.A_log", {"linear_attn.A_log": (heads,)}, always_fp32=True),
        Row("self_attention.dt_bias", {"linear_attn.dt_bias": (heads,)}, always_fp32=True),
        Row(
            "self_attention.out_norm.weight", {"linear_attn.norm.weight": (hf.linear_value_head_dim,)}, always_fp32=True
        ),
        Row("self_attention.out_proj.weight", {"linear_attn.out_proj.weight": (width, values)}),
    ]


def _megatron_options(hf: PreTrainedConfig) -> dict[str, Any]:
    sizes = {name: getattr(hf, name) for name in (*_DELTA_SIZES, "linear_conv_kernel_dim")}
    return {"qk_layernorm": True, "attention_output_gate": True, "layernorm_zero_centered_gamma": True, **sizes}


QWEN3_5 = Family(
    {"full_attention": _gated_attention_rows, "linear_attention": _delta_net_rows},
    _megatron_options,
    prefix="model.language_model.",
    untrained=("model.visual.", "mtp."),
    partial_rotary=True,
    vllm_flags=("--language-model-only",),
    stacks_expert_adapters=True,
)
