"""Multi-head latent attention (MLA), which makes its keys and values from one narrow vector for each token."""

import math
from dataclasses import dataclass
from typing import Any

from megatron_easyppo.weights.blocks.attention import plain_attention_bytes
from megatron_easyppo.weights.blocks.block import Block, Pass, Rule, divides, require
from megatron_easyppo.weights.rope_settings import rotary_share
from megatron_easyppo.weights.table import Row, norm, projection

LATENT_NORM_EPSILON = 1e-6  # in the models' own code and in transformers, whatever rms_norm_eps is


@dataclass(frozen=True, eq=False)
class LatentAttention(Block):
    symbol = "+"

    def __post_init__(self) -> None:
        hf, rope_settings = self.hf, self.hf.rope_parameters
        require(
            hf, attention_bias=False, rope_interleave=True, index_topk=None, num_key_value_heads=hf.num_attention_heads
        )
        if rotary_share(hf) != 1:
            raise ValueError(f"partial_rotary_factor = {rotary_share(hf)!r} is not implemented with latent attention")
        if rope_settings["rope_type"] not in ("default", "yarn"):
            raise ValueError(f"the RoPE type {rope_settings['rope_type']!r} is not implemented with latent attention")
        has_one_scale = bool(rope_settings.get("mscale")) != bool(rope_settings.get("mscale_all_dim"))
        if rope_settings["rope_type"] == "yarn" and (has_one_scale or rope_settings.get("attention_factor")):
            raise ValueError(
                "with latent attention, YaRN takes both mscale and mscale_all_dim or neither, and no attention_factor: "
                "transformers and vLLM read any other choice differently"
            )

    @property
    def _query_size(self) -> int:
        return self.hf.qk_nope_head_dim + self.hf.qk_rope_head_dim

    @property
    def _latent_size(self) -> int:
        """The size of the key-value latent, together with the rotating part of the keys, which all heads share."""
        return self.hf.kv_lora_rank + self.hf.qk_rope_head_dim

    def rows(self) -> list[Row]:
        hf, width, heads = self.hf, self.hf.hidden_size, self.hf.num_attention_heads

        def linear(key: str, name: str, outputs: int, inputs: int) -> Row:
            return projection(f"self_attention.linear_{key}.weight", {f"self_attn.{name}.weight": (outputs, inputs)})

        if hf.q_lora_rank:
            queries = [
                linear("q_down_proj", "q_a_proj", hf.q_lora_rank, width),
                norm("self_attention.q_layernorm.weight", "self_attn.q_a_layernorm.weight", hf.q_lora_rank),
                linear("q_up_proj", "q_b_proj", heads * self._query_size, hf.q_lora_rank),
            ]
        else:
            queries = [linear("q_proj", "q_proj", heads * self._query_size, width)]
        attended = heads * hf.v_head_dim
        return [
            norm("input_layernorm.weight", "input_layernorm.weight", width),
            *queries,
            linear("kv_down_proj", "kv_a_proj_with_mqa", self._latent_size, width),
            norm("self_attention.kv_layernorm.weight", "self_attn.kv_a_layernorm.weight", hf.kv_lora_rank),
            linear("kv_up_proj", "kv_b_proj", heads * hf.qk_nope_head_dim + attended, hf.kv_lora_rank),
            projection("self_attention.linear_proj.weight", {"self_attn.o_proj.weight": (width, attended)}, "inputs"),
        ]

    def megatron_options(self) -> dict[str, Any]:
        hf = self.hf
        return {
            "multi_latent_attention": True,
            "q_lora_rank": hf.q_lora_rank,
            "kv_lora_rank": hf.kv_lora_rank,
            "qk_head_dim": hf.qk_nope_head_dim,
            "qk_pos_emb_head_dim": hf.qk_rope_head_dim,
            "v_head_dim": hf.v_head_dim,
            "kv_channels": self._query_size,
            "qk_layernorm": True,
            "softmax_scale": self._yarn_scale() ** 2 / self._query_size**0.5,
            # Our layer rotates by itself, so Megatron's RoPE must neither run nor scale anything.
            "rope_type": "rope",
            "rotary_scaling_factor": 1.0,
            "apply_rope_fusion": False,
        }

    def _yarn_scale(self) -> float:
        """YaRN's factor for all dimensions. The rotating ones also get the factor that `rope` returns."""
        settings = self.hf.rope_parameters
        if settings["rope_type"] != "yarn" or settings["factor"] <= 1:
            return 1.0
        return 1 + 0.1 * (settings.get("mscale_all_dim") or 0) * math.log(settings["factor"])

    def tensor_rules(self) -> list[Rule]:
        return [
            *self.sampler_rules(),
            divides("kv_lora_rank plus qk_rope_head_dim", self._latent_size),
            *([divides("q_lora_rank", self.hf.q_lora_rank)] if self.hf.q_lora_rank else []),
        ]

    def sampler_rules(self) -> list[Rule]:
        return [divides("num_attention_heads", self.hf.num_attention_heads)]

    def saved_bytes(self, run: Pass) -> float:
        hf, heads = self.hf, self.hf.num_attention_heads / run.tensor
        latents, queries = ((hf.q_lora_rank or 0) + hf.kv_lora_rank) / run.tensor, heads * self._query_size
        # The queries, keys, values and outputs all have the queries' size, to which the values are padded.
        total = run.norm_bytes(latents) + run.number_bytes * (2 * latents + 3 * queries + heads * hf.v_head_dim)
        if run.transformer_engine:
            return total + run.number_bytes * queries
        return total + plain_attention_bytes(run, queries, queries)

    def cache_bytes(self, tokens: int, width: int, number_bytes: int) -> float:
        """The size of the cached latents, of which every GPU of a server keeps a whole copy."""
        return tokens * self._latent_size * number_bytes

    @property
    def flops_per_attended_pair(self) -> float:
        return 2 * self.hf.num_attention_heads * (self._query_size + self.hf.v_head_dim)
