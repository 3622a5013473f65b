"""Weights on disk in Hugging Face's format, read one Megatron tensor, or one block of it, at a time."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from megatron_easyppo.errors import UserError
from megatron_easyppo.weights.architecture import Architecture
from megatron_easyppo.weights.block_fp8 import Stored, dequantized
from megatron_easyppo.weights.json_files import read_json
from megatron_easyppo.weights.stacked_experts import unstacked
from megatron_easyppo.weights.table import EMBEDDING, Place, Row, Shape


class HuggingFaceWeights:
    """Reads an HF model's weights under their Megatron keys.

    The files must hold exactly the tensors of `rows`, in their shapes, beside the family's untrained ones.
    """

    def __init__(self, folder: Path, rows: list[Row], architecture: Architecture, zero_head_bias: bool = False) -> None:
        """`zero_head_bias` is for a classifier whose head has no bias, as a value head always has one."""
        self._family = architecture.family
        self._untrained = architecture.untrained
        self.stacked_experts = False
        self.prefix = self._family.prefix  # of the decoder's tensors in these files
        self._rows = {row.key: row for row in rows}
        self._readers: dict[str, Callable[..., Tensor]] = {}
        self._outlines: dict[str, Tensor] = {}  # shapes and dtypes, with no memory
        stored = {name: tensor for path in weight_files(folder) for name, tensor in _open(path).items()}
        try:
            stored = dequantized(stored, architecture.fp8_block) if architecture.fp8_block else stored
        except ValueError as error:
            raise UserError(f"{folder}: {error}") from None
        for name, tensor in stored.items():
            self._add(name, *tensor)
        if zero_head_bias and (weight := self._outlines.get("score.weight")) is not None:
            if "score.bias" in self._outlines:
                raise UserError(f"{folder} holds score.bias, which the class that its config.json names would ignore")
            bias = torch.zeros(len(weight), dtype=weight.dtype)
            self._add("score.bias", bias.to("meta"), bias.__getitem__)
        self._check(folder, {name: shape for row in rows for name, shape in row.parts.items()})

    def read(self, key: str, place: Place = ()) -> Tensor:
        if place:
            return self._rows[key].join_block(lambda name, block: self._readers[name](block), place)
        return self._rows[key].join(lambda name: self._readers[name]())

    def outline(self, key: str) -> Tensor:
        """What `read` would return, on the meta device."""
        return self._rows[key].join(self._outlines.__getitem__)

    def untrained(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, read()) for name, read in self._readers.items() if name.startswith(self._untrained))

    def _add(self, name: str, outline: Tensor, read: Callable[[Any], Tensor]) -> None:
        if (other := self._family.other_prefix) and name.startswith(other):
            name, self.prefix = self._family.prefix + name.removeprefix(other), other
        parts = {name: ...} if name.startswith(self._untrained) else unstacked(name, outline.shape)
        self.stacked_experts |= name not in parts
        self._outlines |= {part: outline[index] for part, index in parts.items()}
        self._readers |= {part: partial(_read_block, read, index) for part, index in parts.items()}

    def _check(self, folder: Path, expected: dict[str, Shape]) -> None:
        # Old checkpoints store the rotary frequencies, and some tied ones store the shared matrix twice.
        found = {name: tuple(t.shape) for name, t in self._outlines.items() if not name.endswith("rotary_emb.inv_freq")}
        found = {name: shape for name, shape in found.items() if not name.startswith(self._untrained)}
        if adapter := [name for name in found if ".lora_" in name]:
            raise UserError(
                f"{folder} holds the tensors of a LoRA that was not merged ({some_names(adapter)}): "
                "call merge_and_unload() on the PEFT model before you save it"
            )
        if "score.weight" in expected:  # some trainers leave the language model's head beside the classifier's
            found.pop("lm_head.weight", None)
        (embedding,) = self._rows[EMBEDDING].parts
        if "lm_head.weight" not in expected and {"lm_head.weight", embedding} <= found.keys():
            if not torch.equal(self._readers["lm_head.weight"](), self._readers[embedding]()):
                raise UserError(f"{folder}: tie_word_embeddings is set, but lm_head.weight differs from the embedding")
            del found["lm_head.weight"]
        if missing := expected.keys() - found.keys():
            raise UserError(f"{folder} lacks tensors that its config.json calls for: {some_names(missing)}")
        if unknown := found.keys() - expected.keys():
            raise UserError(f"{folder} holds tensors that its config.json does not call for: {some_names(unknown)}")
        for name, shape in expected.items():
            if found[name] != shape:
                raise UserError(f"{folder}: {name} has the shape {found[name]}, but config.json calls for {shape}")


def weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            if not isinstance(shards := read_json(index).get("weight_map"), dict):
                raise UserError(f"{index} cannot be read: it has no weight_map")
            return sorted({folder / shard for shard in shards.values()})
    raise UserError(f"{folder} holds no weights: expected model.safetensors or model.safetensors.index.json")


def _open(path: Path) -> dict[str, Stored]:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                names = file.keys()
                return {name: (_outline(file, name), partial(_read_safetensor, path, name)) for name in names}
        tensors = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        return {name: (tensor.to("meta"), tensor.__getitem__) for name, tensor in tensors.items()}
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} cannot be read: it is damaged, or holds objects other than tensors, whose loading could "
            "run code. Save the model again with save_pretrained, which writes safetensors"
        ) from None
    except Exception as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def _outline(file: Any, name: str) -> Tensor:
    shape = file.get_slice(name).get_shape()
    sample = file.get_slice(name)[:0] if shape else file.get_tensor(name)
    return torch.empty(shape, dtype=sample.dtype, device="meta")


def _read_block(read: Callable[[Any], Tensor], index: Any, place: Place = ()) -> Tensor:
    """Read `place` of the part of a stored tensor at `index`, which is all of it, or one expert's rows in a stack."""
    if not place:
        return read(index)
    if index is ...:
        return read(place)
    (expert, rows), (wanted, *columns) = index, place
    first = rows.start or 0
    return read((expert, slice(first + wanted.start, first + wanted.stop), *columns))


def _read_safetensor(path: Path, name: str, index: Any) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name) if index is ... else file.get_slice(name)[index]


def some_names(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:4]) + (f" and {len(ordered) - 4} more" if len(ordered) > 4 else "")
