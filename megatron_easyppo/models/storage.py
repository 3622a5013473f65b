"""Weights on disk in Megatron's format, read one whole tensor at a time."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol
from unittest.mock import patch

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorProperties

from megatron_easyppo.errors import UserError

_UNTRAINED_FILE_BYTES = 2**28


class StoredWeights(Protocol):
    stacked_experts: bool  # how the HF model stored them, and so how an export does

    def read(self, key: str) -> Tensor: ...

    def untrained(self) -> Iterator[tuple[str, Tensor]]:
        """What the HF model has beside its language model, under HF names."""


class MegatronWeights:
    """A Megatron distributed checkpoint, whatever layout wrote it. Reading needs no process group."""

    def __init__(self, folder: Path, untrained_files: Sequence[Path] = (), stacked_experts: bool = False) -> None:
        self._folder, self._untrained_files, self.stacked_experts = folder, untrained_files, stacked_experts
        self._reader = _IndexCachingReader(folder)
        if not (folder / ".metadata").is_file():
            raise UserError(f"the checkpoint is damaged: {folder / '.metadata'} is missing")

    def read(self, key: str) -> Tensor:
        try:
            stored: Any = self._reader.read_metadata().state_dict_metadata[key]
            state = {key: torch.empty(stored.size, dtype=stored.properties.dtype)}
            with warnings.catch_warnings(action="ignore"):  # it warns of loading in a single process
                # Flattening would walk through all the checkpoint's keys for each one that is read.
                planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
                dcp.load(state, storage_reader=self._reader, planner=planner, no_dist=True)
        except (Exception, dcp.CheckpointException) as error:
            cause = error.failures[0][0] if isinstance(error, dcp.CheckpointException) else error
            raise UserError(f"the checkpoint {self._folder} is damaged: cannot read {key} ({cause!r})") from None
        return state[key]

    def untrained(self) -> Iterator[tuple[str, Tensor]]:
        for path in self._untrained_files:
            try:
                yield from load_file(path).items()
            except Exception as error:
                raise UserError(f"the checkpoint {path.parent} is damaged: cannot read {path.name} ({error})") from None


class _IndexCachingReader(dcp.FileSystemReader):
    @cached_property
    def _index(self) -> dcp.Metadata:
        """torch 2.16 stores strides as a sixth property, which earlier releases cannot unpack. None is needed."""
        restore = TensorProperties.__setstate__
        with patch.object(TensorProperties, "__setstate__", lambda own, state: restore(own, state[:5])):
            return super().read_metadata()

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        return self._index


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
