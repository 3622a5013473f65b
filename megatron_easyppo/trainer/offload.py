"""Tensors that wait in host memory while the device is needed for something else."""

import mmap
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage


class HostOffload:
    """Keeps some tensors in host memory, and brings them to the device while they are in use.

    Storages are emptied and refilled in place, so Megatron's many views of its buffers stay valid.
    Outside `on_device` the tensors have no memory, and only `readable` may touch their values.
    """

    def __init__(self, tensors: Callable[[], Iterable[Tensor]], enabled: bool, keep_values: bool = True) -> None:
        self._tensors, self._enabled, self._keep_values = tensors, enabled, keep_values
        self._sizes: dict[UntypedStorage, int] = {}  # of the storages that are now empty
        self._host: dict[UntypedStorage, UntypedStorage] = {}
        self._users, self._host_is_stale = 0, True
        self._offload()

    @contextmanager
    def on_device(self, read_only: bool = False) -> Iterator[None]:
        """Hold the tensors on the device within the block, which may be nested.

        After an error the tensors stay where they are, as the device may no longer answer.
        """
        while self._sizes:
            storage, size = self._sizes.popitem()
            storage.resize_(size)
            if self._keep_values:
                storage.copy_(self._host[storage])
        self._users += 1
        self._host_is_stale |= not read_only
        yield
        self._users -= 1
        if not self._users:
            self._offload()

    def readable(self, tensor: Tensor) -> Tensor:
        """The tensor itself, or its copy on the host if it is offloaded."""
        if (storage := tensor.untyped_storage()) not in self._sizes:
            return tensor
        view = torch.empty(0, dtype=tensor.dtype)
        return view.set_(self._host[storage], tensor.storage_offset(), tensor.shape, tensor.stride())

    def _offload(self) -> None:
        if not self._enabled:
            return
        for storage in {tensor.untyped_storage() for tensor in self._tensors()}:
            self._sizes[storage] = storage.nbytes()
            if self._keep_values and self._host_is_stale:
                if storage not in self._host:
                    self._host[storage] = self._host_storage(storage)
                self._host[storage].copy_(storage)
            storage.resize_(0)
        self._host_is_stale = False

    def _host_storage(self, like: UntypedStorage) -> UntypedStorage:
        """Host memory of the same size, pinned for a GPU. torch's pinned allocator would round up to a power of two."""
        if like.device.type != "cuda" or not like.nbytes():
            return UntypedStorage(like.nbytes())
        pages = torch.frombuffer(mmap.mmap(-1, like.nbytes(), mmap.MAP_PRIVATE), dtype=torch.uint8)
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(pages.data_ptr(), like.nbytes(), 0))
        weakref.finalize(self, lambda: runtime.cudaHostUnregister(pages.data_ptr())).atexit = False
        return pages.untyped_storage()
