"""DeepSeek-V3, Moonlight and Kimi K2: latent attention, and experts after a few dense layers."""

import json

from transformers import PreTrainedConfig

from megatron_easyppo.weights.blocks.block import Block
from megatron_easyppo.weights.blocks.experts import SigmoidExperts
from megatron_easyppo.weights.blocks.latent_attention import LATENT_NORM_EPSILON, LatentAttention
from megatron_easyppo.weights.blocks.mlp import Mlp
from megatron_easyppo.weights.families.family import Family


def dense_then_experts(hf: PreTrainedConfig) -> list[Block]:
    mlp, experts = Mlp(hf), SigmoidExperts(hf)
    return [mlp if layer < hf.first_k_dense_replace else experts for layer in range(hf.num_hidden_layers)]


def _vllm_flags(hf: PreTrainedConfig) -> list[str]:
    if hf.rms_norm_eps == LATENT_NORM_EPSILON:
        return []
    classes = {"DeepseekV3ForCausalLM": "megatron_easyppo.sampling.vllm.deepseek:DeepseekV3"}
    return [f"--model-class-overrides={json.dumps(classes)}"]


DEEPSEEK_V3 = Family(
    lambda hf: [LatentAttention(hf)] * hf.num_hidden_layers,
    dense_then_experts,
    has_mtp_layers=True,
    vllm_flags=_vllm_flags,
    vllm_ties_embeddings=False,
)
