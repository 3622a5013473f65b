"""A key-value cache that grows in place. transformers' own is copied whole for every token."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicLayer

_SPARE_TOKENS = 64


class _PreallocatedLayer(DynamicLayer):
    """`keys` and `values` are [rows, heads, tokens, head size], and are views of `_room` while that lasts."""

    keys: Tensor
    values: Tensor
    _room: tuple[Tensor, ...] = ()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, end = self.keys.shape[2], self.keys.shape[2] + keys.shape[2]
        if not self._room or self._room[0].shape[2] < end:
            self._room = tuple(F.pad(old, (0, 0, 0, end - start + _SPARE_TOKENS)) for old in (self.keys, self.values))
        self._room[0][:, :, start:end], self._room[1][:, :, start:end] = keys, values
        self.keys, self.values = (room[:, :, :end] for room in self._room)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        length = self.keys.shape[2]
        self._room = tuple(room.index_select(0, rows) for room in self._room or (self.keys, self.values))
        self.keys, self.values = (room[:, :, :length] for room in self._room)


def preallocate(cache: Any) -> None:
    """Make a cache that already holds its prompts grow in place. Recurrent and sliding layers stay as they are."""
    for layer in getattr(cache, "layers", ()):
        if type(layer) is DynamicLayer:
            layer.__class__ = _PreallocatedLayer
