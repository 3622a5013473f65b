"""Conversion between Hugging Face folders and Megatron checkpoints, with no model built and no GPU."""

import ctypes
import io
import json
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from torch import Tensor

from megatron_easyppo.errors import RunError, UserError
from megatron_easyppo.weights.checksums import verify_files, verify_model, write_checksums
from megatron_easyppo.weights.contents import CRITIC_CLASS
from megatron_easyppo.weights.folder import TENSOR_PREFIX, VALUE_BINS, ModelFolder, write_manifest
from megatron_easyppo.weights.hf_weights import HuggingFaceWeights
from megatron_easyppo.weights.json_files import read_json
from megatron_easyppo.weights.peft_adapter import write_adapter
from megatron_easyppo.weights.stacked_experts import stacked
from megatron_easyppo.weights.storage import in_buckets, write_for_export

log = logging.getLogger(__name__)

_M_MMAP_THRESHOLD = -3


def convert(
    source: ModelFolder,
    destination: Path,
    verify: Callable[[Path, ModelFolder], None] | None = None,
    shard_bytes: int = 2**29,
) -> None:
    """Convert a model to the other format. The destination appears whole or not at all, and nothing is overwritten.

    `verify` is given the model in Hugging Face's format and in Megatron's, and raises to refuse the result.
    `shard_bytes` is the size of an export's safetensors files, each of which is held in memory whole.
    """
    _require_empty(destination)
    if verify and source.has_value_head and not hasattr(transformers, name := _critic_class(source)):
        raise UserError(f"--verify has nothing to compare this critic with: transformers has no {name}")
    verify_model(source)
    _ = source.tokenizer
    # glibc would otherwise put ever larger tensors on its heap, which then grows with their number.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
    with _staging(destination) as staged:
        source.copy_description(staged)
        if source.manifest is None:
            _write_megatron(source, staged)
        else:
            _write_hugging_face(source, staged, source.manifest["dtype"], shard_bytes)
            if "step" in source.manifest and not source.has_value_head:
                _declare_stop_tokens(source, staged)
        if verify:
            verify(*((staged, source) if source.manifest else (source.path, ModelFolder(staged))))


def export_adapter(source: ModelFolder, destination: Path) -> None:
    """Export the actor's LoRA adapters alone, which needs no base model. As in `convert`, nothing is overwritten."""
    if not (source.base and source.base.trainable.lora_rank):
        raise UserError(f"{source.root} has no adapter: only the checkpoints of a run with actor.lora_rank do")
    _require_empty(destination)
    verify_files(source)
    with _staging(destination) as staged:
        write_adapter(source, staged)


def _require_empty(destination: Path) -> None:
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise UserError(f"{destination} already exists and is not an empty folder")


@contextmanager
def _staging(destination: Path) -> Iterator[Path]:
    """A new folder, which takes the destination's place if the block succeeds."""
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create the folder {destination.parent}: {error.strerror}") from None
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=f".{destination.name}.") as scratch:
        (staged := Path(scratch, "model")).mkdir()
        yield staged
        staged.rename(destination)


def _critic_class(model: ModelFolder) -> str:
    return type(model.architecture.hf).__name__.removesuffix("Config").removesuffix("Text") + CRITIC_CLASS


class _ReadWhenWritten(dcp.DefaultSavePlanner):
    """A save planner that plans from meta tensors, and reads each real tensor only when it is to be written."""

    def __init__(self, read: Callable[[str], Tensor]) -> None:
        super().__init__(flatten_state_dict=False)
        self._read = read

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor | io.BytesIO:
        return self._read(write_item.index.fqn) if write_item.tensor_data else self.state_dict[write_item.index.fqn]


def _write_megatron(source: ModelFolder, folder: Path) -> None:
    """Write a Megatron checkpoint one tensor at a time. Megatron's own `save` would need all tensors at once."""
    weights, rows = source.weights, source.rows
    assert isinstance(weights, HuggingFaceWeights)
    torch.save([{}], common_state := io.BytesIO())
    state = {row.key: weights.outline(row.key) for row in rows} | {"common_state/shard_0_1": common_state}
    # A file for each tensor, because the writer holds on to a file's tensors until it is complete.
    writer = dcp.FileSystemWriter(folder / "actor", single_file_per_rank=False, per_thread_copy_ahead=0)
    try:
        with warnings.catch_warnings(action="ignore"):  # of saving in a single process
            dcp.save(state, storage_writer=writer, planner=_ReadWhenWritten(weights.read), no_dist=True)
    except dcp.CheckpointException as error:
        raise RunError(f"cannot write to {folder.parents[1]}; is its disk full? {error.failures[0][0]}") from None
    backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    (folder / "actor/metadata.json").write_text(json.dumps(backends))
    entries = write_for_export(weights.untrained(), weights.stacked_experts, folder / "actor")
    write_manifest(folder, dtype=None, **entries, **{TENSOR_PREFIX: source.tensor_prefix})
    write_checksums(folder, pattern="actor/*")


def _write_hugging_face(source: ModelFolder, folder: Path, dtype: str | None, shard_bytes: int) -> None:
    """Write an HF model. A checkpoint's fp32 weights are cast to its run's `dtype`; with None, none are cast."""
    stored = source.weights

    def trained() -> Iterator[tuple[str, Tensor]]:
        for row in source.rows:
            whole = stored.read(row.key)
            for name, part in row.split(whole.to(row.dtype_in(dtype)) if dtype else whole).items():
                yield name.replace(source.architecture.family.prefix, source.tensor_prefix, 1), part

    tensors = stacked(trained(), source.architecture.expert_count) if stored.stacked_experts else trained()
    _write_shards(chain(tensors, stored.untrained()), folder, shard_bytes)
    config = read_json(folder / "config.json")
    if dtype:
        for level in (config, config.get("text_config", {})):
            level |= {spelling: dtype for spelling in ("dtype", "torch_dtype") if spelling in level}
    if source.has_value_head:
        labels = [repr(value) for value in source.value_bins] or ["value"]
        config |= {"architectures": [_critic_class(source)], "classifier_dropout": 0.0}
        config |= {"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}}
        config.pop("token_classification_bias", None)  # of the classifier that it began from; ours has a bias
        config |= {VALUE_BINS: source.value_bins} if source.value_bins else {}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _declare_stop_tokens(source: ModelFolder, folder: Path) -> None:
    """Put the run's stop tokens in generation_config.json, since training never shows the model what follows one."""
    path, hf = folder / "generation_config.json", source.architecture.hf
    implied = {key: getattr(hf, key, None) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    generation = read_json(path) if path.exists() else implied
    declared = generation.get("eos_token_id")
    if not set(source.stop_tokens) <= set(declared if isinstance(declared, list) else [declared]):
        path.write_text(json.dumps(generation | {"eos_token_id": source.stop_tokens}, indent=2) + "\n")


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> None:
    shards: list[tuple[Path, list[str]]] = []
    total_bytes = 0
    for bucket in in_buckets(tensors, shard_bytes):
        path = folder / f"{len(shards)}.safetensors"
        save_file(bucket, path, metadata={"format": "pt"})
        path.chmod((folder / "config.json").stat().st_mode)  # safetensors ignores the umask
        shards.append((path, list(bucket)))
        total_bytes += sum(tensor.nbytes for tensor in bucket.values())
        bucket.clear()  # or it would live on while the next one fills
    weight_map: dict[str, str] = {}
    for number, (path, names) in enumerate(shards, 1):
        suffix = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        final = path.rename(folder / f"model{suffix}.safetensors")
        weight_map |= dict.fromkeys(names, final.name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
