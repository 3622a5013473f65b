"""What lets an unmodified Megatron-Core run on a CPU. A run on GPUs never activates it.

Megatron names CUDA directly, so the calls that it makes are redirected for the whole process.
"""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe import token_dispatcher
from torch import Tensor


@functools.cache
def activate() -> None:
    type_name = torch.Tensor.type

    def cuda_type_name(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The optimizer accepts parameters only under CUDA's type names."""
        result = type_name(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    replacements: dict[Any, dict[str, Any]] = {
        torch: {name: _allocating_on_cpu(getattr(torch, name)) for name in ("zeros", "tensor")},
        torch.Tensor: {"cuda": lambda tensor, *_, **__: tensor, "type": cuda_type_name},
        torch.cuda: {
            "current_device": lambda: torch.device("cpu"),
            "Stream": _Stream,
            "current_stream": _Stream,
            "stream": lambda _: contextlib.nullcontext(),
            "synchronize": lambda *_: None,
            "is_current_stream_capturing": lambda: False,
            "manual_seed": torch.default_generator.manual_seed,
            "get_rng_state": lambda *_: torch.get_rng_state(),
        },
        megatron_random: {
            "_get_cuda_rng_state": lambda *_, **__: torch.get_rng_state(),
            "_set_cuda_rng_state": lambda state, *_, **__: torch.set_rng_state(state),
        },
        # For a single rank these are in place and do nothing, but gloo would copy the whole model twice.
        param_and_grad_buffer: {
            name: _skipped_for_one_rank(getattr(param_and_grad_buffer, name))
            for name in ("dist_reduce_scatter_func", "dist_all_gather_func")
        },
        # Megatron's function converts a tensor to numpy only if the tensor was on a GPU.
        token_dispatcher: {"maybe_move_tensor_to_cpu": _as_on_host},
    }
    for owner, attributes in replacements.items():
        for name, replacement in attributes.items():
            setattr(owner, name, replacement)
    torch.compiler.set_stance("force_eager")  # Megatron would compile small functions again for each new length
    # Megatron would warn of each use of the one generator that now stands for both devices.
    logging.getLogger(megatron_random.__name__).setLevel(logging.ERROR)


class _Stream:
    """A CPU does its work in order, so there is nothing to wait for or to record."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __getattr__(self, name: str) -> Callable[..., "_Stream"]:
        return _Stream


def _skipped_for_one_rank(collective: Callable[..., Any]) -> Callable[..., Any]:
    def call(*tensors: Tensor, group: Any, async_op: bool, **options: Any) -> Any:
        return collective(*tensors, group=group, async_op=async_op, **options) if group.size() > 1 or async_op else None

    return call


def _as_on_host(tensor: Any, as_numpy: bool = False, **_: Any) -> Any:
    return tensor.numpy() if as_numpy and isinstance(tensor, Tensor) else tensor


def _allocating_on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(factory)
    def allocate(*args: Any, **kwargs: Any) -> Tensor:
        return factory(*args, **(kwargs | {"device": "cpu"} if kwargs.get("device") == "cuda" else kwargs))

    return allocate
