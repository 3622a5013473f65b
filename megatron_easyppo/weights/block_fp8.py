"""Weights that are stored in FP8 with a scale for each block, as DeepSeek-V3's are. They are read as bf16."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

QUANTIZATION = "quantization_config"  # the key of config.json
_SCALE_SUFFIX = "_scale_inv"

type BlockSize = tuple[int, int]
type Stored = tuple[Tensor, Callable[[Any], Tensor]]  # a meta tensor, and a function that reads `tensor[index]`


def block_size(described: dict[str, Any]) -> BlockSize | None:
    """The size of the FP8 blocks that a config.json declares, or None if the model is not quantized."""
    if not (settings := described.get(QUANTIZATION) or (described.get("text_config") or {}).get(QUANTIZATION)):
        return None
    match settings:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return rows, columns
    raise ValueError(
        f"{QUANTIZATION} is implemented only for quant_method 'fp8' with a weight_block_size: "
        "use the model's bf16 release"
    )


def without_quantization(described: dict[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value) if key == "text_config" and value else value
        for key, value in described.items()
        if key != QUANTIZATION
    }


def dequantized(tensors: dict[str, Stored], block: BlockSize) -> dict[str, Stored]:
    """Each FP8 tensor becomes a bf16 one, and its scales disappear. Nothing is read yet."""
    result = dict(tensors)
    for name, (outline, read) in tensors.items():
        if name.endswith(_SCALE_SUFFIX) or not (outline.is_floating_point() and outline.itemsize == 1):
            continue
        if name + _SCALE_SUFFIX not in tensors:
            raise ValueError(f"{name} is stored in FP8, but its scales ({name}{_SCALE_SUFFIX}) are missing")
        scales, read_scales = result.pop(name + _SCALE_SUFFIX)
        needed = (
            *outline.shape[:-2],
            *(-(-size // side) for size, side in zip(outline.shape[-2:], block, strict=True)),
        )
        if scales.shape != needed:
            raise ValueError(
                f"{name}{_SCALE_SUFFIX} has the shape {tuple(scales.shape)}, but weight_block_size calls for {needed}"
            )
        result[name] = outline.to(torch.bfloat16), partial(_read, read, read_scales, outline.shape, block)
    return result


def _read(
    read: Callable[[Any], Tensor], read_scales: Callable[[Any], Tensor], shape: torch.Size, block: BlockSize, index: Any
) -> Tensor:
    """Read `tensor[index]` and dequantize it to bf16.

    The last blocks along an axis may be smaller than the others. Stacked experts have one more axis in front.
    """
    given = [] if index is ... else list(index)
    *expert, rows, columns = given + [slice(None)] * (len(shape) - len(given))
    scales = read_scales(...).float()[tuple(expert)]
    scales = scales[..., torch.arange(shape[-2])[rows] // block[0], :]
    scales = scales[..., torch.arange(shape[-1])[columns] // block[1]]
    return scales.mul_(read(index).float()).bfloat16()
