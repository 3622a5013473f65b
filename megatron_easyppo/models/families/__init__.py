"""The supported model families, by the `model_type` in their config.json."""

from transformers import PreTrainedConfig

from megatron_easyppo.models.families.table import Family, Row, head_size, qkv_row


def _qk_norm_rows(hf: PreTrainedConfig) -> list[Row]:
    return [
        Row("self_attention.q_layernorm.weight", {"self_attn.q_norm.weight": (head_size(hf),)}),
        Row("self_attention.k_layernorm.weight", {"self_attn.k_norm.weight": (head_size(hf),)}),
    ]


FAMILIES = {
    "llama": Family(),
    "qwen2": Family({"add_qkv_bias": True}, lambda hf: [qkv_row(hf, "bias")]),
    "qwen3": Family({"qk_layernorm": True}, _qk_norm_rows),
}
