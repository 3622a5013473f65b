"""The real loop on finished episodes, with Megatron's schedule and the losses inside it taken out of the time."""

import argparse
import cProfile
import json
import pstats
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from measuring import given_options, hand_back, run_job, show

from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.world import World
from megatron_easyppo.commands.verify import toy
from megatron_easyppo.episodes.episode import Episode, Segment
from megatron_easyppo.episodes.rows import EpisodeRow

_SAMPLES, _PROMPT_TOKENS = 8, 256


def main(options: argparse.Namespace) -> None:
    settings = [*toy.create(options.output), "rollout.engine=transformers", "parallel.data=1", "model.offload=false"]
    settings += [f"rollout.samples_per_prompt={_SAMPLES}", "actor.filter_truncated=true"]
    columns = {}
    for responses in options.responses:
        size = f"rollout.prompts_per_step={responses // _SAMPLES}"
        columns[f"{responses:,} responses"] = run_job("bench_overhead:measure", [*settings, size], options, "overhead")
    show(columns, options)


def measure(launch: Launch, world: World) -> None:
    from megatron_easyppo.job_setup import open_job
    from megatron_easyppo.train import train
    from megatron_easyppo.trainer import network

    options, in_passes = given_options(), [0.0]
    episodes = [_episode(index, options.tokens) for index in range(launch.config.responses_per_step)]

    def schedule(forward_step_func: Callable, data_iterator: list[Iterator], model: list[Any], **_: Any) -> None:
        width = 1 if isinstance(getattr(model[-1], "module", model[-1]).output_layer, torch.nn.Linear) else 2
        for micro in data_iterator[0]:
            _, finish = forward_step_func(iter([micro]), lambda *_, **__: None)
            started = time.perf_counter()
            finish(torch.zeros(len(micro.targets), width, device=world.device, requires_grad=torch.is_grad_enabled()))
            in_passes[-1] += time.perf_counter() - started

    async def sample(*_: Any) -> list[EpisodeRow]:
        return await job.sampling.nodes.hold(episodes)  # type: ignore[union-attr]

    network.get_forward_backward_func = lambda **_: schedule
    with open_job(launch, world) as job, cProfile.Profile() if options.profile else nullcontext() as profile:
        job.sampling.sampler.sample = sample  # type: ignore[union-attr, method-assign]
        job.saver.save_if_due = lambda *_: in_passes.append(0)  # type: ignore[method-assign]
        train(job)
    if profile:
        with (launch.run.path / "profile.md").open("w") as file:
            pstats.Stats(profile, stream=file).sort_stats("cumulative").print_stats("megatron_easyppo", 40)
    steps = [json.loads(line)["time/step"] for line in launch.run.metrics.read_text().splitlines()]
    outside = [step - passes for step, passes in zip(steps, in_passes, strict=False)][1:]
    millions = len(episodes) * options.tokens / 1e6
    hand_back(launch, {"step, s": outside, "s for a million tokens": [each / millions for each in outside]})


def _episode(index: int, length: int) -> Episode:
    """None is truncated, so every pass sees them all."""
    rng, rewards = np.random.default_rng(index), np.zeros(length)
    rewards[-1] = float(rng.random() < 0.5)
    prompt = np.full(_PROMPT_TOKENS, index // _SAMPLES % 27)
    tokens = np.concatenate([prompt, rng.integers(27, size=length)], dtype=np.int32)
    segment = Segment(
        tokens, np.arange(len(tokens)) >= _PROMPT_TOKENS, rewards, np.zeros(length), np.zeros(length, int)
    )
    return Episode("", index // _SAMPLES, [segment], False, "")
