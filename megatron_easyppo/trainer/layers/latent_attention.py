"""Megatron's multi-head latent attention, on our process groups and with positions that follow a pack's sequences."""

from dataclasses import replace
from typing import Any

import torch
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    gather_from_tensor_model_parallel_region,
    scatter_to_sequence_parallel_region,
)
from megatron.core.transformer import ModuleSpec, TransformerLayer
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor

from megatron_easyppo.trainer.layers.attention import PackedAttention, has_plain_attention
from megatron_easyppo.trainer.layers.parts import Parts
from megatron_easyppo.trainer.layers.rotary import Rotary
from megatron_easyppo.trainer.sequences import PackedSequences
from megatron_easyppo.weights.blocks.block import Block
from megatron_easyppo.weights.blocks.latent_attention import LATENT_NORM_EPSILON
from megatron_easyppo.weights.rope_settings import rope


def spec(parts: Parts, block: Block) -> ModuleSpec:
    def latent_norm(config: Any, hidden_size: int, **_: Any) -> torch.nn.Module:
        return parts.norm(config=config, hidden_size=hidden_size, eps=LATENT_NORM_EPSILON)

    half = parts.mixer_half(latent=True)
    given = half.self_attention.submodules
    column_parallel = given.linear_q_proj
    submodules = replace(
        given,
        linear_q_proj=ModuleSpec(column_parallel, params={"tp_group": parts.groups.tp}),  # Megatron gives it none
        linear_q_down_proj=column_parallel,
        linear_kv_down_proj=column_parallel,
        q_layernorm=latent_norm,
        kv_layernorm=latent_norm,
        core_attention=PackedAttention if has_plain_attention(parts.config) else given.core_attention,
    )
    frequencies, scale = rope(block.hf)
    params = half.self_attention.params | {"rotary": Rotary(frequencies, parts.groups.cp), "rotary_scale": scale}
    attention = ModuleSpec(LatentAttention, params=params, submodules=submodules)
    return ModuleSpec(
        TransformerLayer, submodules=replace(half, self_attention=attention, sharded_state_dict_keys_map={})
    )


class LatentAttention(MLASelfAttention):
    def __init__(self, *args: Any, rotary: Rotary, rotary_scale: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._rotary = rotary
        self._rotary_scale = rotary_scale

    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        """Use the submodules as given. Megatron would add a norm to queries without a latent, as Moonlight's are."""
        return vars(submodules)

    def forward(self, hidden: Tensor, *, packed_seq_params: PackedSequences, **_: Any) -> tuple[Tensor, None]:
        """Replaces Megatron's `forward`, which needs Transformer Engine and the global process groups."""
        heads = (tensor.contiguous() for tensor in self._heads(hidden, packed_seq_params))
        attended = self._run_core_attention(*heads, None, packed_seq_params)  # which pads the values to the keys' size
        return self.linear_proj(attended.reshape(len(attended), 1, -1))

    def _heads(self, hidden: Tensor, pack: PackedSequences) -> tuple[Tensor, Tensor, Tensor]:
        """From [this rank's tokens, 1, hidden size] to queries, keys and values: [all tokens, own heads, size]."""
        config, heads = self.config, self.num_attention_heads_per_partition
        if config.q_lora_rank:
            query, _bias = self.linear_q_up_proj(self.q_layernorm(self._project_down(self.linear_q_down_proj, hidden)))
        else:
            query, _bias = self.linear_q_proj(hidden)
        sizes = [config.kv_lora_rank, config.qk_pos_emb_head_dim]
        latent, key_rotating = self._project_down(self.linear_kv_down_proj, hidden).split(sizes, -1)
        key_and_value, _bias = self.linear_kv_up_proj(self.kv_layernorm(latent.contiguous()))
        # All heads share this part, so the gather's backward pass sums the ranks' gradients.
        key_rotating = gather_from_sequence_parallel_region(key_rotating.contiguous(), group=self.tp_group)

        query_still, query_rotating = query.view(len(query), heads, -1).split([config.qk_head_dim, sizes[1]], -1)
        key_still, value = key_and_value.view(len(query), heads, -1).split([config.qk_head_dim, config.v_head_dim], -1)
        query = torch.cat([query_still, self._rotate(query_rotating, pack)], -1)
        key = torch.cat([key_still, self._rotate(key_rotating, pack).expand(-1, heads, -1)], -1)
        return query, key, value

    def _project_down(self, linear: torch.nn.Module, hidden: Tensor) -> Tensor:
        """Project to a latent. `linear` gives some features of all tokens, so regroup them by token for the norm."""
        whole = gather_from_tensor_model_parallel_region(linear(hidden)[0], group=self.tp_group)
        return scatter_to_sequence_parallel_region(whole, group=self.tp_group)

    def _rotate(self, heads: Tensor, pack: PackedSequences) -> Tensor:
        """Apply interleaved RoPE. It reorders the dimensions of queries and keys alike, which changes no logit."""
        halves = torch.cat([heads[..., 0::2], heads[..., 1::2]], -1)
        return self._rotary(halves * self._rotary_scale, pack)
