"""Conversion between Hugging Face folders and Megatron checkpoints, with no model built and no GPU."""

import json
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from megatron_easyppo.errors import UserError
from megatron_easyppo.models.folder import ModelFolder, read_json, write_manifest
from megatron_easyppo.models.fp8 import hide_gpu_libraries
from megatron_easyppo.models.storage import MegatronWeights, in_buckets

_SHARD_BYTES = 2**30


def convert(source: ModelFolder, destination: Path, critic: bool = False) -> None:
    """To the other format. The destination appears whole or not at all, and nothing is overwritten."""
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise UserError(f"{destination} already exists and is not an empty folder")
    if critic and not (source.manifest or {}).get("critic"):
        raise UserError(f"{source.path} has no critic: only a run's checkpoints do")
    _ = source.tokenizer
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create the folder {destination.parent}: {error.strerror}") from None
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=f".{destination.name}.") as scratch:
        staged = Path(scratch, "model")
        staged.mkdir()
        source.copy_description(staged)
        if source.manifest is None:
            _write_megatron(source, staged)
        else:
            _write_hugging_face(source, staged, source.manifest["dtype"], critic)
        staged.rename(destination)


def _write_megatron(source: ModelFolder, folder: Path) -> None:
    hide_gpu_libraries()  # a login node has no driver for them
    with warnings.catch_warnings(action="ignore"):  # that they are missing
        from megatron.core import dist_checkpointing

    rows = source.architecture.family.policy_rows(source.architecture.hf)
    tensors = [
        dist_checkpointing.ShardedTensor.from_rank_offsets(row.key, source.weights.read(row.key)) for row in rows
    ]
    (folder / "actor").mkdir()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist_checkpointing.save({"tensors": tensors}, str(folder / "actor"))
    finally:
        dist.destroy_process_group()
    write_manifest(folder, dtype=None)


def _write_hugging_face(source: ModelFolder, folder: Path, dtype: str | None, critic: bool) -> None:
    """A checkpoint's fp32 weights are cast to the `dtype` it was trained in; a converted folder's keep their own."""
    hf, family = source.architecture.hf, source.architecture.family
    stored = MegatronWeights(source.path / "critic") if critic else source.weights

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for row in family.critic_rows(hf) if critic else family.policy_rows(hf):
            whole = stored.read(row.key)
            yield from row.split(whole.to(getattr(torch, dtype)) if dtype else whole).items()

    _write_shards(tensors(), folder)
    config = read_json(folder / "config.json")
    if dtype:
        config |= {spelling: dtype for spelling in ("dtype", "torch_dtype") if spelling in config}
    if critic:
        model_class = type(hf).__name__.replace("Config", "ForTokenClassification")
        config |= {"architectures": [model_class], "id2label": {"0": "value"}, "label2id": {"value": 0}}
        config |= {"classifier_dropout": 0.0}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    shards: list[tuple[Path, list[str]]] = []
    total_bytes = 0
    for bucket in in_buckets(tensors, _SHARD_BYTES):
        path = folder / f"{len(shards)}.safetensors"
        save_file(bucket, path, metadata={"format": "pt"})
        path.chmod((folder / "config.json").stat().st_mode)  # safetensors ignores the umask
        shards.append((path, list(bucket)))
        total_bytes += sum(tensor.nbytes for tensor in bucket.values())
    if len(shards) == 1:
        shards[0][0].rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, (path, names) in enumerate(shards, 1):
        final = path.rename(folder / f"model-{number:05}-of-{len(shards):05}.safetensors")
        weight_map |= dict.fromkeys(names, final.name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
