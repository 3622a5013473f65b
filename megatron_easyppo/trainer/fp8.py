"""Transformer Engine's FP8 recipes: what each needs of the GPU and of shapes, and what delayed scaling needs of us."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from megatron_easyppo.errors import UserError
from megatron_easyppo.weights.blocks.block import Block
from megatron_easyppo.weights.table import is_expert

Version = tuple[int, int]


@dataclass(frozen=True)
class Recipe:
    hardware: str
    oldest_gpu: Version  # a compute capability
    first_gpu_without: Version = (99, 0)
    oldest_cuda: Version = (12, 1)
    width_multiple: int = 16  # must divide both dimensions of each weight on each rank
    # This must divide each rank's tokens, as a rank quantises its share of a sequence before the shares are gathered.
    token_multiple: int = 16


RECIPES = {
    "delayed": Recipe("Ada, Hopper or newer", (8, 9)),
    "tensorwise": Recipe("Ada, Hopper or newer", (8, 9)),
    "blockwise": Recipe("Hopper or newer, and CUDA 12.9", (9, 0), oldest_cuda=(12, 9), token_multiple=128),
    "mxfp8": Recipe("a data-centre Blackwell", (10, 0), (12, 0), width_multiple=32, token_multiple=32),
}
# A scale comes from the values of the pass before, and those are right only once the scales before it are.
CALIBRATION_PASSES = 3


def runs_on(recipe: str, gpu: Version, cuda: Version) -> bool:
    needs = RECIPES[recipe]
    return needs.oldest_gpu <= gpu < needs.first_gpu_without and cuda >= needs.oldest_cuda


def check_hardware(recipe: str, gpu: Version, cuda: Version) -> None:
    if not runs_on(recipe, gpu, cuda):
        usable = ", ".join(name for name in RECIPES if runs_on(name, gpu, cuda)) or "none"
        raise UserError(
            f"model.fp8={recipe} needs {RECIPES[recipe].hardware}, but this GPU has compute capability "
            f"{gpu[0]}.{gpu[1]} and torch has CUDA {cuda[0]}.{cuda[1]}. Recipes that run here: {usable}"
        )


def check_widths(recipe: str, blocks: list[Block], tensor_parallel: int, key: str) -> None:
    multiple = RECIPES[recipe].width_multiple
    for row in (row for block in blocks for row in block.rows() if row.is_projection):
        outputs, inputs = zip(*row.parts.values(), strict=True)
        widths = {"outputs": sum(outputs), "inputs": inputs[0]}
        if row.cut and not is_expert(f".{row.key}"):
            widths[row.cut] //= tensor_parallel
        for side, width in widths.items():
            if width % multiple:
                raise UserError(
                    f"model.fp8={recipe} needs weights whose sizes are multiples of {multiple}, "
                    f"but with {key}={tensor_parallel} "
                    f"a rank's {' with '.join(name.removesuffix('.weight') for name in row.parts)} has {width} {side}: "
                    f"use {f'a smaller {key}, or ' if tensor_parallel > 1 else ''}model.fp8=null"
                )


def token_multiple(recipe: str | None, tensor_parallel: int) -> int:
    """What must divide a micro-batch's length. Sequence parallelism gives each rank an equal share of it."""
    return tensor_parallel * (RECIPES[recipe].token_multiple if recipe else 1)


def megatron_options(recipe: str | None) -> dict[str, Any]:
    if recipe is None:
        return {}
    # With a scale for each small block, gradients need no wider range than activations do.
    formats = "e4m3" if recipe in ("blockwise", "mxfp8") else "hybrid"
    return {"fp8": formats, "fp8_recipe": recipe, "fp8_amax_history_len": 1024, "fp8_amax_compute_algo": "max"}


def share_scales_within(group: Any) -> None:
    """Make Transformer Engine reduce the amax values, from which it derives its FP8 scales, within `group`.

    Megatron looks for this group among its global ones only. Finding none, Transformer Engine would reduce over all
    ranks, and pipeline stages would deadlock.
    """
    from megatron.core import fp8_utils

    fp8_utils.parallel_state = SimpleNamespace(
        model_parallel_is_initialized=lambda: True, get_amax_reduction_group=lambda **_: group
    )


def update_forward_scales() -> None:
    """Update the forward pass's FP8 scales. Transformer Engine does so only after passes that record gradients."""
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=True)
