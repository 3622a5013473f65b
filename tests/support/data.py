"""Data files in every format, and the prompts that a run makes of them."""

import csv
import gzip
import json

import pyarrow
import pyarrow.parquet

from megatron_easyppo.tasks.prompts import Prompts
from support import tiny
from support.ranks import config_from

FORMATS = ["jsonl", "json", "parquet", "csv", "tsv"]

# The same question as chat messages, and as a line of a JSONL file.
CHAT = [{"role": "user", "content": "1+1?"}]
GOOD = '{"prompt": "1+1?", "answer": "2"}\n'


def load(path, tokenizer=None, **settings):
    config = config_from({"data.train": path, "rollout.max_response_tokens": 10} | settings)
    tokenizer = tokenizer or tiny.make_tokenizer()
    return Prompts(config, tokenizer, len(tokenizer), context_tokens=4096)


def training(prompts):
    return [prompt for file in prompts.train.values() for prompt in file]


def write(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="") as file:
            table = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
            table.writerow(rows[0])
            table.writerows([json.dumps(v) if isinstance(v, list | dict) else v for v in row.values()] for row in rows)
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    else:
        tiny.write_jsonl(path, rows)
    return path


def shown_texts(prompts):
    """Decoded from the token ids, which are what the model gets."""
    return [prompts.format.tokenizer.decode(prompt.tokens) for prompt in training(prompts)]
