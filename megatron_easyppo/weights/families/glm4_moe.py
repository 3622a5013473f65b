"""GLM-4.5 and GLM-4.5-Air: grouped-query attention, and DeepSeek-V3's experts."""

from transformers import PreTrainedConfig

from megatron_easyppo.weights.blocks.attention import Attention
from megatron_easyppo.weights.families.deepseek_v3 import dense_then_experts
from megatron_easyppo.weights.families.family import Family


def _mixers(hf: PreTrainedConfig) -> list[Attention]:
    attention = Attention(hf, has_qkv_bias=hf.attention_bias, has_qk_norm=hf.use_qk_norm, may_rotate_partly=True)
    return [attention] * hf.num_hidden_layers


GLM4_MOE = Family(_mixers, dense_then_experts, has_mtp_layers=True, vllm_ties_embeddings=False)
