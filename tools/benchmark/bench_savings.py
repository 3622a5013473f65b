"""What a whole critic, a shared trunk and LoRA add to a colocated step that has no critic."""

import argparse

from bench_step import MEMORY, STEP, compare
from measuring import ratios, show


def main(options: argparse.Namespace) -> None:
    # An actor that never changes gives every variant the same responses.
    alike = ["actor.lr=0", "actor.kl_coef=0.001", "actor.mini_batches=1", "actor.filter_truncated=false"]
    variants = {
        "No critic": ["algorithm/grpo"],
        "Shared trunk": ["shared_trunk"],
        "Whole critic": [],
        "LoRA actor and critic": ["actor.lora_rank=16", "critic.lora_rank=16"],
    }
    columns = compare([*alike, *options.settings], variants, options)
    baseline, *others = columns.values()
    for figures in others:
        figures["step over that with no critic"] = ratios(figures[STEP], baseline[STEP])
        figures["peak memory over that with no critic"] = ratios(figures[MEMORY], baseline[MEMORY])
    show(columns, options)
