"""The checks that are not whole runs. Every rank runs them, and each raises a RunError or writes its finding."""

import time

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_easyppo.batch import Batch
from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.world import World
from megatron_easyppo.config.sections import ModelConfig
from megatron_easyppo.episodes.batches import to_batch
from megatron_easyppo.episodes.episode import Episode, Segment
from megatron_easyppo.errors import RunError
from megatron_easyppo.trainer.groups import Groups, create_groups
from megatron_easyppo.trainer.heads import PolicyHead
from megatron_easyppo.trainer.network import Network
from megatron_easyppo.trainer.trunk import Trunk
from megatron_easyppo.weights.folder import ModelFolder
from megatron_easyppo.weights.trainable import Trainable


def collectives(launch: Launch, world: World) -> None:
    """Check an all-reduce over all ranks. Its speed is only reported, to show if NCCL is using a slow network."""
    everyone = create_groups(launch.config, launch.config.parallel, world.device).intra_dist_opt
    size, elements = everyone.size(), 2**26 if world.device.type == "cuda" else 2**20
    for _ in range(2):  # the first all-reduce also sets up the connections, so the second is timed
        tensor = torch.full((elements,), world.rank + 1.0, device=world.device)
        world.barrier()
        started = time.perf_counter()
        dist.all_reduce(tensor, group=everyone)
        if not (tensor == size * (size + 1) / 2).all():
            raise RunError(f"an all-reduce gave {launch.name_of(world.rank)} a wrong sum")
        seconds = time.perf_counter() - started
    _write_finding(
        launch, world, f"{size} rank(s) sum {tensor.nbytes >> 20} MiB at {tensor.nbytes / seconds / 1e9:.2g} GB/s"
    )


def layers(launch: Launch, world: World) -> None:
    """Compare one batch's log-probs and gradients with those of the next more exact or less fused setting.

    That is FP8 against bf16, Transformer Engine against the plain layers, or bf16 against fp32.
    """
    config, tested = launch.config, launch.config.model
    groups = create_groups(config, config.parallel, world.device)
    if tested.fp8:
        baseline = config.with_changes({"model.fp8": None}).model
    elif tested.transformer_engine:
        baseline = config.with_changes({"model.transformer_engine": False}).model
    else:
        baseline = config.with_changes({"model.dtype": "float32"}).model
    limits = (0.1, 0.35) if tested.fp8 else (0.02, 0.05)
    folder = ModelFolder(launch.model)
    (logprobs, gradients), (expected, expected_gradients) = (
        _logprobs_and_gradients(folder, c, groups) for c in (tested, baseline)
    )

    gap = float((logprobs - expected).abs().mean())
    errors = [float((gradients[k] - g).norm() / g.norm().clamp(min=1e-12)) for k, g in expected_gradients.items()]
    worst = float(torch.tensor(world.on_all(lambda: float(torch.tensor(errors).max()))).max())  # keeps a NaN
    finding = f"log-probs differ by {gap:.1e} (limit {limits[0]}), the worst gradient by {worst:.1%} ({limits[1]:.0%})"
    # No difference at all would mean that the setting was ignored.
    if not (0 < gap <= limits[0] and worst <= limits[1]):
        raise RunError(finding)
    _write_finding(launch, world, finding)


def _logprobs_and_gradients(
    folder: ModelFolder, config: ModelConfig, groups: Groups
) -> tuple[Tensor, dict[str, Tensor]]:
    """The log-probs of some random sequences, and this rank's gradients of their mean."""
    network = Network(Trunk(folder, config, groups), PolicyHead(folder.vocab_size, 1.0), Trainable())
    batch = _random_batch([301, 77, 2, 140] * groups.dp.size(), folder.vocab_size)
    logprobs = network.forward(batch, batch.episode_mask())[:, 0]
    network.forward_backward(
        batch, batch.episode_mask(), lambda outputs, _: {"loss": outputs[:, 0].sum() / len(logprobs)}
    )
    # Each data-parallel rank has the sum of its own span only, and the spans differ between the kinds of layer.
    for bucket in (bucket for chunk in network.chunks for buffer in chunk.buffers for bucket in buffer.buckets):
        own = bucket.grad_data.chunk(groups.dp.size())[groups.dp.rank()].clone()
        dist.all_gather_into_tensor(bucket.grad_data, own, group=groups.dp)
    return logprobs, {shard.key: shard.parameter.main_grad.clone() for shard in network.shards}  # type: ignore[attr-defined]


def _random_batch(lengths: list[int], vocab_size: int) -> Batch:
    random, episodes = np.random.default_rng(0), []
    for length in lengths:
        unused = np.zeros(length - 1)
        segment = Segment(random.integers(vocab_size, size=length), np.arange(length) > 0, unused, unused, unused)
        episodes.append(Episode("", 0, [segment], False, ""))
    return to_batch(episodes)


def _write_finding(launch: Launch, world: World, finding: str) -> None:
    if world.is_leader:
        (launch.run.path / "finding.txt").write_text(finding)
