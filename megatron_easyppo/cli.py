"""The commands. Each imports what it needs only once its arguments are known to be good."""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from megatron_easyppo.cluster.nodes import Allocation
from megatron_easyppo.config import load_config
from megatron_easyppo.errors import RunError, Stopped, UserError
from megatron_easyppo.runs.progress import show_on


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    if is_head := not getattr(options, "node_rank", 0):
        show_on(sys.stdout)
    try:
        options.command(options)
    except Stopped as stopped:
        if is_head:
            print(stopped, file=sys.stderr)
        sys.exit(stopped.exit_status)
    except (RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(arguments)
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
    configured = argparse.ArgumentParser(add_help=False, parents=[on_nodes])
    configured.add_argument(
        "settings",
        nargs="+",
        metavar="CONFIG|key=value",
        help="YAML files or shipped configs (quickstart, algorithm/ppo), merged from left to right; then overrides",
    )

    train = commands.add_parser("train", parents=[configured], help="train, or resume the run in run.dir")
    train.add_argument("--deadline", type=float, metavar="UNIX_TIME", help="save and stop in time for this moment")
    train.add_argument("--stop-file", type=Path, help="save and stop when this file appears")
    train.set_defaults(command=_train)

    evaluate = commands.add_parser("eval", parents=[configured], help="score model.path on data.eval, into eval.json")
    evaluate.set_defaults(command=_evaluate)

    verify = commands.add_parser("verify", parents=[on_nodes], help="test this machine or cluster on tiny models")
    verify.add_argument(
        "folder", type=Path, nargs="?", default=Path("runs/verify"), help="for the logs; shared by all nodes"
    )
    verify.set_defaults(command=_verify)

    convert = commands.add_parser("convert", help="HF to Megatron, or a checkpoint or run folder to HF")
    convert.add_argument("source", help="a hub name, an HF folder, a converted folder, a checkpoint or a run folder")
    convert.add_argument("destination", type=Path, help="a new or empty folder")
    convert.add_argument("--critic", action="store_true", help="export the critic instead of the actor")
    convert.add_argument("--to", choices=["hf", "megatron"], help="refuse a source that is already in this format")
    convert.set_defaults(command=_convert)
    return parser


def _allocation(options: argparse.Namespace) -> Allocation:
    given = {field.name: getattr(options, field.name, None) for field in fields(Allocation)}
    return Allocation(**{name: value for name, value in given.items() if value is not None})


def _train(options: argparse.Namespace) -> None:
    config = load_config(options.settings)
    from megatron_easyppo import commands

    commands.train(config, _allocation(options))


def _evaluate(options: argparse.Namespace) -> None:
    config = load_config(options.settings, training=False)
    from megatron_easyppo import commands

    commands.evaluate(config, _allocation(options))


def _verify(options: argparse.Namespace) -> None:
    from megatron_easyppo.verify.table import verify

    verify(options.folder.absolute(), _allocation(options))


def _convert(options: argparse.Namespace) -> None:
    from megatron_easyppo.models.convert import convert
    from megatron_easyppo.models.folder import ModelFolder
    from megatron_easyppo.runs.checkpoints import complete_checkpoints
    from megatron_easyppo.runs.folder import RunFolder

    run = RunFolder(Path(options.source))
    checkpoints = complete_checkpoints(run.checkpoints)
    if run.logs.is_dir() and not checkpoints and not (run.path / "config.json").exists():
        raise UserError(f"the run in {run.path} has no checkpoint yet")
    source = ModelFolder(checkpoints[-1]) if checkpoints else ModelFolder.find(options.source)
    result = "hf" if source.manifest else "megatron"
    if options.to not in (None, result):
        raise UserError(f"{options.source} is already in the {options.to} format")
    convert(source, options.destination.resolve(), options.critic)
    print(f"wrote {options.destination} in the {result} format, from {source.path}")
