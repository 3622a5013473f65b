"""The commands. Each imports what it needs only once its arguments are known to be good."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from megatron_easyppo.cluster.descendants import ending_descendants
from megatron_easyppo.cluster.nodes import Allocation
from megatron_easyppo.config import load_config
from megatron_easyppo.config.keys import KEYS
from megatron_easyppo.config.loading import OVERRIDE_FORM, names_settings
from megatron_easyppo.config.secrets import keep_secrets_out_of_logs, without_secrets
from megatron_easyppo.errors import RunError, Stopped, UserError
from megatron_easyppo.progress import printable, show_on
from megatron_easyppo.runs.best import best_checkpoint
from megatron_easyppo.runs.folder import RunFolder


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    keep_secrets_out_of_logs()
    if is_head := not getattr(options, "node_rank", 0):
        show_on(sys.stdout)
    try:
        with ending_descendants():
            options.command(options)
    except Stopped as stopped:
        if is_head:
            print(stopped, file=sys.stderr)
        sys.exit(stopped.exit_status)
    except (RunError, OSError) as error:
        print(f"error: {printable(without_secrets(str(error)))}", file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    if not arguments:
        parser.exit(2, parser.format_help())
    options, others = parser.parse_known_args(arguments)
    if hasattr(options, "settings") and not any(word.startswith("-") for word in others):
        options.settings += others  # argparse takes only those before the next flag
    elif others:
        is_setting = any(word.lstrip("-").partition("=")[0] in KEYS for word in others)
        unknown = " ".join(without_secrets(others))
        parser.error(f"unrecognized arguments: {unknown}" + (f"; {OVERRIDE_FORM}" if is_setting else ""))
    if hasattr(options, "nodes"):
        if options.node_rank is None:
            options.node_rank = 0 if options.nodes == 1 else int(os.environ.get("SLURM_NODEID", -1))
        if not 0 <= options.node_rank < options.nodes:
            parser.error("give each node its own --node-rank, from 0 to one less than --nodes")
        if options.nodes > 1 and not options.head:
            parser.error("several nodes need --head, the name or address of the node of rank 0")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="megatron-easyppo", description="Train an LLM with PPO and a critic.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    on_nodes = argparse.ArgumentParser(add_help=False)
    on_nodes.add_argument("--nodes", type=int, default=1, help="how many nodes run this same command")
    on_nodes.add_argument("--node-rank", type=int, help="this node's place among them, from 0; Slurm's by default")
    on_nodes.add_argument("--head", help="the name or IPv4 address of the node of rank 0")
    configured = argparse.ArgumentParser(add_help=False)
    configured.add_argument(
        "settings",
        nargs="+",
        metavar="CONFIG|key=value",
        help="YAML files or shipped configs (quickstart, algorithm/ppo), merged from left to right; then overrides",
    )

    train = commands.add_parser("train", parents=[on_nodes, configured], help="train, or resume the run in run.dir")
    train.add_argument("--deadline", type=float, metavar="UNIX_TIME", help="save and stop in time for this moment")
    train.add_argument("--stop-file", type=Path, help="save and stop when this file appears")
    train.add_argument(
        "--restart-file", type=Path, help="leave this file behind if the job ends by a fault and should start again"
    )
    train.set_defaults(command=_train)

    evaluate = commands.add_parser(
        "eval", parents=[on_nodes, configured], help="score model.path on data.eval, into eval.json"
    )
    evaluate.add_argument(
        "--best", action="store_true", help="take a run folder's best checkpoint instead of its latest"
    )
    evaluate.set_defaults(command=_evaluate)

    check = commands.add_parser("check", parents=[configured], help="try the data, rewards and tools, with no GPU")
    check.add_argument("--rows", type=_positive, default=200, help="how many rows of each file are scored")
    check.set_defaults(command=_check)

    plan = commands.add_parser("plan", parents=[configured], help="say whether a job fits, and in which layouts")
    plan.add_argument("--gpu", default="h100", help="a type, such as h100, h200 or a100-40, or its memory in GiB")
    plan.add_argument("--gpus", type=_positive, help="in all; by default the fewest nodes that the config needs")
    plan.add_argument("--gpus-per-node", type=_positive, default=8)
    plan.add_argument("--host-memory", type=_gibibytes, metavar="GIB", help="the host memory of one node, in GiB")
    plan.add_argument("--json", action="store_true", help="print the same figures as JSON, in bytes")
    plan.set_defaults(command=_plan)

    report = commands.add_parser("report", help="write a page with a verdict, plots and responses")
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run folder, or a folder of them")
    report.add_argument(
        "--output", type=Path, metavar="FILE.html", help="by default report.html, in RUN if there is only one"
    )
    report.set_defaults(command=_report)

    verify = commands.add_parser(
        "verify", parents=[on_nodes], help="rehearse a job in minutes, or test this machine or cluster on tiny models"
    )
    verify.add_argument(
        "settings",
        nargs="*",
        metavar="CONFIG|key=value|FOLDER",
        help="the job to rehearse, as for train; or else a folder, shared by all nodes, for the tiny models' logs",
    )
    verify.set_defaults(command=_verify)

    convert = commands.add_parser("convert", help="HF to Megatron, or a checkpoint or run folder to HF")
    convert.add_argument("source", help="a hub name, an HF folder, a converted folder, a checkpoint or a run folder")
    convert.add_argument("destination", type=Path, help="a new or empty folder")
    convert.add_argument("--critic", action="store_true", help="export the critic instead of the actor")
    convert.add_argument(
        "--best", action="store_true", help="take a run folder's best checkpoint instead of its latest"
    )
    convert.add_argument("--to", choices=["hf", "megatron"], help="refuse a source that is already in this format")
    convert.add_argument("--verify", action="store_true", help="write nothing unless its logits match transformers'")
    convert.add_argument("--adapter", action="store_true", help="export the actor's LoRA adapter, for peft and vLLM")
    convert.add_argument(
        "--base", metavar="MODEL", help="the model with a checkpoint's frozen weights, if it has moved"
    )
    convert.set_defaults(command=_convert)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("must be a whole number above 0")
    return int(text)


def _gibibytes(text: str) -> float:
    with suppress(ValueError):
        if 0.001 <= float(text) <= 1e9:
            return float(text)
    raise argparse.ArgumentTypeError("must be a number of GiB above 0, such as 1024")


def _allocation(options: argparse.Namespace) -> Allocation:
    given = {field.name: getattr(options, field.name, None) for field in fields(Allocation)}
    return Allocation(**{name: value for name, value in given.items() if value is not None})


def _train(options: argparse.Namespace) -> None:
    config = load_config(options.settings)
    from megatron_easyppo.commands.train import train

    train(config, _allocation(options))


def _evaluate(options: argparse.Namespace) -> None:
    config = load_config(options.settings, "eval")
    from megatron_easyppo.commands.evaluate.command import evaluate

    evaluate(config, _allocation(options), options.best)


def _check(options: argparse.Namespace) -> None:
    config = load_config(options.settings, "check")
    from megatron_easyppo.commands.check.command import check

    check(config, options.rows)


def _plan(options: argparse.Namespace) -> None:
    config = load_config(options.settings, "plan")
    from megatron_easyppo.commands.plan.planner import Planner
    from megatron_easyppo.commands.plan.summary import as_text, summarise

    summary = summarise(Planner(config, options.gpu, options.gpus, options.gpus_per_node, options.host_memory))
    print(json.dumps(summary, indent=2) if options.json else as_text(summary))


def _report(options: argparse.Namespace) -> None:
    from megatron_easyppo.commands.report.page import report

    report(options.runs, options.output)


def _verify(options: argparse.Namespace) -> None:
    words = options.settings or ["runs/verify"]
    if len(words) == 1 and not names_settings(words[0]):
        from megatron_easyppo.commands.verify.table import verify

        verify(Path(words[0]).absolute(), _allocation(options))
    else:
        config = load_config(words)
        from megatron_easyppo.commands.verify.rehearsal import rehearse

        rehearse(config, _allocation(options))


def _convert(options: argparse.Namespace) -> None:
    from megatron_easyppo.commands.convert import convert_adapter, convert_model

    if options.best:
        options.source = best_checkpoint(RunFolder(Path(options.source)))
    if not options.adapter:
        convert_model(options.source, options.destination, options.critic, options.to, options.verify, options.base)
    elif other := next((name for name in ("critic", "to", "verify", "base") if getattr(options, name)), None):
        raise UserError(f"--adapter writes the actor's adapter alone, so it does not go with --{other}")
    else:
        convert_adapter(options.source, options.destination)
