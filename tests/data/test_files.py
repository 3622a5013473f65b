"""Data files become the right prompts, or a message that names the file and the row."""

import json
import logging
import re
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from support import tiny
from support.data import CHAT, GOOD, load, training, write

from megatron_easyppo.errors import UserError


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "json", "parquet", "csv", "tsv"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "1+1?", "answer": "2"},
        {"question": "1+1?", "answer": "2", "extra_info": None},
        {"Question": "1+1?", "ANSWER": "2"},
        {"Prompt": "1+1?", "input": "other", "Answer": "2", "solution": "3", "unused": "['a' 'b']"},
        {"problem": "1+1?", "solution": "Long.", "answer": "2"},
        {"input": CHAT, "label": "2", "metadata": {"id": None}},
        {"prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "2"}, "answer": "other"},
    ],
)
def test_the_usual_layouts_give_the_same_prompt(tmp_path, row, suffix):
    (prompt,) = training(load(write(tmp_path / f"data.{suffix}", [row])))
    assert tiny.make_tokenizer().decode(prompt.tokens) == "<s>[user]1+1?[assistant]"
    assert (prompt.id, prompt.problem.answer) == ("data:2" if suffix.endswith("sv") else "data:1", "2")


def test_other_columns_can_be_named(tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "no", "q": "yes", "gold": {"value": 0}}])
    (prompt,) = training(load(path, **{"data.prompt_key": "q", "data.answer_key": "gold.value"}))
    assert (prompt.problem.prompt, prompt.problem.answer) == ("yes", 0)


def test_a_byte_order_mark_and_blank_lines_keep_the_line_numbers(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(f"{GOOD}\n  \n{GOOD}".replace("\n", "\r\n").encode("utf-8-sig"))
    assert [prompt.id for prompt in training(load(path))] == ["a:1", "a:4"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a", "answer": ', "one JSON object"),
        (b"[1, 2]", "not a list"),
        (b'{"prompt": "caf\xe9", "answer": 1}', "UTF-8"),
        (b'{"text": "a", "answer": 1}', "found text, answer; set data.prompt_key"),
        (b'{"prompt": "a"}', "no answer column"),
        (b'{"prompt": " ", "answer": 1}', "'prompt' is empty"),
        (b'{"prompt": "a", "answer": null, "solution": "b"}', "'answer' is empty"),
        (b'{"prompt": "a", "answer": [1]}', "a number or text"),
        (b'{"prompt": "a", "answer": "2^{3"}', "unbalanced braces"),
        (b'{"prompt": "a", "answer": NaN}', "the answer is nan"),
        (b'{"prompt": [{"role": "user"}], "answer": 1}', "role and text content"),
        (b'{"messages": [{"role": "assistant", "content": "2"}], "answer": 2}', "ends with an assistant message"),
    ],
)
def test_a_bad_row_is_named(tmp_path, line, message):
    (path := tmp_path / "a.jsonl").write_bytes(GOOD.encode() + line)
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{re.escape(message)}"):
        load(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "has no rows"),
        ("a.json", "\n", "has no rows"),
        ("a.parquet", GOOD, "as parquet"),
        ("a.txt", GOOD, "must end in"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffprompt,answer\r\n"a, b\r\nc",1\r\n\r\nd,2\r\n',
        'Sums, week 3;\n;\nPrompt;Answer;\n"a, b\nc";1;\n;;\nd;2;\n',
        'sep=;\nprompt;answer\n"a, b\nc";1\nPROMPT;answer\nd;2',
        'answer, prompt\n1, "a, b\nc"\n2, d',
    ],
)
def test_a_table_as_a_spreadsheet_saves_it(tmp_path, content):
    (path := tmp_path / "a.csv").write_bytes(content.encode())
    assert [(p.problem.prompt, p.problem.answer) for p in training(load(path))] == [("a, b\nc", "1"), ("d", "2")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,answer\nAdd 1, 2,3", "line 2: the row has 3 cells under 2 columns"),
        ("a.csv", 'prompt,answer\n"Add,3\nb,4', "line 2: a quotation mark is unpaired"),
        ("a.csv", "prompt;answer\nHalve 3;1,5", "line 2: .*read in two ways"),
        ("a.csv", "prompt;answer\nHalve 2469;1\N{NO-BREAK SPACE}234,5", "line 2: .*read in two ways"),
        ("a.csv", "prompt,answer\nAdd 1 and 2,3\nTotal,3", "line 3: .*row of totals"),
        ("a.csv", "prompt,answer,\nAdd 1,000,3", "line 2: the row has 3 cells under 2 columns"),
        ("a.csv", "prompt,answer\nName one,['a' 'b']", "line 2: .*looks like a list"),
        ("a.csv", "prompt,answer\nAdd,#N/A", "line 2: the answer is #N/A"),
        ("a.tsv", 'prompt\tanswer\n"To be\t1\nb\t2\nAdd 5"\t3', "line 2: .*span several rows"),
        ("a.csv", "Add 1 and 2,3", "needs a header"),
        ("a.csv", "Frage,answer\nAdd 1 and 2,3", "begins with 'Frage,answer'.* set data.prompt_key"),
        ("a.json", f"[{GOOD}, {{", "row 2: the row is not valid JSON"),
        ("a.json", f'{{"rows": [{GOOD}]}}', "if 'rows' holds the rows"),
        ("a.json", "[" * 100_000, "row 1: .*more than 64 levels"),
        ("a.jsonl", f'{{"prompt": "a", "answer": 1, "x": {"[" * 70}{"]" * 70}}}', "line 1: .*more than 64 levels"),
    ],
    ids=range(15),
)
def test_what_cannot_be_read_for_certain_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        load(tmp_path / name)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "csv"])
def test_a_huge_nested_row_loads_or_is_named(tmp_path, suffix):
    rows = [json.loads(GOOD) | {"extra_info": {"tests": [{"input": "x" * size}]}} for size in (1, 3_000_000, 1)]
    path = write(tmp_path / f"a.{suffix}", rows)
    assert [prompt.problem.extra_info for prompt in training(load(path))] == [row["extra_info"] for row in rows]
    with pytest.raises(UserError, match=f"{3 if suffix == 'csv' else 2}: .*larger than data.max_row_megabytes"):
        load(path, **{"data.max_row_megabytes": 1})


