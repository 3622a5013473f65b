"""Whole steps of the real loop, and of its peers."""

import argparse
import json
import os
import subprocess
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from flops import forward_flops
from measuring import Figures, config_of, hand_back, matmul_rate, peak_host_bytes, profiling, ratios, run_job, show
from plain_copy import plain_copy_seconds

from megatron_easyppo.cluster.environment import HOST_ALLOCATOR_VARIABLES
from megatron_easyppo.cluster.hardware import count_gpus, resolve_for_node
from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.world import World
from megatron_easyppo.episodes.batches import Rollout
from megatron_easyppo.errors import RunError
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.trainer.memory import count
from megatron_easyppo.weights.folder import ModelFolder

STEP, MEMORY = "step, s", "peak memory of a node's processes, GB"


def main(options: argparse.Namespace) -> None:
    columns = compare(options.settings, {"ours": [], **{peer: peer.split() for peer in options.against}}, options)
    if options.trl:
        columns["TRL"] = _trl(options)
    for figures in list(columns.values())[1:]:
        figures["step over ours"] = ratios(figures[STEP], columns["ours"][STEP])
    show(columns, options)


def compare(
    settings: list[str], variants: dict[str, list[str]], options: argparse.Namespace, work: str = "bench_step:measure"
) -> dict[str, Figures]:
    columns = {}
    for index, (name, changes) in enumerate(variants.items()):
        with peak_host_bytes() as peak:
            columns[name] = run_job(work, [*settings, "critic.only_steps=0", *changes], options, f"step_{index}")
        columns[name][MEMORY] = [peak[0] / 1e9]
    return columns


def measure(launch: Launch, world: World) -> None:
    """The run goes on beyond the steps that are reported, since the last ones have no later rollout or sync."""
    from megatron_easyppo.job_setup import open_job
    from megatron_easyppo.train import train

    config, model = launch.config, ModelFolder(launch.model)
    dtype, rows = getattr(torch, config.model.dtype), []
    rate = matmul_rate(world.device, dtype) * len(launch.placement.ranks)
    devices = len({*launch.placement.ranks, *(device for server in launch.placement.servers for device in server)})
    overlaps = 1 + config.rollout.max_staleness_steps
    config = config.with_changes({"run.steps": config.run.steps + overlaps})
    launch = replace(launch, config=config)

    with open_job(launch, world) as job, profiling(launch):
        collect = job.batches.collect

        def collect_and_count(*arguments: Any) -> Rollout:
            rollout = collect(*arguments)
            batch = rollout.batch
            trained = batch.episode_mask(config.actor.filter_truncated)
            passes = 3 + bool(config.actor.kl_coef and not config.actor.kl_in_reward)
            flops = passes * forward_flops(model, batch, trained) if trained.any() else 0
            tokens, flops = batch.total(torch.tensor([len(batch.tokens), flops], dtype=torch.float64)).tolist()
            rows.append({"tokens": tokens, "flops": flops})
            return rollout

        job.batches.collect = collect_and_count  # type: ignore[method-assign, assignment]
        job.saver.save_if_due = lambda *_: None  # type: ignore[method-assign]
        train(job)
        everyone, size = job.actor.network.groups.intra_dist_opt, count(model.rows) * dtype.itemsize
        frozen, trained_bytes = (sum(each) for each in zip(*world.on_all(lambda: _weight_bytes(job)), strict=True))
    gpu_peak = max(world.on_all(lambda: job.memory.highest))
    copy = plain_copy_seconds(launch, world.device, everyone, size)
    if not world.is_leader:
        return

    figures: Figures = defaultdict(list)
    logged = map(json.loads, launch.run.metrics.read_text().splitlines())
    for counts, metrics in list(zip(rows, logged, strict=True))[1 : len(rows) - overlaps]:
        for name in (name for name in metrics if name.startswith("time/")):
            figures[f"{name.removeprefix('time/')}, s"].append(metrics[name])
        figures["tokens in a response"].append(metrics["response/mean_tokens"])
        figures["truncated, %"].append(100 * metrics["response/truncated_fraction"])
        figures["tokens/s/device, prompts included"].append(counts["tokens"] / metrics["time/step"] / devices)
        if not config.actor.lora_rank and config.critic.own_layers is None:  # or the actor's phase has fewer passes
            figures["actor's useful FLOPs, % of the matmul rate"].append(
                100 * counts["flops"] / metrics["time/actor"] / rate
            )
    figures["frozen weights, in copies of the model"] = [frozen / size]
    figures["trained weights, in copies of the model"] = [trained_bytes / size]
    if copy and figures["sync, s"]:
        figures["plain copy of the weights, s"] = copy
        figures["sync over plain copy"] = [each / median(copy) for each in figures["sync, s"]]
    if world.device.type == "cuda":
        figures["peak of a trainer's tensors, GB"] = [gpu_peak / 1e9]
    hand_back(launch, figures | {"matmul rate of all ranks, GFLOP/s": [rate / 1e9]})


def _weight_bytes(job: Any) -> tuple[int, int]:
    """Frozen and trained, of all this rank's roles. Parameters that share their memory count once."""
    roles = filter(None, [job.actor.reference, *(optimizer.network for optimizer in job.optimizers)])
    tensors = (shard.parameter for role in roles for shard in role.shards)
    distinct = {(tensor.untyped_storage(), tensor.storage_offset()): tensor for tensor in tensors}.values()
    trained = sum(tensor.nbytes for tensor in distinct if tensor.requires_grad)
    return sum(tensor.nbytes for tensor in distinct) - trained, trained


def _trl(options: argparse.Namespace) -> Figures:
    """On the very prompts of our steps."""
    config = resolve_for_node(config_of(options.settings), count_gpus())
    model, rollout = ModelFolder.find(config.model.path), config.rollout
    positions = model.architecture.hf.max_position_embeddings
    prompts = Prompts(config, model.tokenizer, model.vocab_size, positions, with_eval=False)
    met = prompts.training_slice(0, rollout.prompts_per_step * (1 + options.repeats))
    task = {
        "model": str(model.path),
        "prompts": [prompt.tokens for prompt in met for _ in range(rollout.samples_per_prompt)],
        "responses_per_step": config.responses_per_step,
        "max_response_tokens": rollout.max_response_tokens,
        "micro_batch_tokens": config.model.micro_batch_tokens,
        "temperature": rollout.temperature,
        "kl_coef": config.actor.kl_coef,
        "bf16": config.model.dtype == "bfloat16",
        "result": str(options.output / "trl.json"),
    }
    command = [options.trl, "-P", str(Path(__file__).with_name("trl_peer.py"))]
    # Offline, or it reports its use. It gets the allocator's settings that our launcher gives our ranks.
    variables = HOST_ALLOCATOR_VARIABLES | dict(os.environ) | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
    with (options.output / "trl.log").open("w") as log, peak_host_bytes() as peak:
        ended = subprocess.run(command, input=json.dumps(task).encode(), env=variables, stdout=log, stderr=log)
    if ended.returncode:
        raise RunError(f"TRL's trainer failed; its log is {log.name}")
    return json.loads((options.output / "trl.json").read_text()) | {MEMORY: [peak[0] / 1e9]}
