"""Qwen2 and Qwen3, dense or with experts."""

from functools import partial

from transformers import PreTrainedConfig

from megatron_easyppo.weights.blocks.attention import Attention, attention_layers
from megatron_easyppo.weights.blocks.block import Block
from megatron_easyppo.weights.blocks.experts import SoftmaxExperts
from megatron_easyppo.weights.families.family import Family


def experts(hf: PreTrainedConfig) -> list[Block]:
    return [SoftmaxExperts(hf)] * hf.num_hidden_layers


def _qwen3_flags(hf: PreTrainedConfig) -> list[str]:
    """If only some layers have a sliding window, run transformers' Qwen3, since vLLM's own would ignore the window."""
    return ["--model-impl=transformers"] if len(set(hf.layer_types)) > 1 else []


def _qwen3_moe_mixers(hf: PreTrainedConfig) -> list[Attention]:
    if len(set(getattr(hf, "layer_types", None) or ())) > 1:
        raise ValueError("layer_types that differ between layers are not implemented for qwen3_moe")
    return attention_layers(hf, has_qk_norm=True)


QWEN2 = Family(partial(attention_layers, has_qkv_bias=True))
QWEN3 = Family(partial(attention_layers, has_qk_norm=True), vllm_flags=_qwen3_flags)
QWEN3_MOE = Family(_qwen3_moe_mixers, experts)
