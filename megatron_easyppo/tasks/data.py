"""Problems from JSONL and parquet files, with their columns recognised by the usual conventions."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from megatron_easyppo.config.schema import DataConfig
from megatron_easyppo.errors import UserError

# In order of precedence. A dot reaches into a nested column.
PROMPT_KEYS = ("prompt", "question", "problem", "input", "messages")
ANSWER_KEYS = ("reward_model.ground_truth", "answer", "ground_truth", "label", "golden_answers", "solution")


@dataclass(frozen=True)
class Problem:
    number: int  # of its line or row, from 1
    prompt: str | list[dict[str, Any]]
    answer: Any
    data_source: str
    extra_info: Any


def where(path: Path, number: int) -> str:
    return f"{path}, {'row' if path.suffix.lower() == '.parquet' else 'line'} {number}"


def read_problems(path: Path, config: DataConfig, require_answer: bool) -> Iterator[Problem]:
    readers = {".jsonl": _read_jsonl, ".parquet": _read_parquet}
    if (read := readers.get(path.suffix.lower())) is None:
        raise UserError(f"{path}: data files must be {' or '.join(readers)}")
    for number, row in read(path):
        try:
            if not isinstance(row, dict):
                raise ValueError(f"expected an object with named columns, not a {type(row).__name__}")
            prompt = _column(row, "prompt", config.prompt_key, PROMPT_KEYS, required=True)
            _check_prompt(prompt)
            answer = _column(row, "answer", config.answer_key, ANSWER_KEYS, required=require_answer)
        except ValueError as error:
            raise UserError(f"{where(path, number)}: {error}") from None
        extra_info = row.get("extra_info") or row.get("metadata") or {}
        yield Problem(number, prompt, answer, row.get("data_source") or path.stem, extra_info)


def _read_jsonl(path: Path) -> Iterator[tuple[int, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    yield number, json.loads(text)
            except UnicodeDecodeError:
                raise UserError(f"{where(path, number)}: not UTF-8 text; save the file as UTF-8") from None
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise UserError(f"{where(path, number)}: each line must be one JSON object ({reason})") from None


def _read_parquet(path: Path) -> Iterator[tuple[int, Any]]:
    try:
        # Small batches, because Arrow cannot convert a nested column of over 2 GB at once.
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read as parquet: {error}") from None


def _column(row: dict[str, Any], role: str, chosen: str | None, usual: tuple[str, ...], required: bool) -> Any:
    """The first candidate column that the row has. An empty one is an error, not a reason to try the next."""
    keys = [chosen] if chosen else usual
    for key in keys:
        outer, _, inner = key.partition(".")
        holder, name = (row[outer], inner) if inner and isinstance(row.get(outer), dict) else (row, key)
        if name in holder:
            value = holder[name]
            if required and (value is None or (isinstance(value, str) and not value.strip())):
                raise ValueError(f"the {role} column {key!r} is empty")
            return value
    if required or chosen:
        raise ValueError(
            f"no {role} column: looked for {', '.join(keys)} and found {', '.join(row)}; set data.{role}_key"
        )
    return None


def _check_prompt(prompt: Any) -> None:
    if isinstance(prompt, str):
        return
    is_chat = isinstance(prompt, list) and all(
        isinstance(message, dict) and all(isinstance(message.get(field), str) for field in ("role", "content"))
        for message in prompt
    )
    if not (is_chat and prompt):
        raise ValueError("the prompt must be text, or a list of messages that each have a role and text content")
    if prompt[-1]["role"] == "assistant":
        raise ValueError("the prompt ends with an assistant message, which would show the model an answer")
