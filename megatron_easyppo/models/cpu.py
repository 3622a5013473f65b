"""Everything that lets an unmodified Megatron-Core run on a CPU. A run on GPUs never activates it.

Megatron names CUDA directly, so the calls that it makes are redirected for the whole process.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.tensor_parallel import random as megatron_random


@functools.cache
def activate() -> None:
    type_name = torch.Tensor.type

    def cuda_type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """The optimizer accepts parameters only under CUDA's type names."""
        result = type_name(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    replacements: dict[Any, dict[str, Any]] = {
        torch: {name: _allocating_on_cpu(getattr(torch, name)) for name in ("zeros", "tensor")},
        torch.Tensor: {"cuda": lambda tensor, *_, **__: tensor, "type": cuda_type_name},
        torch.cuda: {
            "current_device": lambda: torch.device("cpu"),
            "current_stream": lambda *_: torch.cpu.current_stream(),
            "synchronize": lambda *_: None,
            "is_current_stream_capturing": lambda: False,
            "manual_seed": torch.default_generator.manual_seed,
            "get_rng_state": lambda *_: torch.get_rng_state(),
        },
        megatron_random: {
            "_get_cuda_rng_state": lambda *_, **__: torch.get_rng_state(),
            "_set_cuda_rng_state": lambda state, *_, **__: torch.set_rng_state(state),
        },
        # The cache's key is built from a CUDA device.
        RotaryEmbedding: {"_get_cached_emb": lambda rope, length, offset, *_: rope._get_emb_and_scale(length, offset)},
    }
    for owner, attributes in replacements.items():
        for name, replacement in attributes.items():
            setattr(owner, name, replacement)
    # It would report each use of the one generator that now stands for both devices.
    logging.getLogger(megatron_random.__name__).setLevel(logging.ERROR)


def _allocating_on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def allocate(*args: Any, **kwargs: Any) -> torch.Tensor:
        return factory(*args, **(kwargs | {"device": "cpu"} if kwargs.get("device") == "cuda" else kwargs))

    return allocate
