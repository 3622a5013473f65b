"""Measure speed and memory. docs/performance.md says what each figure means.

python tools/benchmark step quickstart --against algorithm/grpo
python tools/benchmark step quickstart --trl trl/bin/python
python tools/benchmark update --tokens 8192 --profile
python tools/benchmark critic
python tools/benchmark savings quickstart
python tools/benchmark staleness
python tools/benchmark logprobs
python tools/benchmark overhead
python tools/benchmark episodes
python tools/benchmark agents
python tools/benchmark scale
python tools/benchmark resume
"""

import argparse
import os
import pkgutil
import sys
from pathlib import Path

from megatron_easyppo.errors import RunError
from megatron_easyppo.progress import show_on


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = top.add_subparsers(required=True, dest="command")

    def command(name: str, purpose: str, configured: bool = False) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=purpose)
        own.add_argument("--repeats", type=int, default=3, help="measurements, after one that warms up")
        own.add_argument("--output", type=Path, default=Path("runs/benchmark"), help="for logs; shared by all nodes")
        own.add_argument("--profile", action="store_true", help="also show where the time goes, which slows the run")
        own.set_defaults(nodes=1, head=None, node_rank=0)
        if configured:
            own.add_argument("settings", nargs="+" if name in ("step", "savings") else "*", metavar="CONFIG|key=value")
            own.add_argument("--nodes", type=int, default=1)
            own.add_argument("--head", help="the node of rank 0")
            own.add_argument("--node-rank", type=int, default=int(os.environ.get("SLURM_NODEID", 0)))
        return own

    step = command("step", "whole training steps of a config, and its peers", configured=True)
    step.add_argument("--against", action="append", default=[], help="overlays and overrides of a run to compare with")
    step.add_argument("--trl", metavar="PYTHON", help="compare with TRL's PPO trainer, in this interpreter")
    update = command("update", "the actor's update on random sequences; by default, of a random model", configured=True)
    update.add_argument("--tokens", type=int, default=512, help="of each sequence")
    update.add_argument("--sequences", type=int, default=8)
    command("critic", "EasyPPO's step against GRPO's, with vLLM on devices of its own").set_defaults(repeats=8)
    command("savings", "a config with no critic, a shared trunk, a whole critic and LoRA", configured=True)
    command("staleness", "synchronous against asynchronous sampling, with a slow tool").set_defaults(repeats=16)
    logprobs = command("logprobs", "the memory that log-probs take")
    logprobs.add_argument("--tokens", type=int, default=32_768)
    overhead = command("overhead", "a step without its model passes, sampling and rewards")
    overhead.add_argument("--responses", type=int, nargs="+", default=[104, 1024])
    overhead.add_argument("--tokens", type=int, default=32_768, help="of each response")
    command("episodes", "many slow judgements at once, and the decoding of vLLM's replies")
    agents = command("agents", "the time that the endpoint adds to an agent's call")
    agents.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer and template")
    agents.add_argument("--episodes", type=int, default=1000, help="open at once, each in a process of its own")
    agents.add_argument("--tokens", type=int, default=8000, help="of each episode's prompt")
    agents.add_argument("--rate", type=float, default=100, help="calls a second, from all episodes together")
    scale = command("scale", "what a step of a large job costs the head, one node and one rank")
    scale.add_argument("--gpus", type=int, nargs="+", default=[64, 256, 1024], help="each has 16 responses")
    scale.add_argument("--tokens", type=int, default=8192, help="of each response")
    command("resume", "the bytes that a resume reads")
    return top


if __name__ == "__main__":
    options = parser().parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    if not options.node_rank:
        show_on(sys.stdout)
    # The ranks import these modules too.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], os.environ.get("PYTHONPATH")]))
    try:
        pkgutil.resolve_name(f"bench_{options.command}:main")(options)
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
