"""The bytes of a checkpoint that one data-parallel replica reads in a resume, over the checkpoint's size."""

import argparse
import json
import shutil
from collections import Counter
from typing import Any

from measuring import config_of, hand_back, run_job, show
from random_model import create_model
from torch import Tensor

from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.nodes import Allocation
from megatron_easyppo.cluster.world import World
from megatron_easyppo.commands.train import train
from megatron_easyppo.job_setup import open_job
from megatron_easyppo.weights.storage import MegatronWeights

_LAYOUTS = ((2, 2, 1), (2, 1, 2), (1, 1, 4))  # tensor, pipeline and data parallel sizes


def main(options: argparse.Namespace) -> None:
    (data := options.output / "prompts.jsonl").write_text(json.dumps({"prompt": "w2 w3", "answer": 1}) + "\n")
    settings = [create_model(options.output / "model", 4096, layers=4, width=256, head_size=32), f"data.train={data}"]
    settings += ["rollout.prompts_per_step=1", "rollout.max_response_tokens=8", "critic.only_steps=0"]
    settings += ["actor.filter_truncated=false", "parallel.tensor=2"]
    shutil.rmtree(run := options.output / "resume", ignore_errors=True)
    train(config_of([*settings, f"run.dir={run}", "run.steps=1"]), Allocation())
    columns = {}
    for tensor, pipeline, replicas in _LAYOUTS:
        layout = [f"parallel.tensor={tensor}", f"parallel.pipeline={pipeline}", f"parallel.data={replicas}"]
        name = f"tensor {tensor}, pipeline {pipeline}, data {replicas}"
        columns[name] = run_job("bench_resume:count", settings + layout, options, run.name)
    show(columns, options)


def count(launch: Launch, world: World) -> None:
    read, counts = MegatronWeights.read, Counter[str]()

    def read_and_count(*arguments: Any) -> Tensor:
        counts["bytes"] += (block := read(*arguments)).nbytes
        return block

    MegatronWeights.read = read_and_count  # type: ignore[method-assign, assignment]
    with open_job(launch, world) as job:
        replicas = job.actor.network.groups.dp.size()
    size = sum(path.stat().st_size for path in launch.run.complete_checkpoints()[-1].rglob("*") if path.is_file())
    loaded = sum(world.on_all(lambda: counts["bytes"])) / replicas / size
    # All nodes share the one reading that verifies the checksums.
    hand_back(launch, {"read to load": [loaded], "with its share of the checksums": [loaded + 1 / replicas]})
