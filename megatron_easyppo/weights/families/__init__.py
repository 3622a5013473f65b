"""The supported model families, by the `model_type` in their config.json."""

from dataclasses import replace

from megatron_easyppo.weights.families.experts import mixture_rows
from megatron_easyppo.weights.families.qwen3_5 import QWEN3_5
from megatron_easyppo.weights.families.table import Family, attention_rows, qk_norm_rows, qkv_row

_PLAIN = Family({"full_attention": attention_rows})
_QWEN3 = Family({"full_attention": lambda hf: attention_rows(hf) + qk_norm_rows(hf)}, lambda _: {"qk_layernorm": True})
# Saved without its vision model. transformers keeps the whole model's tensor names if it was loaded from one.
_QWEN3_5_TEXT = replace(QWEN3_5, prefix="model.", other_prefix=QWEN3_5.prefix, vllm_flags=())

FAMILIES = {
    "llama": _PLAIN,
    "mistral": _PLAIN,
    "qwen2": Family(
        {"full_attention": lambda hf: [*attention_rows(hf), qkv_row(hf, "bias")]}, lambda _: {"add_qkv_bias": True}
    ),
    "qwen3": _QWEN3,
    "qwen3_moe": replace(_QWEN3, mlp=mixture_rows),
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": replace(QWEN3_5, mlp=mixture_rows),
    "qwen3_5_text": _QWEN3_5_TEXT,
    "qwen3_5_moe_text": replace(_QWEN3_5_TEXT, mlp=mixture_rows),
}
