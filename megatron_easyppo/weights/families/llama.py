"""Llama, and Mistral, which adds a sliding window to it."""

from megatron_easyppo.weights.blocks.attention import Attention, attention_layers
from megatron_easyppo.weights.families.family import Family

LLAMA = Family(lambda hf: [Attention(hf)] * hf.num_hidden_layers)
MISTRAL = Family(attention_layers)
