"""The layer specs: Transformer Engine's layers, or Megatron's own with plain torch where they need that library."""

from dataclasses import dataclass, field, replace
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
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from torch import Tensor


@dataclass
class PackedSequences(PackedSeqParams):
    lengths: list[int] = field(default_factory=list)  # on the host, so that no layer waits for the device

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "PackedSequences":
        bounds = torch.tensor([0, *lengths]).cumsum(0).to(device, torch.int32)
        sizes = {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds}
        longest = {"max_seqlen_q": max(lengths), "max_seqlen_kv": max(lengths)}
        arguments: dict[str, Any] = {"qkv_format": "thd", **sizes, **longest}
        return cls(lengths=lengths, **arguments)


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

    def forward(self, hidden: Tensor) -> Tensor:
        return F.rms_norm(hidden.float(), self.weight.shape, self.weight.float() + self.offset, self.eps).to(
            hidden.dtype
        )


class DeltaNetNorm(torch.nn.RMSNorm):
    """Its model's one norm that is not zero-centred. Megatron's would be, which changes what weight decay does."""

    def __init__(self, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=torch.float32)

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden.float())


class DeltaNet(GatedDeltaNet):
    gate_params_dtype = torch.float32  # the decay is an exponential of an exponential of these


class PackedAttention(torch.nn.Module):
    """Causal attention within each sequence of a pack, which Megatron's plain attention refuses."""

    def __init__(self, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self.scale = config.softmax_scale

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackedSequences, **__: Any
    ) -> Tensor:
        """[tokens, heads, head size] each, to [tokens, heads x head size]."""
        sequences = (tensor.transpose(0, 1)[None].split(packed_seq_params.lengths, 2) for tensor in (query, key, value))
        outputs = [
            F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale, enable_gqa=True)[0].transpose(
                0, 1
            )
            for q, k, v in zip(*sequences, strict=True)
        ]
        return torch.cat(outputs).flatten(1)


def stack_spec(config: TransformerConfig) -> ModuleSpec:
    """A decoder layer becomes two of HybridModel's. Both kinds of layer give a parameter the same checkpoint key."""
    if config.transformer_impl == "transformer_engine":
        whole = get_gpt_layer_with_transformer_engine_submodules(qk_layernorm=config.qk_layernorm)
        final_norm = TENorm
        if not _has_packed_kernel(config.kv_channels):
            whole.self_attention.submodules.core_attention = PackedAttention
    else:
        whole, final_norm = _plain_layer(config), RMSNorm

    def part(*names: str) -> TransformerLayerSubmodules:
        kept = (*names, "sharded_state_dict_keys_map")
        return TransformerLayerSubmodules(**{name: getattr(whole, name) for name in kept})

    attention = part("input_layernorm", "self_attention", "self_attn_bda")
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
        mlp_layer=ModuleSpec(MLPLayer, submodules=part("pre_mlp_layernorm", "mlp", "mlp_bda")),
        final_norm=final_norm,
    )
    return ModuleSpec(HybridStack, submodules=layers)


def _has_packed_kernel(head_size: int) -> bool:
    """cuDNN trains on packs on Hopper and data-centre Blackwell only. Elsewhere, without flash-attn, Transformer Engine
    would in silence pad them and store whole attention matrices."""
    first_without = (12, 0) if head_size <= 128 else (10, 0)  # larger heads are relied on for Hopper alone
    return (9, 0) <= torch.cuda.get_device_capability() < first_without or find_spec("flash_attn") is not None


def _plain_layer(config: TransformerConfig) -> TransformerLayerSubmodules:
    layer = get_gpt_layer_local_submodules(normalization="RMSNorm")
    layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
    attention = layer.self_attention.submodules
    attention.core_attention = PackedAttention
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    return layer
