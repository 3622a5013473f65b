"""A rank reads only its own slices of a model or a checkpoint, and each of them once."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from support import tiny
from support.parity import MODELS
from support.ranks import config_from, launch_of, layout, on_ranks, train

from megatron_easyppo.cluster.parallel_map import on_threads
from megatron_easyppo.runs.fingerprints import take_fingerprints
from megatron_easyppo.weights import hf_weights
from megatron_easyppo.weights.convert import convert
from megatron_easyppo.weights.folder import ModelFolder
from megatron_easyppo.weights.storage import MegatronWeights


@pytest.mark.parametrize("name", ["qwen2", "qwen3_5_moe"])
def test_a_block_is_what_indexing_the_whole_tensor_gives(tmp_path, name):
    model = ModelFolder(tiny.make_model(tmp_path / "hf", **MODELS[name]))
    convert(model, tmp_path / "megatron")
    for weights in (model.weights, ModelFolder(tmp_path / "megatron").weights):
        for row in model.rows:
            whole = model.weights.read(row.key)
            count, columns = len(whole), [slice(size // 2, size) for size in whole.shape[1:]]
            for rows in (
                slice(0, count),
                slice(count // 3, count - 1),
                slice(count // 2, 2 * count),
                slice(count, None),
            ):
                assert torch.equal(weights.read(row.key, (rows, *columns)), whole[rows, *columns])


def numbers_read(world, launch):
    """How many numbers all ranks read as they set up a job, from the model and from the checkpoint."""
    from megatron_easyppo.job_setup import open_job

    counts = Counter()

    def counting(kind, read):
        def read_and_count(*arguments):
            tensor = read(*arguments)
            counts[kind] += tensor.numel()
            return tensor

        return read_and_count

    hf_weights._read_safetensor = counting("model", hf_weights._read_safetensor)
    MegatronWeights.read = counting("checkpoint", MegatronWeights.read)
    with open_job(launch, world):
        return sum(world.on_all(lambda: counts), Counter())


def test_a_start_and_a_resume_read_each_slice_once(settings, tmp_path):
    def read_in_layout(**sizes):
        config = config_from(settings | layout(**sizes) | {"run.steps": 9})
        launch = replace(launch_of(config, tmp_path), fingerprints=take_fingerprints(config, model, on_threads))
        return on_ranks(len(launch.placement.ranks), numbers_read, launch)

    model = ModelFolder(settings["model.path"])
    size = sum(row.size for row in model.rows)
    extra = next(row.size for row in model.rows if row.key.endswith("qkv.weight"))  # rank 0 knows the model by it
    (settings["run.dir"] / "logs").mkdir(parents=True)
    # The actor, the critic and the reference all begin from one reading. Only the norms are on both ranks.
    assert size <= read_in_layout(tensor=2)["model"] - extra < 1.02 * size

    train(settings | layout(pipeline=2) | {"run.steps": 2})
    counts = read_in_layout(tensor=2, data=2)
    # Both replicas read the reference, and both models' weights. They share the two moments of each between them.
    assert 2 * size <= counts["model"] - extra < 1.02 * 2 * size
    assert 2 * (2 + 2) * size <= counts["checkpoint"] < 1.02 * 2 * (2 + 2) * size
