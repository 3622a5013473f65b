"""The supported model families, by the `model_type` in their config.json."""

from megatron_easyppo.weights.families import deepseek_v3, glm4_moe, llama, qwen, qwen3_5

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_5": qwen3_5.QWEN3_5,
    "qwen3_5_moe": qwen3_5.QWEN3_5_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5_TEXT,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE_TEXT,
    "glm4_moe": glm4_moe.GLM4_MOE,
    "deepseek_v3": deepseek_v3.DEEPSEEK_V3,
    "kimi_k2": deepseek_v3.DEEPSEEK_V3,
}
