"""Mathematics, with and without a Python tool."""

import re

from megatron_easyppo.tasks import math_answers, math_dapo
from megatron_easyppo.tasks.code.python import Python
from megatron_easyppo.tasks.interface import BuiltInTask, Chat, Observation, Problem, Turn, mentions, with_instruction

_CALL = re.compile(r".*<python>(.*?)</python>", re.DOTALL)
# One that is cut off must begin a line, since a sentence may mention the tag.
_PROGRAMS = re.compile(r"<python>.*?</python>|^<python>.*", re.DOTALL | re.MULTILINE)
_ANSWER_LABEL = "Answer:"
_ASK_FOR_ANSWER_LINE = 'End with a line that holds only "Answer:" and your final answer.\n\n'
_ASK_FOR_BOX = "End with your final answer in \\boxed{}.\n\n"


class Math(BuiltInTask):
    @property
    def uses_dapo_rule(self) -> bool:
        return self.needs_answer and self._config.math_rule == "dapo"

    def start(self) -> str | None:
        if self.needs_answer and not self.uses_dapo_rule:
            math_answers.is_correct("1", "1")
        return None

    def prompt(self, problem: Problem) -> Chat:
        if self.uses_dapo_rule:
            math_dapo.reference_text(problem.answer)
            return with_instruction(problem.prompt, _ASK_FOR_ANSWER_LINE, unless=_ANSWER_LABEL)
        if self.needs_answer:
            math_answers.reference_text(problem.answer)
        return problem.prompt

    def warnings(self, problem: Problem) -> list[str]:
        if not self.uses_dapo_rule:
            return []
        found = []
        if not mentions(problem.prompt, _ANSWER_LABEL):
            found.append(
                f'do not ask for "{_ANSWER_LABEL}", which task.math_rule=dapo needs, so an instruction is put before '
                "their prompts; with task.math_rule=equivalent they stay as they are"
            )
        if math_dapo.is_unusual_number(math_dapo.reference_text(problem.answer)):
            found.append(
                "have a number in an unusual form as the answer, like 025 or 25.0, for which task.math_rule=dapo "
                "counts 25 as wrong; write such numbers plainly, or set task.math_rule=equivalent"
            )
        return found

    def score(self, problem: Problem, turns: list[Turn]) -> float:
        if self.uses_dapo_rule:
            return self._reward(math_dapo.is_correct(turns[-1].text, math_dapo.reference_text(problem.answer)))
        return self._reward(math_answers.is_correct(turns[-1].text, problem.answer))

    def reference(self, problem: Problem) -> str | None:
        if self.uses_dapo_rule:
            return f"{_ANSWER_LABEL} {math_dapo.reference_text(problem.answer)}"
        try:
            return math_answers.reference_text(problem.answer)
        except ValueError:  # a user's own reward takes any answer
            return None


class MathWithPython(Math):
    stop = ("</python>",)
    instruction = (
        "You may run Python: write a program between <python> and </python>, and what it prints comes back between "
        "<output> and </output>. Each program starts afresh."
    )

    def start(self) -> str:
        super().start()
        return Python(self._config).describe()

    def prompt(self, problem: Problem) -> Chat:
        ending = "\n\n" if self.uses_dapo_rule else f" {_ASK_FOR_BOX}"
        return with_instruction(super().prompt(problem), self.instruction + ending, unless="<python>")

    def program_seconds(self, problem: Problem) -> float:
        return Python(self._config).limits.wall_seconds

    def observe(self, problem: Problem, turns: list[Turn]) -> Observation | None:
        if not (call := _CALL.match(turns[-1].text)):
            return None
        return Observation(f"\n<output>\n{Python(self._config).output_of(call[1]).strip()}\n</output>\n")

    def score(self, problem: Problem, turns: list[Turn]) -> float:
        """A number in a program is no answer."""
        return super().score(problem, [Turn(_PROGRAMS.sub("", turns[-1].text))])
