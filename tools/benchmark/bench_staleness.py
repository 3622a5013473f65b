"""What sampling ahead gains, when a tool's latency has a long tail."""

import argparse
import os
from pathlib import Path
from statistics import fmean

import long_tail
from bench_step import STEP, compare
from measuring import show

_EPISODES = 32


def main(options: argparse.Namespace) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    settings = [
        *long_tail.create(options.output, words=256),
        f"task.name={Path(__file__).with_name('slow_tool.py')}:SlowTool",
        *("task.max_turns=4", "task.max_turn_tokens=32", "task.workers=32", "rollout.max_response_tokens=256"),
        *(f"rollout.prompts_per_step={_EPISODES // 4}", "rollout.samples_per_prompt=4"),
        *("actor.filter_truncated=false", "actor.importance_cap=2"),
    ]
    variants = {f"staleness {bound}": [f"rollout.max_staleness_steps={bound}"] for bound in (0, 1)}
    columns = compare(settings, variants, options, "long_tail:measure_on_a_core_each")
    for figures in columns.values():  # of the mean, as a step after a slow one may find its batch ready
        figures["episodes/s"] = [_EPISODES / fmean(figures[STEP])]
        figures["over the synchronous run's"] = [figures["episodes/s"][0] / columns["staleness 0"]["episodes/s"][0]]
    show(columns, options)
