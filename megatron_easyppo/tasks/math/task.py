"""Mathematics, with and without a Python tool."""

import re

from megatron_easyppo.data.conversation import Chat, Observation, Problem, Turn, mentions, with_instruction
from megatron_easyppo.tasks.code.python import Python
from megatron_easyppo.tasks.interface import BuiltInTask
from megatron_easyppo.tasks.math import dapo, extraction, references

_PROGRAM = re.compile(r"<python>.*?</python>", re.DOTALL)
_CUT_OFF_PROGRAM = re.compile(r"^<python>", re.MULTILINE)  # it must begin a line, since a sentence may mention the tag
_NUMBER_AND_LETTER = re.compile(r"-?[\d.,]+ [mgshlL]")
_ANSWER_LABEL = "Answer:"
_ASK_FOR_ANSWER_LINE = 'End with a line that holds only "Answer:" and your final answer.\n\n'
_ASK_FOR_BOX = "End with your final answer in \\boxed{}.\n\n"
_SENTENCE_WARNING = (
    "have a sentence as the answer, which a response matches only word for word; give the final answer alone"
)


class Math(BuiltInTask):
    @property
    def uses_dapo_rule(self) -> bool:
        return self.needs_answer and self._config.math_rule == "dapo"

    def start(self) -> str | None:
        if self.needs_answer and not self.uses_dapo_rule:
            _is_equivalent("x + 1", "1 + x")
        return None

    def prompt(self, problem: Problem) -> Chat:
        if self.uses_dapo_rule:
            dapo.reference_text(problem.answer)
            return with_instruction(problem.prompt, _ASK_FOR_ANSWER_LINE, unless=_ANSWER_LABEL)
        if self.needs_answer:
            references.reference_text(problem.answer)
        return problem.prompt

    def warnings(self, problem: Problem) -> list[str]:
        if not self.needs_answer:
            return []
        if self.uses_dapo_rule:
            return self._dapo_warnings(problem)
        reference = references.reference_text(problem.answer)
        if references.is_sentence(reference):
            return [f"{_SENTENCE_WARNING}, or mark it with \\boxed{{}}"]
        if _NUMBER_AND_LETTER.fullmatch(reference):
            return [
                'have an answer like "30 m", whose letter is read as a variable; if it is a unit, leave it out or '
                "write 30 \\text{ m}"
            ]
        return []

    def _dapo_warnings(self, problem: Problem) -> list[str]:
        reference = dapo.reference_text(problem.answer)
        found = [_SENTENCE_WARNING] if references.is_sentence(reference) else []
        if not mentions(problem.prompt, _ANSWER_LABEL):
            found.append(
                f'do not ask for "{_ANSWER_LABEL}", which task.math_rule=dapo needs, so an instruction is put before '
                "their prompts; with task.math_rule=equivalent they stay as they are"
            )
        if dapo.is_unusual_number(reference):
            found.append(
                "have a number in an unusual form as the answer, like 025 or 25.0, for which task.math_rule=dapo "
                "counts 25 as wrong; write such numbers plainly, or set task.math_rule=equivalent"
            )
        return found

    def score(self, problem: Problem, turns: list[Turn]) -> float:
        if self.uses_dapo_rule:
            return self._reward(dapo.is_correct(turns[-1].text, dapo.reference_text(problem.answer)))
        conclusion = extraction.after_reasoning(problem.rendered_prompt, [turn.text for turn in turns])
        answer = extraction.final_answer(conclusion)
        return self._reward(_is_equivalent(answer, references.reference_text(problem.answer)))

    def reference(self, problem: Problem) -> str | None:
        if self.uses_dapo_rule:
            return f"{_ANSWER_LABEL} {dapo.reference_text(problem.answer)}"
        try:
            reference = references.reference_text(problem.answer)
        except ValueError:  # a user's own reward takes any answer
            return None
        end_of_reasoning = "</think>\n\n" if extraction.opens_reasoning(problem.rendered_prompt) else ""
        return f"{end_of_reasoning}\\boxed{{{reference}}}"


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
        _, opening_tag, rest = turns[-1].text.rpartition("</python>")[0].rpartition("<python>")
        if not opening_tag:
            return None
        output = Python(self._config).output_of(rest.partition("</python>")[0])
        return Observation(f"\n<output>\n{output.strip()}\n</output>\n")

    def score(self, problem: Problem, turns: list[Turn]) -> float:
        """Judge the turns without their programs, so that a number in a program does not count as the answer."""
        return super().score(problem, [Turn(_without_programs(turn.text)) for turn in turns])


def _without_programs(text: str) -> str:
    # Searching past the last closing tag would read the rest of the text again for each opening tag.
    head, closing_tag, _ = text.rpartition("</python>")
    end = len(head + closing_tag)
    cut_off = _CUT_OFF_PROGRAM.search(text, end)
    return _PROGRAM.sub("", text[:end]) + text[end : cut_off.start() if cut_off else None]


def _is_equivalent(answer: str, reference: str) -> bool:
    # With SymPy the import takes a second, which only a process that scores should pay.
    from megatron_easyppo.tasks.math.equivalence import is_equivalent

    return is_equivalent(answer, reference)
