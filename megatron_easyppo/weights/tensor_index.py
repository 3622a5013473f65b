"""The index of a distributed checkpoint, `.metadata`, which says where each piece of each tensor is stored.

It is a pickle, and torch's own reader would run whatever code that names. Here torch's classes are read as plain
records, which also makes the index readable whichever release of torch wrote it.
"""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

_RECORD_MODULES = ("torch.distributed.checkpoint.", "megatron.core.dist_checkpointing.", "pathlib.")


@dataclass(frozen=True)
class StoredPiece:
    offsets: tuple[int, ...]  # of its first element in the whole tensor
    shape: tuple[int, ...]
    file: str
    start: int  # in bytes, like the length
    length: int


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: list[StoredPiece]


def read_index(path: Path) -> dict[str, StoredTensor]:
    """A checkpoint's tensors, by key. Other entries are left out: they are pickles too, and we need none of them."""
    with path.open("rb") as file:
        index = _RecordUnpickler(file).load().state
    tensors, shapes = {}, {}
    for key, entry in index["state_dict_metadata"].items():
        if "chunks" in entry.state:
            dtype, *_ = entry.state["properties"].state
            tensors[key] = StoredTensor(entry.state["size"], dtype, [])
            shapes[key] = {chunk.state["offsets"]: chunk.state["sizes"] for chunk in entry.state["chunks"]}
    for piece, place in index["storage_data"].items():
        if tensor := tensors.get(piece.state["fqn"]):
            file_name, start, length = (place.state[name] for name in ("relative_path", "offset", "length"))
            offsets = piece.state["offset"]
            tensor.pieces.append(StoredPiece(offsets, shapes[piece.state["fqn"]][offsets], file_name, start, length))
    return tensors


class _Record:
    """Stands for an object of any class, and only keeps the state that was pickled for it."""

    state: Any = ()

    def __init__(self, *_: Any) -> None:
        """Some objects, such as paths and enums, are pickled as calls. We need none of their arguments."""

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RecordUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if full_name == "torch.Size":
            return tuple
        if full_name.startswith(_RECORD_MODULES) or full_name == "torch.serialization._get_layout":
            return _Record
        raise pickle.UnpicklingError(f"it names {full_name}, which has no place in an index of tensors")
