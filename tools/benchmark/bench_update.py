"""The actor's update alone, optimizer included, on sequences that share nothing."""

import argparse

import torch
from flops import forward_flops
from measuring import given_options, hand_back, matmul_rate, profiling, ratios, run_job, seconds, show
from random_model import create_model

from megatron_easyppo.batch import Batch
from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.world import World
from megatron_easyppo.losses.advantages import Targets
from megatron_easyppo.weights.folder import ModelFolder


def main(options: argparse.Namespace) -> None:
    alone = ["algorithm/grpo", "actor.mini_batches=1", "actor.kl_coef=0", "rollout.engine=transformers"]
    if not options.settings:  # Qwen3-1.7B, or on a CPU a fourteenth of its layers and of its vocabulary
        part = 1 if torch.cuda.is_available() else 14
        options.settings = [create_model(options.output / "model", 151_936 // part, 28 // part, 2048, 128)]
    settings = [f"data.train={__file__}", *options.settings, *alone, "model.offload=false"]  # no data is read
    show({"update": run_job("bench_update:measure", settings, options, "update")}, options)


def measure(launch: Launch, world: World) -> None:
    from megatron_easyppo.algorithm.records import PreparedStep
    from megatron_easyppo.job_setup import build_models

    options, model = given_options(), ModelFolder(launch.model)
    count, length = options.sequences, options.tokens
    actions = count * (length - 1)
    batch = Batch(
        tokens=torch.randint(model.vocab_size, [count * length], generator=torch.Generator().manual_seed(0)),
        action_mask=(torch.arange(length) > 0).repeat(count),
        segment_lengths=torch.full([count], length),
        segment_episodes=torch.arange(count),
        rewards=torch.zeros(actions),
        sampler_logprobs=torch.zeros(actions),
        groups=torch.arange(count),
        truncated=torch.zeros(count, dtype=torch.bool),
    )
    actor, _ = build_models({"actor": model}, launch.config, world.device)

    def update() -> None:
        actor.update(batch, batch.episode_mask(), PreparedStep(Targets(advantages=torch.ones(actions))))

    update()
    times, rates = [], []
    for _ in range(options.repeats):  # in turns, as a shared machine's speed drifts
        rates.append(matmul_rate(world.device, getattr(torch, launch.config.model.dtype)))
        with profiling(launch):
            times.append(seconds(update, world.device))
    ranks, flops = len(launch.placement.ranks), 3 * forward_flops(model, batch, batch.episode_mask())
    figures = {
        "update, s": times,
        "tokens/s/device": [count * length / each / ranks for each in times],
        "matmul rate, GFLOP/s": [rate / 1e9 for rate in rates],
        "useful FLOPs, % of the matmul rate": ratios([100 * flops / each / ranks for each in times], rates),
    }
    if world.device.type == "cuda":
        figures["peak of the tensors, GB"] = [torch.cuda.max_memory_allocated() / 1e9]
    hand_back(launch, figures)
