"""The command line. Each command imports its heavy dependencies only after its arguments have been checked."""

import argparse
import json
import os
import sys
import textwrap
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

_HELP_WIDTH = 78  # the width of argparse's own text in a terminal of 80 columns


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
        options.settings += others  # argparse collects only the settings before the first flag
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
            parser.error("several nodes need --head, the host name or address of the node with --node-rank=0")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="megatron-easyppo",
        description="Train an LLM with PPO and a critic, on Megatron-Core and vLLM.",
        epilog="`megatron-easyppo COMMAND --help` explains a command and gives an example. For a demonstration that "
        "runs on a CPU, try `megatron-easyppo train quickstart`.",
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for add_command in (_add_check, _add_plan, _add_train, _add_report, _add_eval, _add_convert, _add_verify):
        add_command(commands)
    return parser


def _add_command(
    commands: argparse._SubParsersAction, name: str, summary: str, description: str, examples: list[str]
) -> argparse.ArgumentParser:
    """Add a subcommand. `summary` appears in the list of commands, and each example is the command's arguments."""
    return commands.add_parser(
        name,
        help=summary,
        description=textwrap.fill(description, _HELP_WIDTH, break_on_hyphens=False),
        epilog="\n".join(["examples:", *(f"  megatron-easyppo {name} {example}" for example in examples)]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def _add_settings(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "settings",
        nargs="+",
        metavar="CONFIG|key=value",
        help="YAML files or names of shipped configs (such as quickstart or algorithm/ppo), which are merged from left "
        "to right, and overrides (such as actor.lr=2e-6), which are applied last; docs/configuration.md lists the keys",
    )


def _add_node_options(command: argparse.ArgumentParser) -> None:
    nodes = command.add_argument_group("running on several nodes (the scripts in launch/ arrange this under Slurm)")
    nodes.add_argument("--nodes", type=int, default=1, help="the number of nodes that run this command (default: 1)")
    nodes.add_argument("--node-rank", type=int, help="this node's rank, counted from 0 (default: $SLURM_NODEID)")
    nodes.add_argument("--head", help="the host name or IPv4 address of the node of rank 0")


def _add_check(commands: argparse._SubParsersAction) -> None:
    check = _add_command(
        commands,
        "check",
        "test a job's data, rewards and tools, without a GPU",
        "Find mistakes in a job's data, rewards and tools before you queue it. This shows a prompt as the model will "
        "see it, counts overlong and duplicate prompts, and tries the reward on reference answers and on empty "
        "responses. It needs no GPU.",
        ["my.yaml", "my.yaml task.reward=reward.py --rows=20"],
    )
    _add_settings(check)
    check.add_argument(
        "--rows",
        type=_positive,
        default=200,
        help="the number of rows of each data file to try the reward on (default: %(default)s)",
    )
    check.set_defaults(command=_check)


def _add_plan(commands: argparse._SubParsersAction) -> None:
    plan = _add_command(
        commands,
        "plan",
        "estimate a job's memory, and list the parallel layouts that fit",
        "Estimate the GPU memory, host memory and checkpoint size of a job, say whether it fits on your GPUs, and list "
        "parallel layouts in which it would fit. It needs no GPU, model weights or data.",
        ["my.yaml --gpu=a100-40 --gpus=1", "aime --gpu=h200 --gpus=16 --host-memory=1024"],
    )
    _add_settings(plan)
    plan.add_argument(
        "--gpu",
        default="h100",
        help="the type of GPU, such as h100, h200 or a100-40, or one GPU's memory in GiB (default: %(default)s)",
    )
    plan.add_argument(
        "--gpus", type=_positive, help="the total number of GPUs (default: the fewest that the parallel layout needs)"
    )
    plan.add_argument(
        "--gpus-per-node", type=_positive, default=8, help="the number of GPUs in each node (default: %(default)s)"
    )
    plan.add_argument(
        "--host-memory",
        type=_gibibytes,
        metavar="GIB",
        help="the host (CPU) memory of one node, in GiB; without it, host memory is estimated but not checked",
    )
    plan.add_argument("--json", action="store_true", help="print the estimates as JSON, with sizes in bytes")
    plan.set_defaults(command=_plan)


def _add_train(commands: argparse._SubParsersAction) -> None:
    train = _add_command(
        commands,
        "train",
        "train a model, or resume a run",
        "Train the model in model.path on the prompts in data.train, and write metrics and checkpoints to the folder "
        "run.dir. If that folder already holds a checkpoint, the run resumes from it. Press Ctrl-C once to save and "
        "stop.",
        ["quickstart", "my.yaml algorithm/grpo run.dir=runs/grpo actor.lr=2e-6"],
    )
    _add_settings(train)
    _add_node_options(train)
    scheduler = train.add_argument_group("running under a scheduler (launch/train.sbatch sets these under Slurm)")
    scheduler.add_argument(
        "--deadline", type=float, metavar="UNIX_TIME", help="save and stop before this time, such as a job's time limit"
    )
    scheduler.add_argument("--stop-file", type=Path, help="save and stop when this file appears")
    scheduler.add_argument(
        "--restart-file",
        type=Path,
        help="leave this file behind if a node or a process dies or hangs, as a sign that the job should be restarted",
    )
    train.set_defaults(command=_train)


def _add_report(commands: argparse._SubParsersAction) -> None:
    report = _add_command(
        commands,
        "report",
        "write an HTML report on one run, or compare several",
        "Write one HTML page that says whether a run is healthy, plots its metrics and shows sample responses. Given "
        "several runs, it compares them. It needs no GPU, and works while a run is still training.",
        ["runs/ppo", "runs/ppo runs/grpo --output=compared.html"],
    )
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run folder, or a folder of run folders")
    report.add_argument(
        "--output",
        type=Path,
        metavar="FILE.html",
        help="the file to write (default: RUN/report.html if you give one RUN, and otherwise ./report.html)",
    )
    report.set_defaults(command=_report)


def _add_eval(commands: argparse._SubParsersAction) -> None:
    evaluate = _add_command(
        commands,
        "eval",
        "evaluate a model or a checkpoint",
        "Sample responses from the model in model.path to the prompts in data.eval, score them, and write avg@k, "
        "pass@k and other results to eval.json in run.dir. To evaluate what a run has learnt, set model.path to its "
        "run folder or to one of its checkpoints.",
        ["my.yaml model.path=runs/ppo run.dir=runs/ppo_eval", "my.yaml model.path=runs/ppo --best"],
    )
    _add_settings(evaluate)
    _add_node_options(evaluate)
    evaluate.add_argument(
        "--best",
        action="store_true",
        help="where model.path or eval.critic is a run folder, use its checkpoint with the best evaluation score "
        "instead of its latest",
    )
    evaluate.set_defaults(command=_evaluate)


def _add_convert(commands: argparse._SubParsersAction) -> None:
    convert = _add_command(
        commands,
        "convert",
        "export a checkpoint to Hugging Face's format, or convert a model to Megatron's",
        "Export a checkpoint, a run's latest checkpoint or a converted model as a Hugging Face folder, which "
        "transformers and vLLM can load. Given a Hugging Face model, convert it to Megatron's format instead; that is "
        "optional, since train also takes Hugging Face models. It needs no GPU.",
        ["runs/ppo exports/ppo", "runs/lora exports/adapter --adapter", "Qwen/Qwen3-0.6B models/qwen"],
    )
    convert.add_argument(
        "source", help="a run folder, a checkpoint, a converted folder, or a Hugging Face model's hub name or folder"
    )
    convert.add_argument("destination", type=Path, help="the folder to write, which must be new or empty")
    convert.add_argument("--critic", action="store_true", help="export the critic instead of the actor")
    convert.add_argument(
        "--best",
        action="store_true",
        help="export the run folder's checkpoint with the best evaluation score instead of its latest",
    )
    convert.add_argument(
        "--to",
        choices=["hf", "megatron"],
        help="the format that you expect to get; the command fails if the source is already in this format",
    )
    convert.add_argument(
        "--verify",
        action="store_true",
        help="compare the model's logits in Megatron and in transformers, and write nothing unless they match",
    )
    convert.add_argument(
        "--adapter", action="store_true", help="export only the actor's LoRA adapter, for peft and vLLM"
    )
    convert.add_argument(
        "--base",
        metavar="MODEL",
        help="the starting model, if it has moved; a checkpoint with LoRA adapters or frozen layers reads its frozen "
        "weights from there",
    )
    convert.set_defaults(command=_convert)


def _add_verify(commands: argparse._SubParsersAction) -> None:
    verify = _add_command(
        commands,
        "verify",
        "rehearse a job, or test a machine or a cluster on tiny models",
        "Find problems before a long run. With a config, this rehearses that job: it briefly runs each phase of "
        "training, from sampling to saving and resuming, and prints each phase's time and peak memory. The run folder "
        "is not changed. Without a config, it tests this machine or cluster on tiny models, and prints a table of "
        "passes and failures.",
        ["my.yaml run.dir=runs/ppo", "runs/cluster_test"],
    )
    verify.add_argument(
        "settings",
        nargs="*",
        metavar="CONFIG|key=value|FOLDER",
        help="the configs and overrides of the job to rehearse, as for train; or, for the test on tiny models, a "
        "folder for the logs that all nodes can reach (default: runs/verify)",
    )
    _add_node_options(verify)
    verify.set_defaults(command=_verify)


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
