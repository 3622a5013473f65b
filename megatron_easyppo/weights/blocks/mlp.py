"""The dense MLP with a SwiGLU activation."""

from dataclasses import dataclass
from typing import Any

from megatron_easyppo.weights.blocks.block import Block, Pass, Rule, divides
from megatron_easyppo.weights.table import Row, Shape, norm, projection


@dataclass(frozen=True, eq=False)
class Mlp(Block):
    symbol = "-"

    def rows(self) -> list[Row]:
        width = self.hf.hidden_size
        first_norm = norm("mlp.linear_fc1.layer_norm_weight", "post_attention_layernorm.weight", width)
        return [first_norm, *swiglu_rows("mlp", "mlp", width, self.hf.intermediate_size)]

    def megatron_options(self) -> dict[str, Any]:
        return {"ffn_hidden_size": self.hf.intermediate_size}

    def tensor_rules(self) -> list[Rule]:
        return [divides("intermediate_size", self.hf.intermediate_size)]

    def saved_bytes(self, run: Pass) -> float:
        return run.number_bytes * swiglu_copies(run) * self.hf.intermediate_size / run.tensor


def swiglu_rows(key: str, name: str, width: int, inner: int) -> list[Row]:
    gate_and_up: dict[str, Shape] = {f"{name}.{part}_proj.weight": (inner, width) for part in ("gate", "up")}
    return [
        projection(f"{key}.linear_fc1.weight", gate_and_up),
        projection(f"{key}.linear_fc2.weight", {f"{name}.down_proj.weight": (width, inner)}, "inputs"),
    ]


def swiglu_copies(run: Pass) -> int:
    """How many tensors of the intermediate size are saved. The fused kernel keeps only its input and its result."""
    return 3 if run.on_gpu else 5
