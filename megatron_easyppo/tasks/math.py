"""Mathematics, with and without a Python tool."""

import re

from megatron_easyppo.tasks.code.python import Python
from megatron_easyppo.tasks.interface import BuiltInTask, Chat, Observation, Problem, Turn
from megatron_easyppo.tasks.math_answers import is_correct, reference_text

_CALL = re.compile(r".*<python>(.*?)</python>", re.DOTALL)
# One that is cut off must begin a line, since a sentence may mention the tag.
_PROGRAMS = re.compile(r"<python>.*?</python>|^<python>.*", re.DOTALL | re.MULTILINE)


class Math(BuiltInTask):
    def start(self) -> str | None:
        if self.needs_answer:
            is_correct("1", "1")
        return None

    def prompt(self, problem: Problem) -> Chat:
        if self.needs_answer:
            reference_text(problem.answer)
        return problem.prompt

    def score(self, problem: Problem, turns: list[Turn]) -> float:
        return self._reward(is_correct(turns[-1].text, problem.answer))

    def reference(self, problem: Problem) -> str | None:
        try:
            return reference_text(problem.answer)
        except ValueError:  # a user's own reward takes any answer
            return None


class MathWithPython(Math):
    stop = ("</python>",)
    instruction = (
        "You may run Python: write a program between <python> and </python>, and what it prints comes back between "
        "<output> and </output>. Each program starts afresh. End with your final answer in \\boxed{}.\n\n"
    )

    def start(self) -> str:
        super().start()
        return Python(self._config).describe()

    def prompt(self, problem: Problem) -> Chat:
        return self._instructed(super().prompt(problem), "<python>")

    def program_seconds(self, problem: Problem) -> float:
        return Python(self._config).limits.wall_seconds

    def observe(self, problem: Problem, turns: list[Turn]) -> Observation | None:
        if not (call := _CALL.match(turns[-1].text)):
            return None
        return Observation(f"\n<output>\n{Python(self._config).output_of(call[1]).strip()}\n</output>\n")

    def score(self, problem: Problem, turns: list[Turn]) -> float:
        """A number in a program is no answer."""
        return super().score(problem, [Turn(_PROGRAMS.sub("", turns[-1].text))])
