"""JSON and Parquet files give the values that were written to them."""

import json
import math
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from support.data import write

from megatron_easyppo.data.formats import RowReader
from megatron_easyppo.errors import UserError

ROWS = [{"prompt": "Add 1.", "answer": 1}, {"prompt": [{"role": "user", "content": "Add 2."}], "answer": "2"}]
PROMPTS, ANSWERS = ([row[name] for row in ROWS] for name in ("prompt", "answer"))


def rows_of(path, megabytes=64, keys=("prompt",)):
    return [row for _, row in RowReader(path, megabytes, keys, "prompt")]


@pytest.mark.parametrize(
    "table",
    [
        {"prompt": dict(zip("73", PROMPTS, strict=True)), "answer": dict(zip("73", ANSWERS, strict=True))},
        dict(zip("73", ROWS, strict=True)),
        {"columns": ["prompt", "answer"], "index": [7, 3], "data": [list(row.values()) for row in ROWS]},
        {"schema": {"fields": [{"name": "prompt"}, {"name": "answer"}]}, "data": ROWS},
        {"prompt": PROMPTS, "answer": ANSWERS},
    ],
    ids=["columns", "index", "split", "table", "list"],
)
def test_a_table_in_each_of_pandas_layouts(tmp_path, table):
    assert rows_of(write(tmp_path / "a.json", table)) == ROWS


@pytest.mark.parametrize(
    ("row", "key"),
    [
        ({"prompt": PROMPTS[1], "answer": ["2"]}, "prompt"),
        ({"prompt": {"text": "Add 2."}, "answer": {"text": "2"}}, "prompt.text"),
    ],
)
def test_a_row_of_nested_columns_is_not_taken_for_a_table(tmp_path, row, key):
    (path := tmp_path / "a.json").write_text(json.dumps(row) * 2)
    assert rows_of(path, keys=[key]) == [row, row]


@pytest.mark.parametrize("megabytes", [0.001, 0.003, 64])  # a small limit makes the file be read in small pieces
def test_json_is_read_as_python_reads_it(tmp_path, megabytes):
    rng = random.Random(0)
    parts = ['"', "\\", "NaN", "Infinity", ",", "]", "{", "\n", "é", "\N{PEAR}", "\\ud83d", " "]
    numbers = [10**30, -(2**64), 0.1, 1e300, 3.0, math.inf, -math.inf, math.nan, True, None]
    rows = [{"prompt": "".join(rng.choices(parts, k=20)), "x": [rng.choices(numbers, k=4), {}]} for _ in range(500)]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    expected = json.loads(path.read_text(), parse_constant=lambda name: None if name == "NaN" else float(name))
    assert repr(rows_of(path, megabytes)) == repr(expected)


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
@pytest.mark.parametrize("text", ["cut \ud83d", "cut \ud83d\N{HORIZONTAL ELLIPSIS}", "\udc00"], ids=range(3))
def test_half_a_character_is_refused_in_any_column(tmp_path, suffix, text):
    with pytest.raises(UserError, match=r"(row|line) 3: the row holds half of a character"):
        rows_of(write(tmp_path / f"a.{suffix}", [*ROWS, {"tests": [text]}]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n' * 3000 + b'{"prompt": "caf\xe9"}', "line 3001: the text is not UTF-8"),
        ("a.json", b'[{"prompt": "caf\xe9"}]', "caf': the text is not UTF-8"),
        ("a.csv", "prompt\na".encode("utf-16"), "line 1: the text is not UTF-8"),
        ("a.csv", "prompt;answer\na;1\N{NO-BREAK SPACE}2".encode("latin-1"), "line 2: the text is not UTF-8"),
        ("a.json", b'[{"prompt": "a"}, {"prompt": "b"}, {"prompt": b}]', "row 3: the row is not valid JSON"),
        ("a.json", b'[{"prompt": "a"}', "row 2: the row is not valid JSON"),
        ("a.json", b'{"prompt": {"0": "' + b"a" * 2**21, 'max_row_megabytes .*orient="records"'),
    ],
    ids=range(7),
)
def test_a_fault_is_reported_where_it_is(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        rows_of(tmp_path / name, megabytes=1)


def test_short_floats_are_read_as_they_were_typed(tmp_path):
    typed = [0.1, 19.99, 1e-7, 2.0**30, 1e11, None]
    nested = pyarrow.struct([("values", pyarrow.list_(pyarrow.float32())), ("exact", pyarrow.float64())])
    rows = [{"answer": n, "nested": {"values": [n], "exact": 0.10000000149011612}, "half": 0.3} for n in typed]
    columns = {
        "answer": pyarrow.array(typed, pyarrow.float32()),
        "nested": pyarrow.array([row["nested"] for row in rows], nested),
        "half": np.full(len(rows), 0.3, np.float16),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.parquet") == rows
