"""Python functions, judged by tests as HumanEval's are."""

import re
from pathlib import Path

from megatron_easyppo.data.conversation import Chat, Problem, Turn, question_of, with_question
from megatron_easyppo.data.lookup import value_of
from megatron_easyppo.tasks.code import harness
from megatron_easyppo.tasks.code.blocks import submitted_code
from megatron_easyppo.tasks.code.python import Python
from megatron_easyppo.tasks.code.sandbox import converse
from megatron_easyppo.tasks.interface import BuiltInTask

_INSTRUCTION = "Complete this Python function. Reply with all of it in one code block."


class HumanEval(BuiltInTask):
    needs_answer = False

    def start(self) -> str:
        return Python(self._config).describe()

    def prompt(self, problem: Problem) -> Chat:
        _tests_of(problem)
        if not (stub := _stub_of(problem)):
            return problem.prompt
        request = f"{_INSTRUCTION}\n\n```python\n{stub.strip()}\n```"
        return with_question(problem.prompt, request)

    def program_seconds(self, problem: Problem) -> float:
        return Python(self._config).limits.wall_seconds

    def score(self, problem: Problem, turns: list[Turn]) -> float:
        (tests, name), stub = _tests_of(problem), _stub_of(problem)
        definition = rf"(?m)^def\s+{name}\b"
        is_whole = re.search(definition, code := submitted_code(turns[-1].text, definition))
        # The stub runs first in any case, for its imports and helpers.
        solution = {"stub.py": stub, "main.py": code if is_whole else f"{stub}\n{code}"}
        python, shared = Python(self._config), {"harness.py": Path(harness.__file__).read_text()}
        tester, _ = converse(
            python.program(["harness.py", "test", name], shared | {"stub.py": stub, "main.py": tests}),
            python.program(["harness.py", "serve", name], shared | solution),
        )
        if tester.status == harness.BROKEN_TESTS:
            output = tester.stderr.decode(errors="replace").strip()[-300:]
            raise ValueError(f"the tests lack a module, or never called {name}: {output}")
        return self._reward(tester.succeeded)

    def reference(self, problem: Problem) -> str | None:
        solution = value_of(problem.columns, "canonical_solution")
        return solution if isinstance(solution, str) else None


def _tests_of(problem: Problem) -> tuple[str, str]:
    """The tests, and the name of the function that they test."""
    tests, name = value_of(problem.columns, "test"), value_of(problem.columns, "entry_point")
    if not (isinstance(tests, str) and isinstance(name, str) and name.strip().isidentifier()):
        raise ValueError(
            "the humaneval task needs Python tests under `test`, and a function's name under `entry_point`"
        )
    return tests, name.strip()


def _stub_of(problem: Problem) -> str:
    """The prompt, if it is the beginning of a program and not a request in words."""
    prompt, (_, name) = question_of(problem.prompt), _tests_of(problem)
    if not re.search(rf"^def\s+{name}\b", prompt, re.MULTILINE):
        return ""
    for stub in (prompt, f"{prompt.rstrip()}\n    pass\n"):
        try:
            compile(stub, "prompt", "exec")
            return stub
        except SyntaxError:
            continue
    return ""
