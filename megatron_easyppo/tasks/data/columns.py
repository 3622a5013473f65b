"""Problems from rows, with the columns recognised by the usual conventions."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from megatron_easyppo.config.sections import DataConfig
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.data.files import stem_of
from megatron_easyppo.tasks.data.formats import RowReader, where
from megatron_easyppo.tasks.interface import Chat, Problem

# In order of precedence. A dot reaches into a nested column.
PROMPT_KEYS = ("prompt", "question", "problem", "input", "messages")
ANSWER_KEYS = ("reward_model.ground_truth", "answer", "ground_truth", "label", "golden_answers", "solution")
_SOURCE_KEYS = ("data_source", "datasource")
_PROMPT_HINT = "prompt, or the one in data.prompt_key"
_ROLES = ("system", "user", "assistant", "tool")
# Where cells end in semicolons, commas are usually decimal points, and points may group thousands.
_LOCAL_NUMBER = re.compile(r"-?[\d. ]*\d,\d+|-?[1-9]\d{0,2}(\.\d{3})+")
_UNREAD_LIST = re.compile(r"""\s*\[\s*(\{\s*)?["'].*\]\s*$""", re.DOTALL)


def read_problems(path: Path, config: DataConfig, needs_answer: Callable[[str], bool]) -> Iterator[tuple[int, Problem]]:
    """Each with its line or row number. `needs_answer` is asked about a data source."""
    prompt_keys = [config.prompt_key] if config.prompt_key else PROMPT_KEYS
    rows = RowReader(path, config.max_row_megabytes, lambda cells: has_column(cells, prompt_keys), _PROMPT_HINT)
    for number, row in rows:
        try:
            source = _column(row, "source", config.source_key, _SOURCE_KEYS, required=False) or stem_of(path)
            source = source.strip() if isinstance(source, str) else source
            prompt = _chat(_column(row, "prompt", config.prompt_key, PROMPT_KEYS, required=True))
            answer = _column(row, "answer", config.answer_key, ANSWER_KEYS, required=needs_answer(str(source)))
            if rows.delimiter == ";" and isinstance(answer, str) and _LOCAL_NUMBER.fullmatch(answer.strip()):
                raise ValueError(
                    f"in a file with semicolons, the answer {answer!r} could be read in two ways; "
                    "save the file with commas or tabs between its cells, and with decimal points"
                )
            if rows.delimiter and any(isinstance(cell, str) and _UNREAD_LIST.match(cell) for cell in (prompt, answer)):
                raise ValueError("the prompt or the answer looks like a list, but is not JSON")
        except ValueError as error:
            raise UserError(f"{where(path, number)}: {error}") from None
        yield (
            number,
            Problem(prompt, answer, source, value_of(row, "extra_info") or value_of(row, "metadata") or {}, row),
        )


def has_column(header: list[str], keys: Sequence[str]) -> bool:
    return any(_folded(name) in (_folded(key), _folded(key.partition(".")[0])) for name in header for key in keys)


def value_of(row: dict[str, Any], key: str) -> Any:
    found = _find(row, [key])
    return found[1] if found else None


def _folded(name: Any) -> str:
    return str(name).strip().lower().replace(" ", "_")


def _find(row: dict[str, Any], keys: Sequence[str]) -> tuple[str, Any] | None:
    """The first key that the row has, and its value. An exact name comes before one in another letter case."""
    spellings = [(spell, {spell(name): value for name, value in row.items()}) for spell in (str, _folded)]
    for key, (spell, columns) in product(keys, spellings):
        outer, _, inner = spell(key).partition(".")
        holder, name = columns, spell(key)
        if inner and isinstance(columns.get(outer), dict):
            holder, name = {spell(name): value for name, value in columns[outer].items()}, inner
        if name in holder:
            return key, holder[name]
    return None


def _column(row: dict[str, Any], role: str, chosen: str | None, usual: Sequence[str], required: bool) -> Any:
    """An empty column is an error, not a reason to try the next."""
    keys = [chosen] if chosen else usual
    if found := _find(row, keys):
        key, value = found
        if required and (value is None or (isinstance(value, str) and not value.strip())):
            raise ValueError(f"the {role} column {key!r} is empty")
        return value
    if required or chosen:
        wrapped = [
            name for name, value in row.items() if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        unwrap = f", or if {wrapped[0]!r} holds the rows, save that list alone" if wrapped and role == "prompt" else ""
        raise ValueError(
            f"no {role} column: looked for {', '.join(keys)} and found {', '.join(row)}; set data.{role}_key{unwrap}"
        )
    return None


def _chat(prompt: Any) -> Chat:
    if isinstance(prompt, str):
        return prompt
    if not (isinstance(prompt, list) and prompt):
        raise ValueError("the prompt must be text, or a list of messages that each have a role and text content")
    messages = [_message(message) for message in prompt]
    if messages[-1]["role"] == "assistant":
        raise ValueError("the prompt ends with an assistant message, which would show the model an answer")
    return messages


def _message(message: Any) -> dict[str, Any]:
    role, content = (value_of(message, field) if isinstance(message, dict) else None for field in ("role", "content"))
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not (isinstance(role, str) and isinstance(content, str)):
        raise ValueError("each of the prompt's messages must have a role and text content")
    return message | {"role": role.lower() if role.lower() in _ROLES else role, "content": content}
