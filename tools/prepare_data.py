"""Write the data files of a recipe, from their public sources.

python tools/prepare_data.py aime data/aime
python tools/prepare_data.py search_r1 data/search_r1
python tools/prepare_data.py frontiercs data/frontiercs --train my_problems/* --eval Frontier-CS/algorithmic/problems/*

The last is for problem folders of your choice. The paper's Frontier-CS files need no preparation: see docs/data.md.
"""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from megatron_easyppo.config.sections import DataConfig
from megatron_easyppo.data.columns import read_problems
from megatron_easyppo.data.conversation import Problem
from megatron_easyppo.data.files import find_files
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.code.problem_folders import ProblemFolder

DAPO = "hf://datasets/BytedTsinghua-SIA/DAPO-Math-17k@65877096c24ffa7abc4e4fa5edb95cf3413a5674/**/*.parquet"
AIME = "hf://datasets/BytedTsinghua-SIA/AIME-2024@aa49075e24ad594b79fdf0bdcefa735c2181be67/**/*.parquet"
SEARCH_R1 = "hf://datasets/PeterJinGo/nq_hotpotqa_train"
SEARCH_TRAINING = ("nq", "hotpotqa")
# The test split, or where that has no answers, the development split.
SEARCH_EVALUATION = dict.fromkeys(("nq", "triviaqa", "popqa", "bamboogle"), "test")
SEARCH_EVALUATION |= dict.fromkeys(("hotpotqa", "2wikimultihopqa", "musique"), "dev")

type Row = dict[str, Any]


def aime(options: argparse.Namespace) -> None:
    for name, source in (("train", options.train), ("aime24", options.eval)):
        write(options.folder / f"{name}.jsonl", without_repeats(problems_in(source)))


def without_repeats(problems: Iterable[Problem]) -> Iterator[Row]:
    """DAPO publishes each row many times, under one index. Rows with the same text and another index stay."""
    seen = set()
    for problem in problems:
        identity = repr((problem.extra_info.get("index"), problem.prompt, problem.answer))
        if identity not in seen:
            seen.add(identity)
            yield problem.columns


def search_r1(options: argparse.Namespace) -> None:
    """Search-R1's own rows. Its one test file becomes a file for each data set, since a run scores each file apart."""
    if options.source:
        search_r1_from_flashrag(options)
        return

    def rows(split: str) -> Iterator[Row]:
        for problem in problems_in(f"{options.published}/{split}.parquet"):
            yield {"data_source": problem.data_source, "prompt": problem.prompt, "answer": problem.answer}

    by_source = defaultdict(list)
    for row in rows("test"):
        by_source[row["data_source"]].append(row)
    if unknown := by_source.keys() - SEARCH_EVALUATION.keys():
        raise UserError(f"{options.published}/test.parquet has rows from {min(unknown)!r}, which Search-R1's has not")
    write(options.folder / "train.jsonl", rows("train"))
    for name, own_rows in by_source.items():
        write(options.folder / "eval" / f"{name}.jsonl", own_rows)


def search_r1_from_flashrag(options: argparse.Namespace) -> None:
    """The same questions without Search-R1's instruction, so the search task puts its own before them."""

    def questions(name: str, split: str) -> Iterator[Row]:
        for problem in problems_in(f"{options.source}/{name}/{split}.jsonl"):
            question = str(problem.prompt).strip().removesuffix("?")
            yield {"data_source": name, "prompt": f"{question}?", "answer": problem.answer}

    write(options.folder / "train.jsonl", (row for name in SEARCH_TRAINING for row in questions(name, "train")))
    for name, split in SEARCH_EVALUATION.items():
        write(options.folder / "eval" / f"{name}.jsonl", questions(name, split))


def frontiercs(options: argparse.Namespace) -> None:
    """`problems/` links to the folders, wherever they are, and `testlib.h` to the first copy beside any."""

    def statements(folders: list[Path]) -> Iterator[Row]:
        for folder in folders:
            try:
                ProblemFolder.read(folder).require_files()
                statement = (folder / "statement.txt").read_text(encoding="utf-8")
            except (ValueError, OSError) as error:
                print(f"left out {folder}: {error}")
                continue
            link(options.folder / "problems" / folder.name, folder)
            if (
                testlib := folder.resolve().parents[1] / "judge/include/testlib.h"
            ).is_file() and not own_testlib.exists():
                link(own_testlib, testlib)
            yield {"data_source": "frontiercs", "prompt": statement, "answer": folder.name}

    own_testlib = options.folder / "testlib.h"
    for name in ("train", "eval"):
        if folders := getattr(options, name):
            write(options.folder / f"{name}.jsonl", statements(folders))


def link(path: Path, target: Path) -> None:
    if path.is_symlink() and path.resolve() == target.resolve():
        return
    if path.is_symlink() or path.exists():
        raise UserError(f"{target} cannot be linked as {path}, which is already {path.resolve()}")
    path.parent.mkdir(exist_ok=True)
    path.symlink_to(target.resolve())


def problems_in(source: str) -> Iterator[Problem]:
    for path in find_files(source):
        yield from (problem for _, problem in read_problems(path, DataConfig(train=[source]), lambda _: True))


def write(path: Path, rows: Iterable[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, count = path.with_name(f".{path.name}.partial"), 0
    try:
        with draft.open("w", encoding="utf-8") as file:
            for row in rows:
                file.write(json.dumps(row) + "\n")
                count += 1
        if not count:
            raise UserError(f"there are no rows for {path}")
        if path.exists() and path.read_bytes() != draft.read_bytes():
            raise UserError(f"{path} exists, with other rows; move it away, or choose another folder")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    print(f"wrote {count:,} rows to {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    recipes = parser.add_subparsers(required=True, metavar="RECIPE")
    math, search, code = parsers = [recipes.add_parser(name) for name in ("aime", "search_r1", "frontiercs")]
    for own, prepare in zip(parsers, (aime, search_r1, frontiercs), strict=True):
        own.add_argument("folder", type=Path, help="where the files go")
        own.set_defaults(prepare=prepare)
    math.add_argument("--train", default=DAPO, help="a copy of DAPO-Math-17k, in place of the hub's")
    math.add_argument("--eval", default=AIME, help="a copy of AIME-2024")
    sources = search.add_mutually_exclusive_group()
    sources.add_argument(
        "--published", default=SEARCH_R1, help="a folder with Search-R1's train.parquet and test.parquet"
    )
    sources.add_argument("--source", help="a copy of FlashRAG's data sets, whose questions lack Search-R1's prompt")
    code.add_argument("--train", type=Path, nargs="+", help="problem folders")
    code.add_argument("--eval", type=Path, nargs="+", required=True, help="problem folders")
    options = parser.parse_args()
    try:
        options.prepare(options)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
