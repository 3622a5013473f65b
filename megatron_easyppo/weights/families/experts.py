"""A mixture of experts in the place of each MLP.

The table has a row for each expert, so that no tensor grows with their number. Some checkpoints, and transformers in
memory, stack a layer's experts in two tensors instead.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from megatron_easyppo.weights.families.table import Row, swiglu_rows

_ONE_EXPERT = re.compile(r"(?<=\.experts\.)\d+\.(gate|up|down)_proj\.weight$")


def expert_count(hf: PreTrainedConfig) -> int:
    return getattr(hf, "num_experts", 0)


def shared_expert_size(hf: PreTrainedConfig) -> int:
    return getattr(hf, "shared_expert_intermediate_size", 0)


def is_expert(key: str) -> bool:
    return ".mlp.experts." in key


def mixture_rows(hf: PreTrainedConfig) -> list[Row]:
    width = hf.hidden_size
    experts = [
        swiglu_rows(f"mlp.experts.experts.{index}", f"mlp.experts.{index}", width, hf.moe_intermediate_size)
        for index in range(hf.num_experts)
    ]
    rows = [
        Row("pre_mlp_layernorm.weight", {"post_attention_layernorm.weight": (width,)}),
        Row("mlp.router.weight", {"mlp.gate.weight": (hf.num_experts, width)}),
        *(row for same_layer in zip(*experts, strict=True) for row in same_layer),  # in the order of their stacks
    ]
    if size := shared_expert_size(hf):
        rows += swiglu_rows("mlp.shared_experts", "mlp.shared_expert", width, size)
        rows.append(Row("mlp.shared_experts.gate_weight", {"mlp.shared_expert_gate.weight": (1, width)}))
    return rows


def mixture_options(hf: PreTrainedConfig) -> dict[str, Any]:
    """Every token goes to the experts that it chooses, with no auxiliary loss, so no layout changes a result."""
    return {
        "num_moe_experts": hf.num_experts,
        "moe_ffn_hidden_size": hf.moe_intermediate_size,
        "moe_router_topk": hf.num_experts_per_tok,
        "moe_router_pre_softmax": not getattr(hf, "norm_topk_prob", True),
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",
        "moe_shared_expert_intermediate_size": shared_expert_size(hf) or None,
        "moe_shared_expert_gate": bool(shared_expert_size(hf)),
    }


def unstacked(name: str, shape: Sequence[int]) -> dict[str, Any]:
    """The table's names for what a tensor holds, each with its index into that tensor."""
    prefix, _, last = name.rpartition(".")
    if not prefix.endswith(".experts") or len(shape) != 3:
        return {name: ...}
    half = shape[1] // 2
    parts = {"gate_proj": slice(half), "up_proj": slice(half, None)} if last == "gate_up_proj" else {last: slice(None)}
    return {f"{prefix}.{e}.{part}.weight": (e, rows) for e in range(shape[0]) for part, rows in parts.items()}


def stacked(tensors: Iterable[tuple[str, Tensor]], experts: int) -> Iterator[tuple[str, Tensor]]:
    """The inverse, for tensors in the table's order."""

    def stack_of(item: tuple[str, Tensor]) -> str:
        return _ONE_EXPERT.sub(lambda match: "down_proj" if match[1] == "down" else "gate_up_proj", item[0])

    for name, members in groupby(tensors, stack_of):
        first_name, first = next(members)
        if first_name == name:
            yield name, first
            continue
        stack = first.new_empty(experts * (2 if name.endswith("gate_up_proj") else 1), *first.shape)
        stack[0] = first
        for slot, (_, tensor) in zip(stack[1:], members, strict=True):
            slot.copy_(tensor)
        yield name, stack.view(experts, -1, first.shape[1])
