"""The rows of a `.json` file: an array of objects, one object after another, or a table as pandas writes it."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import IO, Any

import ijson

from megatron_easyppo.data.lookup import find, has_column
from megatron_easyppo.data.values import LONE_SURROGATE, MAX_DEPTH, TOO_DEEP

_PIECE_CHARACTERS = 2**16
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_UP_TO_A_DELIMITER = re.compile(rf'(?:(?:[^",\[\]{{}}]++|{_STRING})*+[,\[\]{{}}])*+', re.DOTALL)
_STRING_OR_CONSTANT = re.compile(f"{_STRING}|NaN|Infinity", re.DOTALL)
_CONSTANTS = {"NaN": "null", "Infinity": "1e999"}
_LONE_HIGH_SURROGATE = re.compile(r"(\\\\)|\\ud[89ab]\w\w(?!\\ud[c-f])", re.IGNORECASE)
_DEPTH_CHANGE = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


class RowTooLarge(ValueError):
    pass


def json_rows(file: IO[str], max_characters: int, keys: Sequence[str]) -> Iterator[Any]:
    """Yield the file's rows. A row has one of the columns in `keys`, which tells a table's rows from its columns."""
    try:
        for value, is_in_array in _Parser(file, max_characters).values():
            yield from [value] if is_in_array or not isinstance(value, dict) else _rows_of_object(value, keys)
    except ijson.JSONError as error:
        raise ValueError(f"the row is not valid JSON ({str(error).splitlines()[0].rstrip('.')})") from None


class _Parser:
    """Builds values from ijson's events, since `ijson.items` would limit neither their size nor their depth."""

    def __init__(self, file: IO[str], max_characters: int) -> None:
        self._file, self._max_characters = file, max_characters
        self._characters_in_row = 0

    def values(self) -> Iterator[tuple[Any, bool]]:
        """Each item of an outermost array, and each other outermost value, with whether it was in an array."""
        builder, depth, is_in_array = ijson.ObjectBuilder(), 0, False
        for event, value in self._events():
            if depth == 0 and event == ("end_array" if is_in_array else "start_array"):
                is_in_array = not is_in_array
                continue
            # With ijson's own `use_float`, an integer of over 64 bits would be an error.
            builder.event(event, float(value) if isinstance(value, Decimal) else value)
            depth += _DEPTH_CHANGE.get(event, 0)
            if depth > MAX_DEPTH:
                raise ValueError(TOO_DEEP)
            if depth == 0:
                yield builder.value, is_in_array
                builder, self._characters_in_row = ijson.ObjectBuilder(), 0

    def _events(self) -> Iterator[tuple[str, Any]]:
        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True)
        is_blank = True
        for piece in self._pieces():
            is_blank = is_blank and piece.isspace()
            try:
                parser.send(_as_standard_json(piece).encode())
            except UnicodeDecodeError:
                raise ValueError(LONE_SURROGATE) from None
            finally:
                yield from events  # even before an error, so that it is reported for the right row
            events.clear()
        if not is_blank:
            parser.close()
        yield from events

    def _pieces(self) -> Iterator[str]:
        """The file's text, never cut within a string or a word. A row's size is known to within two pieces."""
        rest, least = "", min(_PIECE_CHARACTERS, self._max_characters // 16 + 1)
        while more := self._file.read(max(least, min(len(rest), self._max_characters - self._characters_in_row))):
            self._characters_in_row += len(more)
            text = rest + more
            end = _UP_TO_A_DELIMITER.match(text).end()  # type: ignore[union-attr]
            if end:
                yield text[:end]
            if self._characters_in_row > self._max_characters:
                raise RowTooLarge
            rest = text[end:]
        if rest:
            yield rest


def _as_standard_json(text: str) -> str:
    """Rewrite what Python's `json` writes but ijson refuses or misreads: NaN, Infinity and lone surrogates."""
    if any(constant in text for constant in _CONSTANTS):
        text = _STRING_OR_CONSTANT.sub(lambda token: _CONSTANTS.get(token[0], token[0]), text)
    # ijson refuses a lone low surrogate, but would misread a lone high one. So a high one is made a low one.
    return _LONE_HIGH_SURROGATE.sub(lambda escape: escape[1] or r"\udc00", text)


def _rows_of_object(table: dict[str, Any], keys: Sequence[str]) -> Iterator[Any]:
    """The rows that a top-level object holds. The comments give pandas' name for each layout, its `orient`."""
    values = list(table.values())
    names_columns = has_column(table, keys)
    has_data_list = not names_columns and isinstance(table.get("data"), list)
    if has_data_list and "schema" in table:  # "table"
        yield from table["data"]
    elif has_data_list and isinstance(table.get("columns"), list):  # "split"
        yield from (_named(table["columns"], cells) for cells in table["data"])
    elif not names_columns and values and all(isinstance(row, dict) and has_column(row, keys) for row in values):
        yield from values  # "index"
    elif not _holds_whole_columns(table, keys):
        yield table
    elif isinstance(values[0], dict):  # "columns", the default
        yield from ({name: column[index] for name, column in table.items()} for index in values[0])
    else:  # "list"
        yield from (dict(zip(table, cells, strict=True)) for cells in zip(*values, strict=True))


def _holds_whole_columns(table: dict[str, Any], keys: Sequence[str]) -> bool:
    """Whether the object is a table stored by column, and not one row whose values all happen to be nested."""
    values = list(table.values())
    if not values or find(table, [key for key in keys if "." in key and key not in table]):
        return False
    if all(isinstance(column, dict) for column in values):
        return all(column.keys() == values[0].keys() for column in values)
    if not all(isinstance(column, list) and len(column) == len(values[0]) for column in values):
        return False
    main = find(table, keys)
    return main is not None and not any(isinstance(cell, dict) for cell in main.value)


def _named(names: list[Any], cells: Any) -> dict[str, Any]:
    if not (isinstance(cells, list) and len(cells) == len(names)):
        raise ValueError(f"the row must be a list with one value for each of the {len(names)} columns")
    return dict(zip(map(str, names), cells, strict=True))
