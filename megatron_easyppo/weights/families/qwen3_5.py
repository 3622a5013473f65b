"""Qwen3.5: Gated DeltaNet layers between gated attention layers, stored inside a vision-language model."""

from dataclasses import replace

from transformers import PreTrainedConfig

from megatron_easyppo.weights.blocks.attention import Attention, of_layer_types
from megatron_easyppo.weights.blocks.block import Block
from megatron_easyppo.weights.blocks.delta_net import DeltaNet
from megatron_easyppo.weights.families.family import Family
from megatron_easyppo.weights.families.qwen import experts


def _mixers(hf: PreTrainedConfig) -> list[Block]:
    attention = Attention(hf, has_qk_norm=True, has_output_gate=True, may_rotate_partly=True)
    return of_layer_types(hf, {"full_attention": attention, "linear_attention": DeltaNet(hf)})


QWEN3_5 = Family(
    _mixers,
    megatron_options={"layernorm_zero_centered_gamma": True},
    prefix="model.language_model.",
    untrained=("model.visual.", "mtp."),
    vllm_flags=lambda _: ["--language-model-only"],
    stacks_expert_adapters=True,
)
# Saved without its vision model. transformers keeps the whole model's tensor names if it was loaded from one.
QWEN3_5_TEXT = replace(QWEN3_5, prefix="model.", other_prefix=QWEN3_5.prefix, vllm_flags=lambda _: [])
QWEN3_5_MOE = replace(QWEN3_5, mlps=experts)
QWEN3_5_MOE_TEXT = replace(QWEN3_5_TEXT, mlps=experts)
