"""A model family: the blocks of its layers, and how its files and vLLM name them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedConfig

from megatron_easyppo.weights.blocks.block import Block
from megatron_easyppo.weights.blocks.mlp import Mlp

type Blocks = Callable[[PreTrainedConfig], Sequence[Block]]  # one for each decoder layer


def dense(hf: PreTrainedConfig) -> list[Block]:
    return [Mlp(hf)] * hf.num_hidden_layers


@dataclass(frozen=True)
class Family:
    mixers: Blocks  # attention, or whatever stands in its place
    mlps: Blocks = dense
    megatron_options: Mapping[str, Any] = field(default_factory=dict)  # beside those of its blocks
    prefix: str = "model."  # how the HF names of the decoder's tensors begin
    other_prefix: str | None = None  # a prefix that some files have instead
    untrained: tuple[str, ...] = ()  # prefixes of HF tensors that are only carried through to exports
    has_mtp_layers: bool = False  # whether multi-token prediction layers follow the others, and are carried through too
    vllm_flags: Callable[[PreTrainedConfig], list[str]] = lambda _: []
    # Whether vLLM's model honours tie_word_embeddings. If not, a model with tied embeddings cannot sample with vLLM.
    vllm_ties_embeddings: bool = True
    stacks_expert_adapters: bool = False  # whether peft and vLLM expect one LoRA adapter for all of a layer's experts
