"""A mixture of experts in the place of an MLP.

Every token goes to the experts that it chooses, with no auxiliary loss, so no layout changes a result.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from megatron_easyppo.weights.blocks.block import Block, Pass, Rule, divides, require
from megatron_easyppo.weights.blocks.mlp import swiglu_copies, swiglu_rows
from megatron_easyppo.weights.table import Row, Shape, norm


@dataclass(frozen=True, eq=False)
class Experts(Block):
    """The base class of mixtures of experts. Its subclasses differ in their router and their shared expert."""

    symbol = "E"
    never_in_fp8 = ("*.mlp.gate",)  # the router

    @property
    @abstractmethod
    def count(self) -> int: ...

    @property
    @abstractmethod
    def shared_size(self) -> int:
        """The intermediate size of the expert that every token goes through, or 0 if there is none."""

    def rows(self) -> list[Row]:
        width, inner = self.hf.hidden_size, self.hf.moe_intermediate_size
        experts = [swiglu_rows(f"mlp.experts.experts.{n}", f"mlp.experts.{n}", width, inner) for n in range(self.count)]
        return [
            norm("pre_mlp_layernorm.weight", "post_attention_layernorm.weight", width),
            Row("mlp.router.weight", {"mlp.gate.weight": (self.count, width)}, cut=None),
            *(row for same_layer in zip(*experts, strict=True) for row in same_layer),  # in the order of their stacks
        ]

    def megatron_options(self) -> dict[str, Any]:
        return {
            "num_moe_experts": self.count,
            "moe_ffn_hidden_size": self.hf.moe_intermediate_size,
            "moe_router_topk": self.hf.num_experts_per_tok,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
            "moe_shared_expert_intermediate_size": self.shared_size or None,
        }

    def tensor_rules(self) -> list[Rule]:
        return [divides("the shared expert's intermediate size", self.shared_size)] if self.shared_size else []

    def sampler_rules(self) -> list[Rule]:
        """Unlike the trainer, vLLM cuts each expert over its tensor-parallel ranks."""
        return [*self.tensor_rules(), divides("moe_intermediate_size", self.hf.moe_intermediate_size)]

    def saved_bytes(self, run: Pass) -> float:
        """If routing is even, a rank's experts receive as many tokens as it sends."""
        hf, copies = self.hf, swiglu_copies(run)
        routed = hf.hidden_size + (copies if run.on_gpu else copies + 1) * hf.moe_intermediate_size
        shared = hf.hidden_size + copies * self.shared_size if self.shared_size else 0
        return run.number_bytes * (hf.num_experts_per_tok * routed + shared) / run.tensor

    @property
    def flops_per_token(self) -> float:
        hf = self.hf
        unchosen = self.count - hf.num_experts_per_tok
        return super().flops_per_token - 2 * unchosen * 3 * hf.hidden_size * hf.moe_intermediate_size


@dataclass(frozen=True, eq=False)
class SoftmaxExperts(Experts):
    """Qwen's experts: the router takes the highest logits, and any shared expert has a gate."""

    @property
    def count(self) -> int:
        return self.hf.num_experts

    @property
    def shared_size(self) -> int:
        return getattr(self.hf, "shared_expert_intermediate_size", 0)

    def rows(self) -> list[Row]:
        if not self.shared_size:
            return super().rows()
        width = self.hf.hidden_size
        gate = Row("mlp.shared_experts.gate_weight", {"mlp.shared_expert_gate.weight": (1, width)}, cut=None)
        return [*super().rows(), *swiglu_rows("mlp.shared_experts", "mlp.shared_expert", width, self.shared_size), gate]

    def megatron_options(self) -> dict[str, Any]:
        return super().megatron_options() | {
            "moe_router_pre_softmax": not getattr(self.hf, "norm_topk_prob", True),
            "moe_shared_expert_gate": bool(self.shared_size),
        }


@dataclass(frozen=True, eq=False)
class SigmoidExperts(Experts):
    """DeepSeek-V3's experts: the router takes the highest sums of a sigmoid and a fixed bias, in the best groups."""

    def __post_init__(self) -> None:
        hf = self.hf
        require(hf, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1, norm_topk_prob=True)
        # Megatron does not normalise a single choice.
        for field, least in {"n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}.items():
            if (getattr(hf, field) or 0) < least:
                raise ValueError(f"{field} = {getattr(hf, field)!r} is not implemented; it must be at least {least}")
        # transformers and vLLM judge a group by its best two experts, and Megatron by as many as this quotient.
        if self._limits_groups and hf.num_experts_per_tok // hf.topk_group != 2:
            raise ValueError(
                f"topk_group = {hf.topk_group} is not implemented with num_experts_per_tok = {hf.num_experts_per_tok}; "
                "it must be half of that, or equal to n_group"
            )

    @property
    def count(self) -> int:
        return self.hf.n_routed_experts

    @property
    def shared_size(self) -> int:
        return self.hf.n_shared_experts * self.hf.moe_intermediate_size

    @property
    def _limits_groups(self) -> bool:
        return self.hf.topk_group < self.hf.n_group

    def rows(self) -> list[Row]:
        bias: dict[str, Shape] = {"mlp.gate.e_score_correction_bias": (self.count,)}
        return [
            *super().rows(),
            Row("mlp.router.expert_bias", bias, always_fp32=True, cut=None, is_fixed=True),
            *swiglu_rows("mlp.shared_experts", "mlp.shared_experts", self.hf.hidden_size, self.shared_size),
        ]

    def megatron_options(self) -> dict[str, Any]:
        hf = self.hf
        options = {"moe_router_score_function": "sigmoid", "moe_router_topk_scaling_factor": hf.routed_scaling_factor}
        if self._limits_groups:
            options |= {"moe_router_num_groups": hf.n_group, "moe_router_group_topk": hf.topk_group}
        return super().megatron_options() | options

    def vllm_overrides(self) -> dict[str, Any]:
        """A config that transformers has written lacks the first two, and vLLM would then route by a softmax."""
        return {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_router_dtype": "float32"}
