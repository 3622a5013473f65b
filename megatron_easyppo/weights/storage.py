"""Weights on disk in Megatron's format, read one whole tensor at a time."""

import io
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from megatron_easyppo.errors import UserError
from megatron_easyppo.weights.tensor_index import StoredPiece, StoredTensor, read_index

_UNTRAINED_FILE_BYTES = 2**28


class StoredWeights(Protocol):
    stacked_experts: bool  # how the HF model stored them, and so how an export does

    def read(self, key: str) -> Tensor: ...

    def untrained(self) -> Iterator[tuple[str, Tensor]]:
        """What the HF model has beside its language model, under HF names."""


class MegatronWeights:
    """A Megatron distributed checkpoint, whatever layout wrote it. Reading needs no process group, and runs no code."""

    def __init__(self, folder: Path, untrained_files: Sequence[Path] = (), stacked_experts: bool = False) -> None:
        self._folder, self._untrained_files, self.stacked_experts = folder, untrained_files, stacked_experts
        if not (folder / ".metadata").is_file():
            raise UserError(f"the checkpoint is damaged: {folder / '.metadata'} is missing")

    def read(self, key: str) -> Tensor:
        try:
            stored = self._index[key]
            whole = torch.empty(stored.shape, dtype=stored.dtype)
            for piece in stored.pieces:
                part = self._read_piece(piece)
                place = tuple(slice(start, start + size) for start, size in zip(piece.offsets, part.shape, strict=True))
                whole[place] = part
        except Exception as error:
            raise UserError(f"the checkpoint {self._folder} is damaged: cannot read {key} ({error!r})") from None
        return whole

    def untrained(self) -> Iterator[tuple[str, Tensor]]:
        for path in self._untrained_files:
            try:
                yield from load_file(path).items()
            except Exception as error:
                raise UserError(f"the checkpoint {path.parent} is damaged: cannot read {path.name} ({error})") from None

    @cached_property
    def _index(self) -> dict[str, StoredTensor]:
        return read_index(self._folder / ".metadata")

    def _read_piece(self, piece: StoredPiece) -> Tensor:
        with (self._folder / piece.file).open("rb") as file:
            file.seek(piece.start)
            return torch.load(io.BytesIO(file.read(piece.length)), map_location="cpu", weights_only=True).detach()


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
    """Beside a Megatron checkpoint's own files, what only an export needs. Returns its entries in the manifest."""
    names: list[str] = []
    for bucket in in_buckets(untrained, _UNTRAINED_FILE_BYTES):
        names.append(f"untrained_{len(names)}.safetensors")
        (folder / names[-1]).write_bytes(save(bucket))
    return {"untrained": names, "stacked_experts": stacked_experts}
