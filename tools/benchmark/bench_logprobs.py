"""The memory of log-probs and entropy over a large vocabulary, forward and backward."""

import argparse
import re
from pathlib import Path

import torch
import torch.distributed as dist
from measuring import seconds, show

from megatron_easyppo.losses.vocab_parallel import logprobs_and_entropy

VOCABULARY = 248_320  # Qwen3.5's


def main(options: argparse.Namespace) -> None:
    on_gpu = torch.cuda.is_available()
    device, width, dtype = ("cuda", 4096, torch.bfloat16) if on_gpu else ("cpu", 64, torch.float32)
    dist.init_process_group("nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    hidden = torch.randn(options.tokens, width, device=device, dtype=dtype, requires_grad=True)
    weight = torch.randn(VOCABULARY, width, device=device, dtype=dtype).div_(width**0.5).requires_grad_()
    targets = torch.randint(VOCABULARY, [options.tokens], device=device)

    def both_ways() -> None:
        logprobs_and_entropy(hidden, weight, targets, VOCABULARY, 1.0, dist.group.WORLD).sum().backward()  # type: ignore[arg-type]

    before = torch.cuda.memory_allocated() if on_gpu else _process_bytes("VmRSS")
    time = seconds(both_ways, torch.device(device))
    peak = torch.cuda.max_memory_allocated() if on_gpu else _process_bytes("VmHWM")
    figures = {
        "peak without the weight and its fp32 gradient, GB": [(peak - before - 4 * weight.numel()) / 1e9],
        "all logits in fp32, GB": [4 * options.tokens * VOCABULARY / 1e9],
        "forward and backward, s": [time],
    }
    show({f"{options.tokens:,} tokens, width {width}": figures}, options)


def _process_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
