"""The rows of a file, one at a time, so that memory does not grow with the file."""

import ast
import csv
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.data.files import SUFFIXES, suffix_of

MAX_DEPTH = 64
_TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep"
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 20
_BETWEEN_JSON_ROWS = re.compile(r"[\s,]*")
_UNDECODED = re.compile("[\udc80-\udcff\0]")  # NULs are what UTF-16 looks like

type Rows = Iterator[tuple[int, Any]]


def where(path: Path, number: int) -> str:
    return f"{path}, {'row' if suffix_of(path) in ('.parquet', '.json') else 'line'} {number}"


@dataclass
class RowReader:
    path: Path
    max_megabytes: float
    is_header: Callable[[list[str]], bool]  # of a table's cells
    wanted: str  # a column that a header must have, for messages
    delimiter: str | None = None  # of a table, once its header is found

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each row with its number, from 1."""
        readers = {".jsonl": self._jsonl, ".json": self._json, ".csv": self._table, ".tsv": self._table}
        if (read := (readers | {".parquet": self._parquet}).get(suffix_of(self.path))) is None:
            raise UserError(f"{self.path}: a data file's name must end in one of {', '.join(SUFFIXES)}")
        try:
            for number, row in read():
                if not isinstance(row, dict):
                    raise self._refusal(number, f"expected an object with named columns, not a {type(row).__name__}")
                if _is_too_deep(row):
                    raise self._refusal(number, _TOO_DEEP)
                yield number, row
        except (pyarrow.ArrowException, OSError, EOFError, zlib.error) as error:
            raise UserError(f"{self.path} cannot be read as {suffix_of(self.path)[1:]}: {error}") from None

    @property
    def _limit(self) -> int:
        return int(self.max_megabytes * 2**20)

    def _refusal(self, number: int, reason: str) -> UserError:
        return UserError(f"{where(self.path, number)}: {reason}")

    def _too_large(self, number: int) -> UserError:
        return self._refusal(number, f"the row is larger than data.max_row_megabytes ({self.max_megabytes:g})")

    def _open(self) -> IO[str]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        return opener(self.path, "rt", encoding="utf-8-sig", errors="surrogateescape")

    def _require_utf8(self, number: int, text: str) -> None:
        if _UNDECODED.search(text):
            raise self._refusal(number, "not UTF-8 text; save the file as UTF-8")

    def _lines(self) -> Iterator[str]:
        with self._open() as file:
            for number, line in enumerate(iter(lambda: file.readline(self._limit + 1), ""), 1):
                if len(line) > self._limit:
                    raise self._too_large(number)
                self._require_utf8(number, line)
                yield line.removeprefix("\ufeff")  # files that were joined have one in the middle

    def _jsonl(self) -> Rows:
        for number, line in enumerate(self._lines(), 1):
            try:
                if line.strip():
                    yield number, json.loads(line.strip())
            except RecursionError:
                raise self._refusal(number, _TOO_DEEP) from None
            except ValueError as error:
                reason = f"each line must be one JSON object ({getattr(error, 'msg', error)})"
                hint = "; name a file with one array .json" if line.lstrip().startswith("[") else ""
                raise self._refusal(number, reason + hint) from None

    def _json(self) -> Rows:
        """An array of objects, or one object after another."""
        decoder, number = json.JSONDecoder(), 1
        with self._open() as file:
            text = file.read(2**16).lstrip()
            is_array = text.startswith("[")
            at = int(is_array)
            while True:
                at = _BETWEEN_JSON_ROWS.match(text, at).end()  # type: ignore[union-attr]
                if is_array and text.startswith("]", at):
                    if (text[at + 1 :] + file.read(2**16)).strip():
                        raise self._refusal(number, "there is more after the end of the JSON array")
                    return
                try:
                    row, end = decoder.raw_decode(text, at)
                except RecursionError:
                    raise self._refusal(number, _TOO_DEEP) from None
                except ValueError as error:  # perhaps only because the rest of the row is still unread
                    text, at = text[at:], 0
                    if len(text) <= self._limit and (more := file.read(max(2**16, len(text)))):
                        text += more
                        continue
                    if not (text or is_array):
                        return
                    self._require_utf8(number, text[:1000])
                    reason = getattr(error, "msg", error) if text else "the array does not end"
                    or_large = f", or is larger than data.max_row_megabytes ({self.max_megabytes:g})"
                    raise self._refusal(
                        number, f"the row is not valid JSON ({reason}){or_large if len(text) > self._limit else ''}"
                    ) from None
                if end - at > self._limit:
                    raise self._too_large(number)
                self._require_utf8(number, text[at:end])
                yield number, row
                number, at = number + 1, end

    def _table(self) -> Rows:
        csv.field_size_limit(self._limit)
        header_line, self.delimiter, header = self._find_header()
        if repeated := {name for name in header if name and header.count(name) > 1}:
            raise self._refusal(header_line, f"two columns are named {min(repeated)!r}")
        while not header[-1]:
            header.pop()
        lines, padded = islice(self._lines(), header_line, None), self.delimiter != "\t"
        reader = csv.reader(lines, delimiter=self.delimiter, strict=True, skipinitialspace=padded)
        number, names = header_line + 1, [name.lower() for name in header]
        try:
            for cells in reader:
                if "".join(cells[len(header) :]).strip():
                    raise ValueError(
                        f"{len(cells)} cells under {len(header)} columns; quote text with a {self.delimiter!r}"
                    )
                if not padded and any(re.search(r"[^\s]\t.*\n.*[^\s]\t", cell) for cell in cells):
                    raise ValueError("a quoted cell seems to span several rows; write the file as CSV or JSONL")
                if "".join(cells).strip() and [cell.strip().lower() for cell in cells[: len(names)]] != names:
                    cells += [""] * (len(header) - len(cells))
                    yield number, {name: _cell(cell) for name, cell in zip(header, cells, strict=False) if name}
                number = header_line + reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise self._too_large(number) from None
            raise self._refusal(
                number, f"a quotation mark is unpaired ({error}); quote the whole cell, and double those inside it"
            ) from None
        except ValueError as error:
            raise self._refusal(number, str(error)) from None

    def _find_header(self) -> tuple[int, str, list[str]]:
        """It may follow a title. Of the delimiters under which a line is a header, the one that gives most columns."""
        lines, alone = list(islice(self._lines(), _HEADER_WITHIN_ROWS)), None
        for number, line in enumerate(lines, 1):
            splits = {d: [cell.strip() for cell in next(csv.reader([line], delimiter=d), [])] for d in _DELIMITERS}
            if fitting := [delimiter for delimiter, cells in splits.items() if self.is_header(cells)]:
                delimiter = max(fitting, key=lambda d: len(splits[d]))
                if sum(map(bool, splits[delimiter])) > 1:
                    return number, delimiter, splits[delimiter]
                # One name may be a title. If it is the header, a TSV file's commas are text.
                alone = alone or (number, "\t" if suffix_of(self.path) == ".tsv" else delimiter, splits[delimiter])
        if alone:
            return alone
        if not (first := next((line.strip() for line in lines if line.strip()), None)):
            raise UserError(f"{self.path} has no rows")
        raise UserError(
            f"{self.path}: none of its first {_HEADER_WITHIN_ROWS} lines is a header; it begins with {first[:100]!r}. "
            f"Add a header with a column such as {self.wanted}"
        )

    def _parquet(self) -> Rows:
        file = pyarrow.parquet.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False)
        number = 0
        # Small batches of one row group, because Arrow cannot convert a nested column of over 2 GB at once.
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            rows = min(256, max(1, self._limit * group.num_rows // max(1, group.total_byte_size)))
            for batch in file.iter_batches(rows, [index], use_threads=False):
                for offset in range(len(batch) if batch.nbytes > self._limit else 0):
                    if batch.slice(offset, 1).nbytes > self._limit:
                        raise self._too_large(number + offset + 1)
                yield from enumerate(batch.to_pylist(), number + 1)
                number += len(batch)


def _cell(text: str) -> Any:
    """A table holds messages and lists of answers as JSON, or as Python prints them. `[1, 2]` is an interval."""
    if not (re.match(r"""\s*(\[\s*)?\{\s*["']|\s*\[\s*["']""", text) and text.rstrip().endswith(("]", "}"))):
        return text or None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        # NumPy prints ['a' 'b'], which Python would read as ['ab'].
        if repr(value := ast.literal_eval(text.strip())).replace(" ", "") == text.strip().replace(" ", ""):
            return value
    return text


def _is_too_deep(row: dict[str, Any]) -> bool:
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [child for child in children if isinstance(child, dict | list | tuple)]):
            return False
    return True
