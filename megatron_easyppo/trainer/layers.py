"""The layer specs: Transformer Engine's layers, or Megatron's own with plain torch where they need that library."""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.extensions.transformer_engine import TENorm
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_submodules,
    get_gpt_layer_with_transformer_engine_submodules,
)
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from torch import Tensor

from megatron_easyppo.trainer.attention import PackedAttention
from megatron_easyppo.trainer.libraries import has_apex


class RMSNorm(torch.nn.Module):
    """Megatron's plain norm refuses sequence parallelism."""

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
    """The kernel computes in fp32 whatever it is given, so bf16 needs no copy."""
    from apex.normalization.fused_layer_norm import fused_rms_norm_affine

    return fused_rms_norm_affine(hidden.to(weight.dtype), weight, weight.shape, eps)


class DeltaNetNorm(torch.nn.RMSNorm):
    """Its model's one norm that is not zero-centred. Megatron's would be, which changes what weight decay does."""

    def __init__(self, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=torch.float32)

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden.float())


class DeltaNet(GatedDeltaNet):
    gate_params_dtype = torch.float32  # the decay is an exponential of an exponential of these

    def _resolve_cu_seqlens(self, _padded_bounds: None, bounds: Tensor, *_: Any, **__: Any) -> Tensor:
        """Megatron would check the sequences' bounds on the host, which waits for the GPU four times in each layer."""
        return bounds


class OffloadingStack(HybridStack):
    """With recomputation, all that the layers save for the backward pass is their inputs."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return super().forward(*args, **kwargs)


def stack_spec(config: TransformerConfig, offload_activations: bool) -> ModuleSpec:
    """A decoder layer becomes two of HybridModel's. Both kinds of layer give a parameter the same checkpoint key."""
    experts = config.num_moe_experts
    if config.transformer_impl == "transformer_engine":
        whole = get_gpt_layer_with_transformer_engine_submodules(experts, True, config.qk_layernorm)  # grouped GEMM
        final_norm = TENorm
        if has_plain_attention(config):
            whole.self_attention.submodules.core_attention = PackedAttention
    else:
        whole, final_norm = _plain_layer(config), RMSNorm

    def part(*names: str) -> TransformerLayerSubmodules:
        kept = (*names, "sharded_state_dict_keys_map")
        return TransformerLayerSubmodules(**{name: getattr(whole, name) for name in kept})

    attention = part("input_layernorm", "self_attention", "self_attn_bda")
    mlp = part("pre_mlp_layernorm", "mlp", "mlp_bda")
    linears = whole.self_attention.submodules
    delta_net = replace(
        attention,
        self_attention=ModuleSpec(
            DeltaNet, submodules=GatedDeltaNetSubmodules(linears.linear_qkv, DeltaNetNorm, linears.linear_proj)
        ),
        sharded_state_dict_keys_map={"input_layernorm.": "self_attention.in_proj.layer_norm_"},
    )
    layers = HybridStackSubmodules(
        gdn_layer=ModuleSpec(TransformerLayer, submodules=delta_net),
        attention_layer=ModuleSpec(TransformerLayer, submodules=attention),
        mlp_layer=ModuleSpec(MLPLayer, submodules=mlp),
        moe_layer=ModuleSpec(TransformerLayer, submodules=replace(mlp, sharded_state_dict_keys_map={})),
        final_norm=final_norm,
    )
    return ModuleSpec(OffloadingStack if offload_activations else HybridStack, submodules=layers)


def has_plain_attention(config: TransformerConfig) -> bool:
    return config.transformer_impl != "transformer_engine" or not _has_packed_kernel(config.kv_channels)


def _has_packed_kernel(head_size: int) -> bool:
    """cuDNN trains on packs on Hopper and data-centre Blackwell only. Elsewhere, without flash-attn, Transformer Engine
    would in silence pad them and store whole attention matrices."""
    first_without = (12, 0) if head_size <= 128 else (10, 0)  # larger heads are relied on for Hopper alone
    return (9, 0) <= torch.cuda.get_device_capability() < first_without or find_spec("flash_attn") is not None


def _plain_layer(config: TransformerConfig) -> TransformerLayerSubmodules:
    layer = get_gpt_layer_local_submodules(config.num_moe_experts, normalization="RMSNorm")
    layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
    attention = layer.self_attention.submodules
    attention.core_attention = PackedAttention
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    return layer
