"""The two-way table between Hugging Face tensors and Megatron's.

A Megatron tensor here is the whole, unsharded one, under its key in a distributed checkpoint. Megatron's own sharded
state dict says which piece of it each rank holds, so a table knows nothing about layouts or layer specs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"

Shape = tuple[int, ...]
Place = tuple[slice, ...]  # where a block lies within a tensor, along its first axes


@dataclass(frozen=True)
class Row:
    """One Megatron tensor: its HF parts, each cut into `groups` blocks of rows, interleaved block by block."""

    key: str
    parts: dict[str, Shape]
    groups: int = 1
    always_fp32: bool = False  # trained, synced and exported in fp32, whatever the run's dtype
    # The side that tensor parallelism shards. With None, each rank has a whole copy.
    cut: Literal["outputs", "inputs"] | None = "outputs"
    is_projection: bool = False  # a linear layer's weight, which may get a LoRA adapter
    is_fixed: bool = False  # no update changes it, though it is saved, synced and exported like the others

    def join(self, read: Callable[[str], Tensor]) -> Tensor:
        return torch.cat([read(name).unflatten(0, (self.groups, -1)) for name in self.parts], 1).flatten(0, 1)

    def join_block(self, read: Callable[[str, Place], Tensor], place: Place) -> Tensor:
        """`join(...)[place]`, for which only the rows of each part that it needs are read."""
        sizes = [shape[0] for shape in self.parts.values()]
        numbered = dict(zip(self.parts, torch.arange(sum(sizes)).split(sizes), strict=True))
        wanted, blocks, read_rows = self.join(numbered.__getitem__)[place[0]], [], []
        for name, numbers in numbered.items():
            needed = torch.isin(numbers, wanted).nonzero()[:, 0].tolist()
            rows = slice(needed[0], needed[-1] + 1) if needed else slice(0, 0)
            blocks.append(read(name, (rows, *place[1:])))
            read_rows.append(numbers[rows])
        return torch.cat(blocks)[torch.searchsorted(torch.cat(read_rows), wanted)]

    def split(self, tensor: Tensor) -> dict[str, Tensor]:
        """The inverse of `join`. Rows that pad the vocabulary are dropped."""
        sizes = [shape[0] // self.groups for shape in self.parts.values()]
        blocks = tensor[: sum(sizes) * self.groups].unflatten(0, (self.groups, -1)).split(sizes, 1)
        return {name: block.flatten(0, 1).clone() for name, block in zip(self.parts, blocks, strict=True)}

    @property
    def layer(self) -> int | None:
        """The number of its decoder layer, from 0. The embedding, the final norm and the head have none."""
        return int(self.key.split(".")[2]) // 2 if self.key.startswith("decoder.layers.") else None

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.parts.values()))

    def dtype_in(self, run_dtype: str) -> torch.dtype:
        return torch.float32 if self.always_fp32 else getattr(torch, run_dtype)


def projection(key: str, parts: dict[str, Shape], cut: Literal["outputs", "inputs"] = "outputs") -> Row:
    return Row(key, parts, cut=cut, is_projection=True)


def norm(key: str, name: str, width: int) -> Row:
    return Row(key, {name: (width,)}, cut=None)


def is_expert(key: str) -> bool:
    """Whether the key is a routed expert's. Expert parallelism distributes those, and tensor parallelism does not."""
    return ".mlp.experts." in key
