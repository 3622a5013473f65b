"""What a vLLM server's cache has room for, on each of its GPUs."""

from megatron_easyppo.config import Config
from megatron_easyppo.sampling.vllm.command import gpu_memory_share
from megatron_easyppo.sampling.vllm.server import REQUESTS_IN_FLIGHT
from megatron_easyppo.trainer.memory import GIB, Model, number_bytes, sampler_weight_bytes
from megatron_easyppo.weights.families.table import head_size, layer_types

_WORKSPACE_BYTES = 4 * GIB  # activations and CUDA graphs


def cache_room(actor: Model, config: Config, width: int, gpu_bytes: int) -> float:
    return gpu_memory_share(config) * gpu_bytes - sampler_weight_bytes(actor, config) / width - _WORKSPACE_BYTES


def longest_sequence_bytes(actor: Model, config: Config, width: int) -> float:
    hf = actor.architecture.hf
    token = 2 * max(1, hf.num_key_value_heads / width) * head_size(hf) * number_bytes(config)
    keys_and_values = layer_types(hf).count("full_attention") * token * actor.architecture.longest_sequence(config)
    return keys_and_values + _recurrent_state_bytes(actor, width)


def most_sequences(actor: Model, config: Config, width: int, gpu_bytes: int) -> int:
    """How many the server can decode at once, however short they are."""
    if not (state := _recurrent_state_bytes(actor, width)):
        return REQUESTS_IN_FLIGHT
    return max(1, min(REQUESTS_IN_FLIGHT, int(cache_room(actor, config, width, gpu_bytes) / state)))


def _recurrent_state_bytes(actor: Model, width: int) -> float:
    """Of one sequence in all Gated DeltaNet layers, in fp32."""
    hf = actor.architecture.hf
    if not (layers := layer_types(hf).count("linear_attention")):
        return 0
    return layers * 4 * hf.linear_num_value_heads * hf.linear_key_head_dim * hf.linear_value_head_dim / width
