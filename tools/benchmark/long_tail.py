"""A random model whose responses have a long tail, sampled by vLLM on devices of its own."""

import json
import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from bench_step import measure
from random_model import create_model

from megatron_easyppo import event_loop
from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.world import World


def create(folder: Path, words: int) -> list[str]:
    """About 1 token in `words` ends its response. The actor learns nothing, so all methods sample alike."""
    rows = [{"prompt": " ".join([f"w{2 + row}"] * 16), "answer": "w2"} for row in range(words - 2)]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text("def compute_score(solution_str, **_): return len(solution_str) % 2\n")
    return [
        create_model(folder / "model", words, layers=4, width=128, head_size=32),
        f"data.train={folder / 'prompts.jsonl'}",
        f"task.reward={folder / 'reward.py'}",
        "data.max_prompt_tokens=16",
        "model.micro_batch_tokens=1024",
        "parallel.data=1",
        "rollout.engine=vllm",
        "rollout.placement=separate",
        "actor.lr=0",
    ]


def measure_on_a_core_each(launch: Launch, world: World) -> None:
    """Without GPUs, the trainer has one core and the server another."""
    if world.device.type == "cpu":
        own, other, *_ = sorted(os.sched_getaffinity(0))
        torch.set_num_threads(1)
        event_loop.run(launch.servers[0].wait_until_ready())
        for child in psutil.Process(os.getppid()).children():
            for process in (child, *child.children(recursive=True)):
                for thread in process.threads():
                    with suppress(ProcessLookupError):
                        os.sched_setaffinity(thread.id, {own if child.pid == os.getpid() else other})
    measure(launch, world)
