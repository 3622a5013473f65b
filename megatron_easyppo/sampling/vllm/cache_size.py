"""How much a vLLM server's KV cache can hold, on each of its GPUs."""

from megatron_easyppo.config import Config
from megatron_easyppo.sampling.vllm.command import gpu_memory_share
from megatron_easyppo.sampling.vllm.server import REQUESTS_IN_FLIGHT
from megatron_easyppo.trainer.memory import GIB, Model, number_bytes, sampler_weight_bytes

_WORKSPACE_BYTES = 4 * GIB  # activations and CUDA graphs


def cache_room(actor: Model, config: Config, width: int, gpu_bytes: int) -> float:
    return gpu_memory_share(config) * gpu_bytes - sampler_weight_bytes(actor, config) / width - _WORKSPACE_BYTES


def longest_sequence_bytes(actor: Model, config: Config, width: int) -> float:
    tokens, size = actor.architecture.longest_sequence(config), number_bytes(config)
    return sum(block.cache_bytes(tokens, width, size) + block.state_bytes(width) for block in actor.architecture.halves)


def most_sequences(actor: Model, config: Config, width: int, gpu_bytes: int) -> int:
    """The most sequences that the server can decode at once, however short they are."""
    if not (state := sum(block.state_bytes(width) for block in actor.architecture.halves)):
        return REQUESTS_IN_FLIGHT
    return max(1, min(REQUESTS_IN_FLIGHT, int(cache_room(actor, config, width, gpu_bytes) / state)))
