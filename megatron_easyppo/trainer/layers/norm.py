"""RMSNorm for Megatron's plain layers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_easyppo.trainer.libraries import has_apex


class RMSNorm(torch.nn.Module):
    """An RMSNorm that allows sequence parallelism, which Megatron's plain norm refuses."""

    returns_residual = False

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.offset = float(config.layernorm_zero_centered_gamma)
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        # Each rank sees only its share of the tokens, so Megatron must sum this gradient over the ranks.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        self._rms_norm: Callable[..., Tensor] = _apex_rms_norm if has_apex() else _torch_rms_norm

    def forward(self, hidden: Tensor) -> Tensor:
        # In bf16, adding 1 to a zero-centred weight would round away most of what it has learnt.
        weight = self.weight.float() + self.offset if self.offset else self.weight
        return self._rms_norm(hidden, weight, self.eps).to(hidden.dtype)


def _torch_rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(hidden.float(), weight.shape, weight.float(), eps)


def _apex_rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Apex's fused RMSNorm. It computes in fp32 whatever it is given, so a bf16 input needs no fp32 copy."""
    from apex.normalization.fused_layer_norm import fused_rms_norm_affine

    return fused_rms_norm_affine(hidden.to(weight.dtype), weight, weight.shape, eps)
