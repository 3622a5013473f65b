"""The commands. Each imports what it needs only once its arguments are known to be good."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from megatron_easyppo.config import load_config
from megatron_easyppo.errors import RunError, UserError
from megatron_easyppo.runs.progress import show_on


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    show_on(sys.stdout)
    try:
        options.command(options)
    except (RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="megatron-easyppo", description="Train an LLM with PPO and a critic.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train, or resume the run in run.dir")
    train.add_argument(
        "settings",
        nargs="+",
        metavar="CONFIG|key=value",
        help="YAML files or shipped configs (quickstart, algorithm/ppo), merged from left to right; then overrides",
    )
    train.set_defaults(command=_train)

    convert = commands.add_parser("convert", help="HF to Megatron, or a checkpoint or run folder to HF")
    convert.add_argument("source", help="a hub name, an HF folder, a converted folder, a checkpoint or a run folder")
    convert.add_argument("destination", type=Path, help="a new or empty folder")
    convert.add_argument("--critic", action="store_true", help="export the critic instead of the actor")
    convert.add_argument("--to", choices=["hf", "megatron"], help="refuse a source that is already in this format")
    convert.set_defaults(command=_convert)
    return parser


def _train(options: argparse.Namespace) -> None:
    config = load_config(options.settings)
    from megatron_easyppo.cluster.launcher import launch

    launch(config)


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
