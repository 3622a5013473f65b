"""Turning the rows of a data file into problems. Columns are recognised by their usual names."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_easyppo.config.sections import DataConfig
from megatron_easyppo.data.conversation import Chat, Problem, as_messages, question_of
from megatron_easyppo.data.files import stem_of, suffix_of
from megatron_easyppo.data.formats import RowReader, where
from megatron_easyppo.data.lookup import Column, find, folded, value_of
from megatron_easyppo.data.messages import holds_messages, read_chat, read_objects, with_system_message
from megatron_easyppo.data.prompt_template import PromptTemplate
from megatron_easyppo.data.unseen import TEXT_ONLY, media_column
from megatron_easyppo.data.values import is_empty, without_nulls
from megatron_easyppo.errors import UserError

# In order of precedence. A dot reaches into a nested column.
PROMPT_KEYS = ("prompt", "question", "problem", "input", "messages", "conversations", "conversation", "instruction")
ANSWER_KEYS = (
    "reward_model.ground_truth", "answer", "ground_truth", "label", "golden_answers", "solution",
    "reward_spec.ground_truth",
)  # fmt: skip
_SOURCE_KEYS = ("data_source", "datasource")
_SYSTEM_KEYS = ("system", "system_prompt", "system_message", "system_instruction", "sys_prompt")
_TOOLS_KEYS = ("tools", "functions")
# Where cells end in semicolons, commas are usually decimal points, and points may group thousands.
_LOCAL_NUMBER = re.compile(r"[-\u2212]?[\d.\s']*\d,\d+|-?[1-9]\d{0,2}(\.\d{3})+")
_TOTAL = re.compile(r"\s*((grand |sub ?)?totals?|sum|average):?\s*", re.IGNORECASE)
_PICTURE = re.compile(r"<image[ _]?\d*>|<img |!\[[^\[\]]*\]\([^()\s]+\)")  # a placeholder, HTML or Markdown
_UNREAD_LIST = re.compile(r"""\s*\[\s*(\{\s*)?["'].*\]\s*$""", re.DOTALL)


@dataclass(frozen=True)
class ReadRow:
    number: int  # the line number, or the row number in a format that has no lines
    problem: Problem
    unused_columns: dict[str, Any]  # empty if data.prompt_template has chosen the columns
    warnings: list[str]  # each is worded to follow "3 of 10 rows"


def read_problems(path: Path, config: DataConfig, needs_answer: Callable[[str], bool]) -> Iterator[tuple[int, Problem]]:
    """Yield the file's problems, each with its line or row number."""
    return ((row.number, row.problem) for row in ProblemReader(path, config, needs_answer))


class ProblemReader:
    """Reads the problems of one file. `needs_answer` tells whether the rows of a data source must have an answer."""

    def __init__(self, path: Path, config: DataConfig, needs_answer: Callable[[str], bool]) -> None:
        if config.prompt_template and config.prompt_key:
            raise UserError("data.prompt_template and data.prompt_key both say where the prompt is; set only one")
        self._path, self._config, self._needs_answer = path, config, needs_answer
        self._stem, self._ignored = stem_of(path), set(map(folded, config.ignore_columns))
        # Parquet gives each object of a column every field that any of them has, as null.
        self._adds_nulls = suffix_of(path) == ".parquet"
        self._template = PromptTemplate(config.prompt_template) if config.prompt_template else None
        keys: Sequence[str] = [config.prompt_key] if config.prompt_key else PROMPT_KEYS
        wanted = "a column such as prompt; if yours has another name, set data.prompt_key to that name"
        if self._template:
            keys = self._template.keys
            wanted = f"the column {keys[0]}, which data.prompt_template names"
        self._rows = RowReader(path, config.max_row_megabytes, keys, wanted)

    def __iter__(self) -> Iterator[ReadRow]:
        for number, row in self._rows:
            try:
                read = self._read(number, row)
            except ValueError as error:
                raise UserError(f"{where(self._path, number)}: {error}") from None
            yield read

    def _read(self, number: int, row: dict[str, Any]) -> ReadRow:
        config = self._config
        source_column = _column(row, "source", config.source_key, _SOURCE_KEYS, required=False)
        source = source_column.value if source_column and not is_empty(source_column.value) else self._stem
        source = source.strip() if isinstance(source, str) else source

        prompt, prompt_columns = self._prompt(row)
        answer_column = _column(row, "answer", config.answer_key, ANSWER_KEYS, self._needs_answer(str(source)))
        answer = answer_column.value if answer_column else None
        if answer_column:
            _require_hidden_answer(answer_column, prompt_columns)
        if self._rows.delimiter:
            self._require_clear_cells(prompt_columns, answer)

        used = {column.name for column in (*prompt_columns, answer_column, source_column) if column}
        unused = {name: value for name, value in row.items() if name not in used and folded(name) not in self._ignored}
        warnings = self._review_prompt(prompt, prompt_columns, unused)
        if _names_unlabelled_option(answer, prompt, prompt_columns):
            warnings.append(
                "have a letter as the answer, but show their options without letters; "
                "in data.prompt_template, write the list as in {options:lettered}"
            )
        if (system := find(unused, _SYSTEM_KEYS)) and not is_empty(system.value):
            if not isinstance(system.value, str):
                raise ValueError(
                    f"the column {system.name!r} must hold the text of a system message; if it is something else, "
                    "name it in data.prompt_template or data.ignore_columns"
                )
            prompt = with_system_message(prompt, unused.pop(system.name))
        tools = read_objects(unused.pop(column.name)) if (column := find(unused, _TOOLS_KEYS)) else []
        if column and tools is None:
            warnings.append(
                f"have no JSON schemas under {column.name!r}, so these tools are left out; "
                "to show them as text, name the column in data.prompt_template"
            )
        if self._adds_nulls:
            prompt, tools = _without_null_arguments(prompt), without_nulls(tools)

        extra_info = value_of(row, "extra_info") or value_of(row, "metadata") or {}
        problem = Problem(prompt, answer, source, extra_info, row, tools=tools or [])
        return ReadRow(number, problem, {} if self._template else unused, warnings)

    def _prompt(self, row: dict[str, Any]) -> tuple[Chat, list[Column]]:
        """The prompt, and the columns that it was made from."""
        if self._template:
            columns = self._template.columns(row)
            return self._template.fill(columns), columns
        if not self._config.prompt_key and (columns := _instruction_and_input(row)):
            return read_chat("\n\n".join(str(column.value) for column in columns)), columns
        column = _column(row, "prompt", self._config.prompt_key, PROMPT_KEYS, required=True)
        assert column
        return read_chat(column.value), [column]

    def _review_prompt(self, prompt: Chat, columns: list[Column], unused: dict[str, Any]) -> list[str]:
        """The warnings about a row's prompt.

        A row with an image, audio or video is refused, unless data.prompt_template chooses the columns to show.
        """
        media = media_column(unused)
        if media and not self._template:
            raise ValueError(
                f"the column {media!r} holds an image, audio or video, but {TEXT_ONLY}; remove such rows, or if the "
                "question is whole without it, name the columns to show in data.prompt_template"
            )
        warnings = [
            f"have nothing under {column.name!r}, so its place in data.prompt_template stays blank"
            for column in columns
            if is_empty(column.value)
        ]
        if media:
            warnings.append(f"have an image, audio or video under {media!r}, which is left out, as {TEXT_ONLY}")
        elif any(_PICTURE.search(message["content"]) for message in as_messages(prompt)):
            warnings.append(f"refer to an image in their prompts, where the model will see no picture, as {TEXT_ONLY}")
        return list(dict.fromkeys(warnings))

    def _require_clear_cells(self, prompt_columns: list[Column], answer: Any) -> None:
        if self._rows.delimiter == ";" and isinstance(answer, str) and _LOCAL_NUMBER.fullmatch(answer.strip()):
            raise ValueError(
                f"in a file with semicolons, the answer {answer!r} could be read in two ways; "
                "save the file with commas or tabs between its cells, and with decimal points"
            )
        if not self._template and _TOTAL.fullmatch(str(prompt_columns[0].value)):
            raise ValueError(f"{prompt_columns[0].value!r} looks like a spreadsheet's row of totals; remove it")
        cells = [answer, *(column.value for column in prompt_columns)]
        if any(isinstance(cell, str) and _UNREAD_LIST.match(cell) for cell in cells):
            raise ValueError("the prompt or the answer looks like a list, but is not JSON")


def _column(row: dict[str, Any], role: str, chosen: str | None, usual: Sequence[str], required: bool) -> Column | None:
    """The column that the user has `chosen`, or else the first of the `usual` ones that the row has.

    If a required column is empty, that is an error, and the next name is not tried.
    """
    keys = [chosen] if chosen else usual
    if found := find(row, keys):
        if required and (found.value is None or (isinstance(found.value, str) and not found.value.strip())):
            raise ValueError(f"the {role} column {found.name!r} is empty")
        return found
    if required or chosen:
        wrapped = [
            name for name, value in row.items() if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        unwrap = f", or if {wrapped[0]!r} holds the rows, save that list alone" if wrapped and role == "prompt" else ""
        raise ValueError(
            f"the row has no {role} column: looked for {', '.join(keys)} and found {', '.join(row)}; "
            f"set data.{role}_key{unwrap}"
        )
    return None


def _instruction_and_input(row: dict[str, Any]) -> list[Column]:
    """The prompt's columns in Alpaca's layout, where `input` may be empty. Any other layout gives an empty list."""
    instruction = find(row, ["instruction"])
    if not (instruction and isinstance(instruction.value, str)) or is_empty(instruction.value):
        return []
    given = find(row, PROMPT_KEYS)
    if not given or folded(given.name) != "input" or holds_messages(given.value):
        return []
    if is_empty(given.value):
        return [instruction]
    return [given] if instruction.value.strip() in str(given.value) else [instruction, given]


def _require_hidden_answer(answer: Column, prompt_columns: list[Column]) -> None:
    for column in prompt_columns:
        if f"{answer.name}.".startswith(f"{column.name}.") or column.name.startswith(f"{answer.name}."):
            raise ValueError(
                f"the prompt would show the answer, as both come from the column {column.name!r}; "
                "change data.prompt_template, data.prompt_key or data.answer_key"
            )


def _names_unlabelled_option(answer: Any, prompt: Chat, prompt_columns: list[Column]) -> bool:
    if not (isinstance(answer, str) and len(answer) == 1 and answer.isupper()):
        return False
    has_list = any(isinstance(column.value, list) and not holds_messages(column.value) for column in prompt_columns)
    return has_list and not re.search(rf"(?m)^\W*{answer}(\W*$|[.):\]])", question_of(prompt))


def _without_null_arguments(prompt: Chat) -> Chat:
    if not any(message.get("tool_calls") for message in as_messages(prompt)):
        return prompt
    return without_nulls(prompt)
