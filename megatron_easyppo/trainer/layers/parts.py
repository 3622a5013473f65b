"""The modules that layers are assembled from: Transformer Engine's, or Megatron's own with plain torch."""

from dataclasses import dataclass
from typing import Any

from megatron.core.extensions.transformer_engine import TENorm
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_submodules,
    get_gpt_layer_with_transformer_engine_submodules,
)
from megatron.core.transformer import TransformerConfig, TransformerLayerSubmodules

from megatron_easyppo.trainer.groups import Groups
from megatron_easyppo.trainer.layers.norm import RMSNorm


@dataclass(frozen=True)
class Parts:
    """Chooses Transformer Engine's modules or the plain ones. Both give a parameter the same key in a checkpoint."""

    config: TransformerConfig
    groups: Groups

    @property
    def has_transformer_engine(self) -> bool:
        return self.config.transformer_impl == "transformer_engine"

    @property
    def norm(self) -> Any:
        return TENorm if self.has_transformer_engine else RMSNorm

    def mixer_half(self, latent: bool = False) -> TransformerLayerSubmodules:
        """Megatron's attention, with the norm before it and the residual sum after it."""
        return _only(self._whole_layer(None, latent), "input_layernorm", "self_attention", "self_attn_bda")

    def mlp_half(self, experts: int | None = None) -> TransformerLayerSubmodules:
        return _only(self._whole_layer(experts, False), "pre_mlp_layernorm", "mlp", "mlp_bda")

    def _whole_layer(self, experts: int | None, latent: bool) -> TransformerLayerSubmodules:
        if self.has_transformer_engine:
            return get_gpt_layer_with_transformer_engine_submodules(
                experts,
                moe_grouped_gemm=True,
                qk_layernorm=self.config.qk_layernorm and not latent,  # which would fuse the latent norms away
                multi_latent_attention=latent,
            )
        layer = get_gpt_layer_local_submodules(experts, multi_latent_attention=latent, normalization="RMSNorm")
        layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
        return layer


def _only(layer: TransformerLayerSubmodules, *names: str) -> TransformerLayerSubmodules:
    return TransformerLayerSubmodules(
        **{name: getattr(layer, name) for name in (*names, "sharded_state_dict_keys_map")}
    )
