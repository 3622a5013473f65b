"""Question answering with a search tool, by Search-R1's protocol."""

import re
import string
import unicodedata
from functools import cached_property
from typing import Any

from megatron_easyppo.data.conversation import Chat, Observation, Problem, Turn, with_instruction
from megatron_easyppo.data.values import parsed
from megatron_easyppo.tasks.interface import BuiltInTask
from megatron_easyppo.tasks.retrievers import Index, RetrievalServer, listing, open_retriever

_ACTION = re.compile(r"<(search|answer)>((?:(?!<(?:search|answer)>).)*?)</\1>", re.DOTALL)
_TAG = re.compile(r"<(/?(?:think|search|information|answer))>")
_REMINDER = (
    "\nThat was neither a search nor an answer. A query goes between <search> and </search>, "
    "and the final answer between <answer> and </answer>. I will try again.\n"
)


class Search(BuiltInTask):
    stop = ("</search>", "</answer>")
    instruction = (
        "Think between <think> and </think>. To look something up, write <search> a query </search>; passages come "
        "back between <information> and </information>, and you may search again. When you know the answer, give it "
        "in a few words, as in <answer> Lisbon </answer>.\n\nQuestion: "
    )

    @cached_property
    def _retriever(self) -> Index | RetrievalServer:
        return open_retriever(self._config)

    def start(self) -> str:
        return self._retriever.describe()

    def prompt(self, problem: Problem) -> Chat:
        if self.needs_answer:
            _gold_answers(problem.answer)
        return with_instruction(problem.prompt, self.instruction, unless="<search>")

    def observe(self, problem: Problem, turns: list[Turn]) -> Observation | None:
        if not (action := _ACTION.search(turns[-1].text)):
            return Observation(_REMINDER)
        if action[1] == "answer":
            return None
        query = action[2].strip()
        return self.observe_queries([query])[0] if query else _information([])

    def server_query(self, turn: Turn) -> str | None:
        action = _ACTION.search(turn.text)
        is_for_server = self._config.retriever_url and type(self).observe is Search.observe  # or a subclass replies
        return action[2].strip() if is_for_server and action and action[1] == "search" else None

    def observe_queries(self, queries: list[str]) -> list[Observation]:
        return [_information(passages) for passages in self._retriever.search(queries, self._config.top_k)]

    def score(self, problem: Problem, turns: list[Turn]) -> dict[str, float]:
        actions = [_ACTION.search(turn.text) for turn in turns]
        answer = actions[-1][2] if actions[-1] and actions[-1][1] == "answer" else None
        given = _normalised(answer or "")
        return {
            "score": self._reward(bool(given) and given in map(_normalised, _gold_answers(problem.answer))),
            "answered": answer is not None,
            "searches": sum(action[1] == "search" for action in actions[:-1] if action),
        }

    def reference(self, problem: Problem) -> str | None:
        return f"<answer> {_gold_answers(problem.answer)[0]} </answer>" if self.needs_answer else None


def _information(passages: list[str]) -> Observation:
    # No passage may close the element, or look to the model like a step of its own.
    return Observation(f"\n\n<information>{_TAG.sub(r'[\1]', listing(passages)).strip()}</information>\n\n")


def _gold_answers(answer: Any) -> list[str]:
    answer = parsed(answer)
    listed = answer.get("target") if isinstance(answer, dict) else answer
    answers = listed if isinstance(listed, list) else [listed]
    if not answers or not all(isinstance(each, str | int | float) and each == each for each in answers):
        raise ValueError(
            f"the search task needs text, a list of texts or {{target: [...]}} as the answer, not {answer!r}"
        )
    texts = list(map(str, answers))
    # A spreadsheet turns the year 1999 into 1999.0, which would be normalised to 19990.
    return texts + [text.removesuffix(".0") for text in texts if re.fullmatch(r"\d+\.0", text)]


def _normalised(text: str) -> str:
    text = unicodedata.normalize("NFC", text)
    words = text.lower().translate(str.maketrans("", "", string.punctuation))
    # An answer such as "The The" would otherwise equal an empty one.
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", words).split() or words.split() or text.split())
