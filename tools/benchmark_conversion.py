"""Measure the memory that conversion needs, in both directions, on synthetic Llama checkpoints in bf16.

python tools/benchmark_conversion.py SCRATCH_FOLDER --layers 16 64
"""

import argparse
import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, PreTrainedTokenizerFast

from megatron_easyppo.weights.architecture import Architecture
from megatron_easyppo.weights.convert import convert
from megatron_easyppo.weights.folder import ModelFolder


def synthesise(folder: Path, layers: int) -> None:
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 8, "vocab_size": 65536}
    LlamaConfig(num_hidden_layers=layers, **sizes).save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}))).save_pretrained(folder)
    architecture = Architecture.read(folder)
    files: dict[str, str] = {}
    for number, row in enumerate(architecture.policy_rows()):
        tensors = {name: torch.full(shape, number, dtype=torch.bfloat16) for name, shape in row.parts.items()}
        save_file(tensors, folder / f"{number}.safetensors")
        files |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def measure(source: Path, destination: Path) -> str:
    """Peak resident memory above the imports, mapped files included."""
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    convert(ModelFolder(source), destination)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"{(peak - before) / 1e9:.2f} GB in {time.perf_counter() - started:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="needs room for three copies of the largest checkpoint")
    parser.add_argument("--layers", type=int, nargs="+", default=[16, 64])
    options = parser.parse_args()
    # Each job has a new process, and this one stays small, since a child inherits its parent's peak.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for layers in options.layers:
            with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
                source, converted, export = (Path(scratch, name) for name in ("source", "converted", "export"))
                pool.submit(synthesise, source, layers).result()
                size = sum(path.stat().st_size for path in source.iterdir())
                there, back = (
                    pool.submit(measure, *pair).result() for pair in [(source, converted), (converted, export)]
                )
                print(f"{layers} layers, {size / 1e9:.1f} GB: to Megatron {there}, to HF {back}", flush=True)


if __name__ == "__main__":
    main()
