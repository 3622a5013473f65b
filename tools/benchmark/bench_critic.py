"""What a critic adds to a step, when sampling has devices of its own."""

import argparse
import os

import long_tail
from bench_step import STEP, compare
from measuring import ratios, show


def main(options: argparse.Namespace) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    settings = long_tail.create(options.output, words=256)
    settings += ["rollout.prompts_per_step=8", "rollout.samples_per_prompt=4", "rollout.max_response_tokens=1024"]
    alike = ["actor.mini_batches=1", "actor.kl_coef=0.001", "actor.filter_truncated=true"]
    variants = {"EasyPPO": alike, "GRPO": ["algorithm/grpo", *alike]}
    columns = compare(settings, variants, options, "long_tail:measure_on_a_core_each")
    ours, without = columns.values()
    ours["step over GRPO's"] = ratios(ours[STEP], without[STEP])
    # GRPO's trainer only waits while it samples. A value pass is at most a third of the critic's update.
    ours["sampling over the critic's update and value pass"] = ratios(
        without["rollout, s"], [4 / 3 * each for each in ours["critic, s"]]
    )
    show(columns, options)
