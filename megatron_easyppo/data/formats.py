"""Reading a data file one row at a time, so that memory does not grow with the file."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow
import pyarrow.parquet

from megatron_easyppo.data.files import SUFFIXES, suffix_of
from megatron_easyppo.data.json_rows import RowTooLarge, json_rows
from megatron_easyppo.data.lookup import has_column
from megatron_easyppo.data.values import TOO_DEEP, parsed, require_valid
from megatron_easyppo.errors import UserError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 20
_NOT_UTF8 = "the text is not UTF-8; save the file as UTF-8"

type Rows = Iterator[tuple[int, Any]]


def where(path: Path, number: int) -> str:
    return f"{path}, {'row' if suffix_of(path) in ('.parquet', '.json') else 'line'} {number}"


@dataclass
class RowReader:
    path: Path
    max_megabytes: float
    keys: Sequence[str]  # a table's header is recognised by having one of these columns
    wanted: str  # describes those columns, in the message about a file whose header has none of them
    delimiter: str | None = None  # set once the header of a CSV or TSV file is found

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each row with its line or row number, counted from 1."""
        readers = {".jsonl": self._jsonl, ".json": self._json, ".csv": self._table, ".tsv": self._table}
        if (read := (readers | {".parquet": self._parquet}).get(suffix_of(self.path))) is None:
            raise UserError(f"{self.path}: a data file's name must end in one of {', '.join(SUFFIXES)}")
        try:
            for number, row in read():
                if not isinstance(row, dict):
                    raise self._refusal(number, f"expected an object with named columns, not a {type(row).__name__}")
                try:
                    require_valid(row)
                except ValueError as error:
                    raise self._refusal(number, str(error)) from None
                yield number, row
        except (pyarrow.ArrowException, OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
            raise UserError(f"{self.path} cannot be read as {suffix_of(self.path)[1:]}: {error}") from None

    @property
    def _limit(self) -> int:
        return int(self.max_megabytes * 2**20)

    def _refusal(self, number: int, reason: str) -> UserError:
        return UserError(f"{where(self.path, number)}: {reason}")

    def _too_large(self, number: int, hint: str = "") -> UserError:
        return self._refusal(number, f"the row is larger than data.max_row_megabytes ({self.max_megabytes:g}){hint}")

    def _open(self) -> IO[str]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        return opener(self.path, "rt", encoding="utf-8-sig")

    def _lines(self) -> Iterator[str]:
        number = 0
        with self._open() as file:
            try:
                for number, line in enumerate(iter(lambda: file.readline(self._limit + 1), ""), 1):
                    if len(line) > self._limit:
                        raise self._too_large(number)
                    yield line.removeprefix("\ufeff")  # concatenated files have byte-order marks in the middle
            except UnicodeDecodeError as error:  # raised for a whole block of bytes, which begins in the next line
                raise self._refusal(number + 1 + error.object.count(b"\n", 0, error.start), _NOT_UTF8) from None

    def _jsonl(self) -> Rows:
        for number, line in enumerate(self._lines(), 1):
            try:
                if line.strip():
                    yield number, json.loads(line.strip())
            except RecursionError:
                raise self._refusal(number, TOO_DEEP) from None
            except ValueError as error:
                reason = f"each line must be one JSON object ({getattr(error, 'msg', error)})"
                hint = (
                    "; if the file is one JSON array, rename it to end in .json"
                    if line.lstrip().startswith("[")
                    else ""
                )
                raise self._refusal(number, reason + hint) from None

    def _json(self) -> Rows:
        number = 0
        with self._open() as file:
            try:
                for number, row in enumerate(json_rows(file, self._limit, self.keys), 1):
                    yield number, row
            except UnicodeDecodeError as error:
                before = error.object[: error.start][-40:].decode(errors="ignore")
                raise UserError(f"{self.path}{f', after {before!r}' if before else ''}: {_NOT_UTF8}") from None
            except RowTooLarge:
                hint = '; if one object holds the whole table, save it with orient="records"'
                raise self._too_large(number + 1, "" if number else hint) from None
            except ValueError as error:
                raise self._refusal(number + 1, str(error)) from None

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
                        f"the row has {len(cells)} cells under {len(header)} columns; "
                        f"put quotation marks around any cell that contains {self.delimiter!r}"
                    )
                if not padded and any(re.search(r"[^\s]\t.*\n.*[^\s]\t", cell) for cell in cells):
                    raise ValueError("a quoted cell seems to span several rows; write the file as CSV or JSONL")
                if "".join(cells).strip() and [cell.strip().lower() for cell in cells[: len(names)]] != names:
                    cells += [""] * (len(header) - len(cells))
                    yield (
                        number,
                        {name: parsed(cell or None) for name, cell in zip(header, cells, strict=False) if name},
                    )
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
        """The header's line number, delimiter and column names. A title may come before the header.

        If a line is a header under several delimiters, the one that gives the most columns is chosen.
        """
        lines, alone = list(islice(self._lines(), _HEADER_WITHIN_ROWS)), None
        for number, line in enumerate(lines, 1):
            splits = {d: [cell.strip() for cell in next(csv.reader([line], delimiter=d), [])] for d in _DELIMITERS}
            if fitting := [delimiter for delimiter, cells in splits.items() if has_column(cells, self.keys)]:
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
            f"{self.path}: none of its first {_HEADER_WITHIN_ROWS} lines names a column of prompts; it begins with "
            f"{first[:100]!r}. The file needs a header with {self.wanted}"
        )

    def _parquet(self) -> Rows:
        file = pyarrow.parquet.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False)
        # Arrow calls its 64-bit numbers "double".
        with_short_floats = [column for column in file.schema_arrow if "float" in str(column.type)]
        number = 0
        # Small batches of one row group, because Arrow cannot convert a nested column of over 2 GB at once.
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            rows = min(256, max(1, self._limit * group.num_rows // max(1, group.total_byte_size)))
            for batch in file.iter_batches(rows, [index], use_threads=False):
                for offset in range(len(batch) if batch.nbytes > self._limit else 0):
                    if batch.slice(offset, 1).nbytes > self._limit:
                        raise self._too_large(number + offset + 1)
                for row in batch.to_pylist():
                    number += 1
                    as_written = {c.name: _floats_as_written(row[c.name], c.type) for c in with_short_floats}
                    yield number, row | as_written


def _floats_as_written(value: Any, kind: pyarrow.DataType) -> Any:
    """Read 16-bit and 32-bit floats as their shortest decimals, so that 72.3 does not become 72.30000305175781."""
    if isinstance(value, float) and kind in (pyarrow.float16(), pyarrow.float32()):
        shortest = float(str(np.float16(value) if kind == pyarrow.float16() else np.float32(value)))
        # A large whole number such as 2**30 is exact as it is, unless it stands for a round one such as 1e11.
        is_exact = value.is_integer() and shortest != float(f"{shortest:.6g}")
        return value if is_exact else shortest
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        return {field.name: _floats_as_written(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_floats_as_written(item, kind.value_type) for item in value]
    return value
