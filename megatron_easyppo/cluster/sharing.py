"""Broadcasts an object whose tensors may be large."""

import pickle
from io import BytesIO
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def share[T](value: T | None, group: Any) -> T:
    """Return rank 0's value on every rank. Tensors are sent after the pickle, which would copy each several times."""
    if dist.get_rank():
        received: list[Any] = [None]
        dist.broadcast_object_list(received, 0, group)
        return _Receiver(received[0], group).load()
    sender = _Sender(stream := BytesIO())
    sender.dump(value)
    dist.broadcast_object_list([stream.getvalue()], 0, group)
    for tensor in sender.tensors:
        _broadcast(tensor, group)
    return value  # type: ignore[return-value]


class _Sender(pickle.Pickler):
    def __init__(self, stream: BytesIO) -> None:
        super().__init__(stream)
        self.tensors: list[Tensor] = []

    def persistent_id(self, item: Any) -> tuple[torch.Size, torch.dtype] | None:
        if not (isinstance(item, Tensor) and item.is_cpu and item.numel() > 1):
            return None
        self.tensors.append(item.detach().contiguous())
        return item.shape, item.dtype


class _Receiver(pickle.Unpickler):
    def __init__(self, pickled: bytes, group: Any) -> None:
        super().__init__(BytesIO(pickled))
        self._group = group

    def persistent_load(self, form: tuple[torch.Size, torch.dtype]) -> Tensor:
        return _broadcast(torch.empty(form[0], dtype=form[1]), self._group)


def _broadcast(tensor: Tensor, group: Any) -> Tensor:
    dist.broadcast(tensor.view(-1).view(torch.uint8), 0, group)  # gloo does not know every dtype
    return tensor
