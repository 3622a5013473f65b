"""`data.prompt_template` builds a prompt from several columns. It avoids `str.format`, which would misread LaTeX."""

import re
from string import ascii_uppercase
from typing import Any

from megatron_easyppo.data.conversation import Chat, question_of, with_question
from megatron_easyppo.data.lookup import Column, find
from megatron_easyppo.data.messages import holds_messages, read_chat
from megatron_easyppo.data.values import is_empty, parsed
from megatron_easyppo.errors import UserError

_LETTERED = ":lettered"
_NAME = r"""(?=[^{}]*[^\W\d])[^{}"\\,\n]+"""  # it has a letter, unlike {2}, and is no JSON or set
_AFTER_N = "e|eq|eg|u|i|abla|ot|otin|mid|leq|geq|ewline|oindent"  # the LaTeX commands that begin with an n
_PART = re.compile(
    rf"""
    (?P<line_break> \\n (?! (?:{_AFTER_N}) (?![a-zA-Z]) ) )   # as a shell passes it on, but not \neq
    | (?P<tab> \\t (?![a-z]) )
    | \\[a-zA-Z]+ (?: \{{\}} | (?: \{{ [^{{}}]+ \}} )+ )      # a LaTeX command with its arguments
    | \{{\{{\{{ (?P<braced_column> {_NAME} ) \}}\}}\}}
    | \{{ (?P<escaped> \{{ [^{{}}]* \}} ) \}}
    | \{{ (?P<column> {_NAME} ) \}}
    """,
    re.VERBOSE,
)


class PromptTemplate:
    def __init__(self, template: str) -> None:
        self._template = template
        self._fields = [field for part in _PART.finditer(template) if (field := _field_of(part))]
        self.keys = [_key_of(field) for field in self._fields]
        if not self.keys:
            raise UserError(
                f"data.prompt_template ({template!r}) names no column, so every row would have the same prompt; "
                'write a column\'s name in single braces, as in "{Body} {Question}"'
            )

    def columns(self, row: dict[str, Any]) -> list[Column]:
        """The row's column for each pair of braces."""
        columns = []
        for key in self.keys:
            if not (column := find(row, [key])):
                raise ValueError(
                    f"data.prompt_template names the column {key!r}, but the row has {', '.join(row)}; "
                    f"for the text {{{key}}} itself, write {{{{{key}}}}}"
                )
            columns.append(column)
        return columns

    def fill(self, columns: list[Column]) -> Chat:
        """Build the prompt. A column of messages fills in its last user message, and its other messages are kept."""
        if all(is_empty(column.value) for column in columns):
            raise ValueError("every column in data.prompt_template is empty")
        chats = {column.name: read_chat(column.value) for column in columns if holds_messages(column.value)}
        if len(chats) > 1:
            raise ValueError(f"data.prompt_template can take only one column of messages, not {', '.join(chats)}")
        texts = {
            field: question_of(chats[column.name]) if column.name in chats else _text_of(column, field)
            for field, column in zip(self._fields, columns, strict=True)
        }

        def filled(part: re.Match[str]) -> str:
            if field := _field_of(part):
                return f"{{{texts[field]}}}" if part["braced_column"] else texts[field]
            return "\n" if part["line_break"] else "\t" if part["tab"] else part["escaped"] or part[0]

        question = _PART.sub(filled, self._template)
        if not all(texts.values()):  # or the separator beside an empty column would begin or end the prompt
            question = question.strip()
        return with_question(next(iter(chats.values()), ""), question)


def _field_of(part: re.Match[str]) -> str | None:
    return part["column"] or part["braced_column"]


def _key_of(field: str) -> str:
    """The column name in a field of the template. `options[0]` is another way to write `options.0`."""
    return re.sub(r"\['?([^\[\]']+)'?\]", r".\1", field.strip().removesuffix(_LETTERED))


def _text_of(column: Column, field: str) -> str:
    """A column's value as text: a line for each item of a list, and a labelled line for each item of an object."""
    is_lettered = field.strip().endswith(_LETTERED)
    value = parsed(column.value) if is_lettered else column.value
    if is_empty(value):
        return ""
    if is_lettered and isinstance(value, list):
        if len(value) > len(ascii_uppercase):
            raise ValueError(f"the column {column.name!r} has more options than there are letters")
        value = dict(zip(ascii_uppercase, value, strict=False))
    if isinstance(value, dict):
        return "\n".join(f"{label}. {_line(item, column, label)}" for label, item in value.items() if item is not None)
    if is_lettered:
        raise ValueError(f"data.prompt_template uses {_LETTERED} on the column {column.name!r}, which is not a list")
    items = value if isinstance(value, list) else [value]
    return "\n".join(_line(item, column, index) for index, item in enumerate(items) if item is not None)


def _line(item: Any, column: Column, label: Any) -> str:
    if isinstance(item, dict | list | tuple | bytes):
        raise ValueError(
            f"the column {column.name!r} holds more than text; in data.prompt_template, name a part of it, "
            f"as in {{{column.name}.{label}}}"
        )
    return str(item)
