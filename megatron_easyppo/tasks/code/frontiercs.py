"""Frontier-CS's algorithmic problems: a C++ program earns the mean of its cases' partial scores."""

import re
from functools import cached_property
from pathlib import Path

from megatron_easyppo.data.conversation import Chat, Problem, Turn, with_instruction
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.code.blocks import submitted_code
from megatron_easyppo.tasks.code.http_judge import HttpJudge
from megatron_easyppo.tasks.code.local_judge import LocalJudge
from megatron_easyppo.tasks.interface import BuiltInTask

_UNPAIRED_FENCE = re.compile(r"\A```(cpp|c\+\+)?|```\Z")


class FrontierCS(BuiltInTask):
    instruction = "Solve this problem in C++17. Reply with the whole program in one ```cpp block.\n\n"
    idle_response = "int main() {}"

    @cached_property
    def _judge(self) -> HttpJudge | LocalJudge:
        config = self._config
        if config.judge_url:
            return HttpJudge(config.judge_url, config.calls_at_once)
        if not config.problems_dir:
            raise UserError("set task.problems_dir to the folder of the problems, or task.judge_url to a judge server")
        return LocalJudge(Path(config.problems_dir), Path(config.testlib) if config.testlib else None)

    def start(self) -> str | None:
        return self._judge.describe() if self.needs_answer else None

    def prompt(self, problem: Problem) -> Chat:
        if self.needs_answer:
            self._judge.require(_name_of(problem))
        return with_instruction(problem.prompt, self.instruction, unless="```cpp")

    def program_seconds(self, problem: Problem) -> float:
        return self._judge.longest_seconds(_name_of(problem)) if self.needs_answer else 0

    def score(self, problem: Problem, turns: list[Turn]) -> dict[str, float]:
        program = _UNPAIRED_FENCE.sub("", submitted_code(turns[-1].text).strip())
        result = self._judge.judge(_name_of(problem), program)
        return result | {"score": self._reward(result["score"])}


def _name_of(problem: Problem) -> str:
    if isinstance(problem.answer, bool) or not isinstance(problem.answer, str | int):
        raise ValueError(
            f"the frontiercs task needs the name of a problem's folder as the answer, not {problem.answer!r}"
        )
    return str(problem.answer).strip()
