"""RoPE by a token's position in its own sequence. Megatron would take that from its place in the pack."""

from typing import Any

import torch
from torch import Tensor

from megatron_easyppo.trainer.packing import context_share, without_waiting
from megatron_easyppo.trainer.sequences import PackedSequences


class Rotary:
    def __init__(self, frequencies: Tensor, context_group: Any) -> None:
        self._frequencies = frequencies.to(torch.cuda.current_device())
        self._context = context_group

    def __call__(self, heads: Tensor, pack: PackedSequences) -> Tensor:
        """Rotate [own tokens, heads, head size]. With n frequencies, dimension i < n is paired with dimension i + n."""
        pack.rotation = pack.rotation or self._rotation(pack, heads.dtype)
        return _rotated(heads, *pack.rotation)

    def _rotation(self, pack: PackedSequences, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """[own tokens, 1, rotating dimensions] each: the cosines, and the signed sines for the paired dimensions."""
        positions = torch.cat([torch.arange(length) for length in pack.lengths])
        own = positions[context_share(pack.lengths, self._context.rank(), self._context.size())]
        own = without_waiting(own, self._frequencies.device)
        angles = (own[pack.sharing[1]] if pack.sharing else own)[:, None, None] * self._frequencies
        cosines, sines = angles.cos().to(dtype), angles.sin().to(dtype)
        return torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)


def _rotated(heads: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    width = cosines.shape[-1]
    if width < heads.shape[-1]:
        rotating, still = heads.split([width, heads.shape[-1] - width], -1)
        return torch.cat([_rotated(rotating, cosines, sines), still], -1)
    return torch.addcmul(heads * cosines, heads.roll(width // 2, -1), sines)
