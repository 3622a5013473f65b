"""A run's data files as its tasks present them to the model."""

import hashlib
import json
import logging
import pickle
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from megatron_easyppo.config import Config
from megatron_easyppo.data.chat import ChatFormat
from megatron_easyppo.data.chat_review import ChatReview
from megatron_easyppo.data.columns import ProblemReader, ReadRow
from megatron_easyppo.data.conversation import Problem
from megatron_easyppo.data.files import named_files
from megatron_easyppo.data.formats import where
from megatron_easyppo.data.mix import Mix
from megatron_easyppo.data.prompts import Prompt, PromptFile
from megatron_easyppo.data.replies import NO_TOOL_CALLS, ReplyParser
from megatron_easyppo.data.unseen import unseen_text_columns
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.catalog import Tasks, is_agent
from megatron_easyppo.tasks.interface import BuiltInTask
from megatron_easyppo.tasks.tool_protocols import review_tool_protocol

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 2**22
_MAX_NAMED_COLUMNS = 12
# No token is anywhere near this long, so a longer prompt is left out without the cost of tokenising it.
_CHARACTERS_PER_TOKEN = 256


class Prompts:
    """A run's training and evaluation prompts, read and checked once."""

    def __init__(
        self,
        config: Config,
        tokenizer: PreTrainedTokenizerBase,
        vocab_size: int,
        context_tokens: int,
        *,
        with_eval: bool = True,
    ) -> None:
        self._config, self._vocab_size = config, vocab_size
        self.tasks = Tasks(config.task)
        self.format = ChatFormat(tokenizer, config.data.apply_chat_template, config.data.template_args)
        self._chat_review = ChatReview(self.format)
        self._require_visible_stop_strings()
        if config.task.tools and not ReplyParser(self.format).reads_tool_calls:
            raise UserError(f"the tools task needs another model.path, as {NO_TOOL_CALLS}")
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 (it stays open as long as the prompts last)
        read = cache(self._read_file)
        try:
            self.train = {name: read(name, path) for name, path in named_files(config.data.train).items()}
            evaluated = named_files(config.data.eval) if with_eval else {}
            self.eval = {name: read(name, path) for name, path in evaluated.items()}
            self._spool.flush()
        except OSError as error:
            raise UserError(
                f"the prompts cannot be kept in {tempfile.gettempdir()}: {error}; set TMPDIR to another folder"
            ) from None
        self.mix = Mix(self.train, config.data.weights if self.train else {}, config.run.seed)

        files = [*self.train.values(), *self.eval.values()]
        self.tasks.review_sources({source for file in files for source in file.sources})
        self._require_room(max(max(file.lengths) for file in files), context_tokens)

    def training_slice(self, position: int, count: int) -> list[Prompt]:
        return self.mix.prompts(position, count)

    def training_summary(self) -> dict[str, Any]:
        """The number of training prompts, and hashes of the prompts and of the answers.

        The hashes do not depend on the files' names, nor on the chat template, which may write the date.
        """
        prompts, answers = hashlib.sha256(), hashlib.sha256()
        for prompt in (prompt for file in self.train.values() for prompt in file):
            prompts.update(json.dumps(prompt.problem.prompt, sort_keys=True, default=str).encode())
            if prompt.problem.tools:
                prompts.update(json.dumps(prompt.problem.tools, sort_keys=True, default=str).encode())
            answers.update(json.dumps(prompt.problem.answer, sort_keys=True, default=str).encode() + b",")
        count = sum(map(len, self.train.values()))
        return {"count": count, "prompts": prompts.hexdigest()[:16], "answers": answers.hexdigest()[:16]}

    def _require_room(self, longest: int, positions: int) -> None:
        task, response = self._config.task, self._config.rollout.max_response_tokens
        if not (window := task.max_context_tokens):
            if longest + response > positions:
                raise UserError(
                    f"the longest prompt ({longest} tokens) and rollout.max_response_tokens ({response}) exceed the "
                    f"model's max_position_embeddings ({positions})"
                    + ("; task.max_context_tokens lets an episode outgrow the context" if task.may_take_turns else "")
                )
            return
        if window > positions:
            raise UserError(
                f"task.max_context_tokens exceeds the model's max_position_embeddings ({window} > {positions})"
            )
        if all(map(is_agent, self.tasks.by_name.values())):  # they manage their own contexts
            return
        # The context must hold what a compaction keeps, one more turn, and what the next compaction needs.
        turns, observations, request = 2, 1, 0
        if task.compaction == "summary":
            turns, observations, request = 3, 2, len(self.format.encode_prompts([task.summary_request])[0])
        needed = longest + turns * (task.max_turn_tokens or 0) + observations * task.max_observation_tokens + request
        if needed > window:
            raise UserError(
                f"task.max_context_tokens is {window}, but task.compaction={task.compaction} needs {needed}: "
                f"the longest prompt ({longest} tokens), {turns} x task.max_turn_tokens, "
                f"{observations} x task.max_observation_tokens{', and task.summary_request' if request else ''}"
            )

    def _require_visible_stop_strings(self) -> None:
        for stop in (stop for task in self.tasks.by_name.values() for stop in task.stop):
            if stop.strip() not in self.format.decode(self.format.encode_prompts([stop])[0]):
                raise UserError(
                    f"the task's stop string {stop!r} would never show in a turn's text, which leaves out "
                    f"{', '.join(self.format.hidden_tokens)} and whatever the tokenizer cannot spell"
                )

    def _read_file(self, name: str, path: Path) -> PromptFile:
        limit, file = self._config.data.max_prompt_tokens, PromptFile(path, self._spool)
        for rows in self._rendered(file):
            encoded = self.format.encode_prompts([text for _, text, *_ in rows])
            for (number, _, problem, source), tokens in zip(rows, encoded, strict=True):
                if not tokens or max(tokens) >= self._vocab_size:
                    beyond = f"holds token {max(tokens, default=0)}, but the model has only {self._vocab_size} tokens"
                    raise UserError(f"{where(path, number)}: the prompt {beyond if tokens else 'has no tokens'}")
                if len(tokens) > limit:
                    file.overlong += 1
                else:
                    file.append(f"{name}:{number}", tokens, problem, source)
        too_long, overlong = f"longer than data.max_prompt_tokens ({limit})", file.overlong
        if not file:
            raise UserError(f"{path}: all {overlong} prompts are {too_long}" if overlong else f"{path} has no rows")
        if overlong:
            log.warning("%s: left out %d of %d prompts, %s", path, overlong, overlong + len(file), too_long)
        if file.unseen_columns:
            file.warnings[_unseen_text_warning(list(file.unseen_columns))] = file.rows_with_unseen_text
        for warning, count in file.warnings.items():
            log.warning("%s: %d of %d rows %s", path, count, overlong + len(file), warning)
        return file

    def _rendered(self, file: PromptFile) -> Iterator[list[tuple[int, str, bytes, str]]]:
        """Yield batches of (row number, rendered prompt, pickled problem, data source) for the tokenizer's threads."""
        rows: list[tuple[int, str, bytes, str]] = []
        size = 0
        for row in ProblemReader(file.path, self._config.data, self.tasks.needs_answer):
            number = row.number
            try:
                problem = self._render_and_review(row, file)
            except Exception as error:  # a chat template or a user's task can raise anything
                reason = error if isinstance(error, ValueError | UserError) else f"{type(error).__name__}: {error}"
                raise UserError(f"{where(file.path, number)}: {reason}") from None
            file.sources[str(problem.data_source)] += 1
            if len(text := problem.rendered_prompt) > _CHARACTERS_PER_TOKEN * self._config.data.max_prompt_tokens:
                file.overlong += 1
                continue
            rows.append((number, text, pickle.dumps(problem), str(problem.data_source)))
            size += len(rows[-1][2])
            if len(rows) == _ROWS_AT_ONCE or size > _BYTES_AT_ONCE:
                yield rows
                rows, size = [], 0
        if rows:
            yield rows

    def _render_and_review(self, row: ReadRow, file: PromptFile) -> Problem:
        """The problem, with the text that the model is shown. The row's warnings are counted in `file`."""
        problem = row.problem
        task = self.tasks.of(problem.data_source)
        shown = task.prompt(problem)
        if isinstance(task, BuiltInTask):
            problem = replace(problem, tools=task.tool_schemas(problem))
        warnings = [
            *row.warnings,
            *self.tasks.warnings(problem),
            *review_tool_protocol(task, problem, shown),
            *self._chat_review.review(problem, shown),
        ]
        for warning in warnings:
            file.warnings[warning] += 1
        if unseen := unseen_text_columns(row.unused_columns, problem.prompt, shown, problem.answer):
            file.unseen_columns |= dict.fromkeys(unseen)
            file.rows_with_unseen_text += 1
        return replace(problem, rendered_prompt=self.format.render(shown, problem.tools))


def _unseen_text_warning(columns: list[str]) -> str:
    return (
        f"have text that the model will not see, under {', '.join(map(repr, columns[:_MAX_NAMED_COLUMNS]))}. "
        'If it is part of the question, join the columns with data.prompt_template, as in "{context} {question}". '
        "If it is not, name it in data.ignore_columns"
    )
