"""Gated DeltaNet, a linear attention that carries a state of fixed size along each sequence."""

from dataclasses import dataclass, replace
from typing import Any

from megatron_easyppo.weights.blocks.block import Block, Pass, Rule, divides
from megatron_easyppo.weights.table import Row, norm, projection

_SIZES = ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads", "conv_kernel_dim")
_HOPPER = 9


@dataclass(frozen=True, eq=False)
class DeltaNet(Block):
    symbol = "G"
    is_recurrent = True
    never_in_fp8 = ("*.in_proj_ba",)  # the decay and update gates

    @property
    def _value_width(self) -> int:
        return self.hf.linear_num_value_heads * self.hf.linear_value_head_dim

    @property
    def _convolved_width(self) -> int:
        """The width of the queries, keys and values together."""
        return 2 * self.hf.linear_num_key_heads * self.hf.linear_key_head_dim + self._value_width

    def rows(self) -> list[Row]:
        hf, width, heads = self.hf, self.hf.hidden_size, self.hf.linear_num_value_heads
        convolved, values = self._convolved_width, self._value_width
        inputs = {"qkv": convolved, "z": values, "b": heads, "a": heads}
        output_norm = norm("self_attention.out_norm.weight", "linear_attn.norm.weight", hf.linear_value_head_dim)
        return [
            norm("self_attention.in_proj.layer_norm_weight", "input_layernorm.weight", width),
            projection(
                "self_attention.in_proj.weight",
                {f"linear_attn.in_proj_{name}.weight": (size, width) for name, size in inputs.items()},
            ),
            Row(
                "self_attention.conv1d.weight", {"linear_attn.conv1d.weight": (convolved, 1, hf.linear_conv_kernel_dim)}
            ),
            Row("self_attention.A_log", {"linear_attn.A_log": (heads,)}, always_fp32=True),
            Row("self_attention.dt_bias", {"linear_attn.dt_bias": (heads,)}, always_fp32=True),
            replace(output_norm, always_fp32=True),
            projection("self_attention.out_proj.weight", {"linear_attn.out_proj.weight": (width, values)}, "inputs"),
        ]

    def megatron_options(self) -> dict[str, Any]:
        return {f"linear_{name}": getattr(self.hf, f"linear_{name}") for name in _SIZES}

    def tensor_rules(self) -> list[Rule]:
        return [divides("linear_num_key_heads", self.hf.linear_num_key_heads)]

    def context_rules(self, tensor: int) -> list[Rule]:
        heads = self.hf.linear_num_key_heads // tensor
        need = f"divide the {heads} key heads of Gated DeltaNet that each tensor-parallel rank has"
        return [Rule(need, lambda size: heads % size == 0)]

    def gpu_libraries(self, generation: int) -> dict[str, str]:
        """On Hopper it also needs tilelang, because the backward pass refuses to run on Triton alone."""
        return {"fla": "flash-linear-attention"} | ({"tilelang": "tilelang"} if generation == _HOPPER else {})

    def saved_bytes(self, run: Pass) -> float:
        hf, size = self.hf, run.number_bytes
        key, value = hf.linear_key_head_dim, hf.linear_value_head_dim
        around = size * 2 * (self._convolved_width + self._value_width) + 20 * self._value_width
        fused = size * (4 * key + value + 64)  # the kernel's inputs, and a row of its 64-token chunk's matrix
        plain = 7100 + 18 * (key + value) + key * value / 8  # also each step of inverting that, and each chunk's state
        return (around + hf.linear_num_value_heads * (fused if run.on_gpu else plain)) / run.tensor

    def state_bytes(self, width: int) -> float:
        """The size of the recurrent state, which is kept in fp32."""
        return 4 * self.hf.linear_key_head_dim * self._value_width / width
