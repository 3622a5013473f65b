"""Weights on disk in Megatron's format, read one tensor, or one block of it, at a time."""

import math
import mmap
import struct
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from megatron_easyppo.errors import UserError
from megatron_easyppo.weights.table import Place
from megatron_easyppo.weights.tensor_index import StoredPiece, StoredTensor, read_index

_UNTRAINED_FILE_BYTES = 2**28
_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the two fields between it and its entry's bytes


class StoredWeights(Protocol):
    stacked_experts: bool  # whether the HF model stacked each layer's experts, as an export then does too

    def read(self, key: str, place: Place = ()) -> Tensor:
        """What indexing the whole tensor with `place` would give."""

    def untrained(self) -> Iterator[tuple[str, Tensor]]:
        """What the HF model has beside its language model, under HF names."""


class MegatronWeights:
    """A Megatron distributed checkpoint, whatever layout wrote it. Reading needs no process group, and runs no code."""

    def __init__(self, folder: Path, untrained_files: Sequence[Path] = (), stacked_experts: bool = False) -> None:
        self._folder, self._untrained_files, self.stacked_experts = folder, untrained_files, stacked_experts
        if not (folder / ".metadata").is_file():
            raise UserError(f"the checkpoint is damaged: {folder / '.metadata'} is missing")

    def read(self, key: str, place: Place = ()) -> Tensor:
        try:
            stored = self._index[key]
            wanted = [range(size)[place[n] if n < len(place) else slice(None)] for n, size in enumerate(stored.shape)]
            block = torch.empty([len(axis) for axis in wanted], dtype=stored.dtype)
            for piece in stored.pieces:
                axes = zip(wanted, piece.offsets, piece.shape, strict=True)
                common = [range(max(axis.start, start), min(axis.stop, start + size)) for axis, start, size in axes]
                if all(common):
                    source = self._mapped(piece, stored.dtype)[_from(piece.offsets, common)]
                    block[_from([axis.start for axis in wanted], common)] = source
        except Exception as error:
            raise UserError(f"the checkpoint {self._folder} is damaged: cannot read {key} ({error!r})") from None
        return block

    def untrained(self) -> Iterator[tuple[str, Tensor]]:
        for path in self._untrained_files:
            try:
                yield from load_file(path).items()
            except Exception as error:
                raise UserError(f"the checkpoint {path.parent} is damaged: cannot read {path.name} ({error})") from None

    @cached_property
    def _index(self) -> dict[str, StoredTensor]:
        return read_index(self._folder / ".metadata")

    def _mapped(self, piece: StoredPiece, dtype: torch.dtype) -> Tensor:
        """Map a piece into memory, so that only the parts in use are read. It is torch.save's uncompressed zip file."""
        lead = piece.start % mmap.ALLOCATIONGRANULARITY
        with (self._folder / piece.file).open("rb") as file:
            archive: Any = mmap.mmap(
                file.fileno(), lead + piece.length, access=mmap.ACCESS_COPY, offset=piece.start - lead
            )
        (numbers,) = (entry for entry in zipfile.ZipFile(archive).infolist() if entry.filename.endswith("/data/0"))
        if numbers.file_size != (count := math.prod(piece.shape)) * dtype.itemsize:
            raise ValueError(f"a piece of the shape {piece.shape} has {numbers.file_size} bytes")
        start = numbers.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(archive, numbers.header_offset))
        return torch.frombuffer(archive, dtype=dtype, count=count, offset=start).view(piece.shape)


def _from(origin: Sequence[int], block: list[range]) -> Place:
    return tuple(slice(axis.start - start, axis.stop - start) for start, axis in zip(origin, block, strict=True))


def in_buckets(tensors: Iterable[tuple[str, Tensor]], limit_bytes: float) -> Iterator[dict[str, Tensor]]:
    """Consecutive tensors of at most `limit_bytes` together. A larger tensor goes alone."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > limit_bytes:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket


def write_for_export(untrained: Iterable[tuple[str, Tensor]], stacked_experts: bool, folder: Path) -> dict[str, Any]:
    """Write the untrained tensors, which only an export needs, into a checkpoint. Returns entries for its manifest."""
    names: list[str] = []
    for bucket in in_buckets(untrained, _UNTRAINED_FILE_BYTES):
        names.append(f"untrained_{len(names)}.safetensors")
        (folder / names[-1]).write_bytes(save(bucket))
    return {"untrained": names, "stacked_experts": stacked_experts}
