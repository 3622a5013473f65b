"""Qwen2 and Qwen3, dense or with experts."""

from functools import partial

from transformers import PreTrainedConfig

from megatron_easyppo.weights.blocks.attention import attention_layers
from megatron_easyppo.weights.blocks.block import Block
from megatron_easyppo.weights.blocks.experts import SoftmaxExperts
from megatron_easyppo.weights.families.family import Family


def experts(hf: PreTrainedConfig) -> list[Block]:
    return [SoftmaxExperts(hf)] * hf.num_hidden_layers


def _qwen3_flags(hf: PreTrainedConfig) -> list[str]:
    """vLLM's own Qwen3 would ignore a window that only some layers have."""
    return ["--model-impl=transformers"] if len(set(hf.layer_types)) > 1 else []


QWEN2 = Family(partial(attention_layers, has_qkv_bias=True))
QWEN3 = Family(partial(attention_layers, has_qk_norm=True), vllm_flags=_qwen3_flags)
QWEN3_MOE = Family(QWEN3.mixers, experts)
