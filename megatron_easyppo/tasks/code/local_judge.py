"""Judging a C++ program on a Frontier-CS problem's folder, with every step in a sandbox of its own."""

import hashlib
import os
import re
import string
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.code.problem_folders import Case, ProblemFolder
from megatron_easyppo.tasks.code.sandbox import MEBIBYTE, Limits, Outcome, Program, converse, run
from megatron_easyppo.tasks.services import cache_folder

_OUTPUT_BYTES = 128 * MEBIBYTE
_BUILD = Limits(60, 2048 * MEBIBYTE, processes=16, output_bytes=_OUTPUT_BYTES)
# Frontier-CS allows a checker 256 MiB of resident memory. Ours is a limit on address space.
_CHECK = Limits(10, 2048 * MEBIBYTE)
_INTERACTOR_FACTOR = 4
_COMPILE = "g++ -O2 -pipe -std=gnu++17 -I. main.cpp -o main && cat main"
_TESTLIB_PLACES = ("testlib.h", "judge/include/testlib.h")  # beside the folder of problems
_VERDICTS = (0, 1, 2, 4, 7, 8)  # testlib's exit statuses except 3, with which a checker reports its own failure


class _Verdict(NamedTuple):
    score: float
    reports_failure: bool = False  # published checkers also report their own failure for malformed output
    crashed: bool = False


@dataclass(frozen=True)
class _Checker:
    """A checker or an interactor. Both quote the contestant in their messages, where a score could be planted.

    So the word "Ratio", which announces a score, is replaced in their source by one that no contestant can know.
    """

    binary: bytes
    word: bytes

    def verdict(self, outcome: Outcome) -> _Verdict:
        if outcome.exceeded or outcome.status >= 128:
            return _Verdict(0, crashed=True)
        reports_failure = outcome.status not in _VERDICTS
        if self.word + b": " not in (message := outcome.stdout or outcome.stderr):
            return _Verdict(float(outcome.status == 0), reports_failure)
        ratio = re.search(self.word + rb": +(-?\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)", message)
        return _Verdict(max(float(ratio[1]), 0), reports_failure) if ratio else _Verdict(0, crashed=True)


class LocalJudge:
    def __init__(self, problems: Path, testlib: Path | None) -> None:
        self._problems, self._testlib = problems, testlib

    def describe(self) -> str:
        if not self._problems.is_dir():
            raise UserError(f"task.problems_dir ({self._problems}) is not a folder")
        if not (built := _build({"main.cpp": b"int main() {}"})).succeeded:
            raise UserError(
                f"/usr/bin/g++ does not work in the sandbox: {built.stderr.decode(errors='replace')[-300:]}"
            )
        return "the sandbox builds C++"

    def require(self, name: str) -> None:
        problem = _problem(self._problems / name)
        problem.require_files()
        self._find_testlib(problem)

    def longest_seconds(self, name: str) -> float:
        problem = _problem(self._problems / name)
        second = (_interactor_limits(case) if problem.is_interactive else _CHECK for case in problem.cases)
        steps = [_BUILD, _BUILD, *map(_contestant_limits, problem.cases), *second]
        return sum(limits.wall_seconds for limits in steps)

    def judge(self, name: str, code: str) -> dict[str, float]:
        problem = _problem(self._problems / name)
        checker = _checker(problem.judge, self._find_testlib(problem))
        if not (built := _build({"main.cpp": code.encode()})).succeeded:
            return {"score": 0, "compiled": False}
        play = _interact if problem.is_interactive else _run_and_check
        verdicts = [play(built.stdout, checker, case) for case in problem.cases]
        if all(verdict.crashed for verdict in verdicts):
            raise ValueError(f"the checker of problem {name} crashed on every case")
        failures = fmean(verdict.reports_failure or verdict.crashed for verdict in verdicts)
        return {"score": fmean(verdict.score for verdict in verdicts), "compiled": True, "checker_failures": failures}

    def _find_testlib(self, problem: ProblemFolder) -> Path | None:
        usual = [problem.judge.parent / "testlib.h", *(self._problems.parent / name for name in _TESTLIB_PLACES)]
        places = [self._testlib] if self._testlib else usual
        found = next((path for path in places if path.is_file()), None)
        if not found and b"testlib.h" in problem.judge.read_bytes():
            raise ValueError(
                f"{problem.judge} needs testlib.h, which is not at {' or '.join(map(str, places))}; set task.testlib"
            )
        return found


_problem = cache(ProblemFolder.read)


def _build(files: dict[str, bytes]) -> Outcome:
    return run(Program(["sh", "-c", _COMPILE], _BUILD, files))


def _checker(source: Path, testlib: Path | None) -> _Checker:
    """Compile a checker, or load it from the cache on disk that all processes and jobs share."""
    headers = {path.name: path.read_bytes() for path in sorted(source.parent.glob("*.h"))}
    files = headers | {"main.cpp": source.read_bytes()}
    library = {"testlib.h": testlib.read_bytes()} if testlib else {}
    digest = hashlib.sha256(
        repr((_COMPILE, os.uname().machine, os.confstr("CS_GNU_LIBC_VERSION"), files, library)).encode()
    ).digest()
    # As long as the word that it replaces, for the sake of fixed buffers.
    word = "".join(string.ascii_letters[byte % 52] for byte in digest[-5:]).encode()
    path = cache_folder("checkers") / digest[:16].hex()
    if not path.exists():
        built = _build({name: text.replace(b"Ratio", word) for name, text in (files | library).items()})
        if not built.succeeded:
            raise ValueError(
                f"{source} does not compile: {built.exceeded or built.stderr.decode(errors='replace')[:500]}"
            )
        draft = path.with_suffix(f".{os.uname().nodename}.{os.getpid()}")
        draft.write_bytes(built.stdout)
        draft.replace(path)
    return _Checker(path.read_bytes(), word)


def _contestant_limits(case: Case) -> Limits:
    """The contestant gets one process with one thread, so that the per-process limits bound the whole program."""
    return Limits(case.cpu_seconds, case.memory_bytes, processes=1, output_bytes=_OUTPUT_BYTES)


def _interactor_limits(case: Case) -> Limits:
    limits = _contestant_limits(case)
    return replace(
        limits, cpu_seconds=_INTERACTOR_FACTOR * case.cpu_seconds, memory_bytes=_INTERACTOR_FACTOR * case.memory_bytes
    )


def _contestant(binary: bytes, case: Case) -> Program:
    return Program(["./main"], _contestant_limits(case), {"main": binary}, deep_stack=True)


def _checker_program(checker: _Checker, case: Case, limits: Limits, output: bytes) -> Program:
    files = {"main": checker.binary, "in": case.input.read_bytes(), "out": output, "ans": case.answer.read_bytes()}
    # An interactor must live to give its verdict, even if it writes to a contestant that has already ended.
    return Program(["sh", "-c", "trap '' PIPE; exec ./main in out ans"], limits, files, deep_stack=True)


def _run_and_check(binary: bytes, checker: _Checker, case: Case) -> _Verdict:
    if not (contestant := run(_contestant(binary, case), case.input.read_bytes())).succeeded:
        return _Verdict(0)
    return checker.verdict(run(_checker_program(checker, case, _CHECK, contestant.stdout)))


def _interact(binary: bytes, checker: _Checker, case: Case) -> _Verdict:
    contestant, interactor = converse(
        _contestant(binary, case), _checker_program(checker, case, _interactor_limits(case), b"")
    )
    return checker.verdict(interactor) if contestant.succeeded else _Verdict(0)