def test_folders_globs_and_hub_data_sets(tmp_path, monkeypatch):
    commit = "0" * 40
    folder = tmp_path / "datasets--some--sums/snapshots" / commit
    for name in ("main/train-0", "main/train-1", "main/aime24", "hard/a"):
        tiny.write_jsonl(folder / f"{name}.jsonl", [json.loads(GOOD)])
    (folder / "hard/README.md").touch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(folder)
    for prefix in ("", f"hf://datasets/some/sums@{commit}/"):
        assert list(load(f"{prefix}hard").train) == ["a"]
        assert list(load(f"{prefix}**/train*").train) == ["train-0", "train-1"]
        with pytest.raises(UserError, match="holds several splits"):
            load(f"{prefix}main")
        with pytest.raises(UserError, match="holds no data file"):
            load(f"{prefix}*.csv")
    with pytest.raises(UserError, match="did not provide the data set some/other"):
        load("hf://datasets/some/other")


def test_data_in_the_subfolders_of_a_local_folder_is_never_skipped_silently(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("megatron_easyppo"), "propagate", True)
    for name in ("a.jsonl", ".cache/b.jsonl", "notes/.old/c.jsonl", "notes/state.json", "notes/d.txt"):
        tiny.write_jsonl(tmp_path / name, [json.loads(GOOD)])
    assert list(load(tmp_path).train) == ["a"] and "subfolders" not in caplog.text

    tiny.write_jsonl(tmp_path / "more/2024/e.jsonl", [json.loads(GOOD)])
    notice = "the data files in its subfolders, such as more/2024/e.jsonl, are not read"
    assert list(load(tmp_path).train) == ["a"] and notice in caplog.text

    (tmp_path / "a.jsonl").unlink()
    with pytest.raises(UserError, match=f"holds no data file at its top level, and {notice}"):
        load(tmp_path)


MEASURE_LOADING = """
import sys, time
from resource import RUSAGE_SELF, getrusage
from support.data import load

load(sys.argv[1])
before, started = getrusage(RUSAGE_SELF).ru_maxrss, time.time()
(file,) = load(sys.argv[2]).train.values()
print(len(file), (getrusage(RUSAGE_SELF).ru_maxrss - before) // 1024, round(time.time() - started))
"""


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "csv"])
def test_a_million_rows_load_in_bounded_memory(tmp_path, suffix):
    rows = [{"prompt": f"What is {n} + 1?", "answer": n + 1, "notes": f"{n:0400}"} for n in range(10**6)]
    paths = [write(tmp_path / f"{count}.{suffix}", rows[:count]) for count in (10, 10**6)]
    # Through a shell, since a process starts with the peak of the one that forked it.
    command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", MEASURE_LOADING, *paths]
    count, mebibytes, seconds = map(int, subprocess.check_output(command, cwd=Path(__file__).parents[1]).split())
    print(f"{suffix}, {paths[1].stat().st_size >> 20} MiB: {mebibytes} MiB of memory, {seconds} s")
    assert count == 10**6 and mebibytes < 100
