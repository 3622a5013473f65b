"""Data files become the right prompts, or a message that names the file and the row."""

import io
import json
import logging
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
import sentencepiece
from support import tiny
from support.data import load, training, write
from support.problems import cpp, write_problems
from support.ranks import config_from
from support.tasks import TEMPLATES, released_tokenizer, scores

from megatron_easyppo.config import load_config
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.tasks.runner import TaskRunner
from megatron_easyppo.weights.folder import ModelFolder

CHAT = [{"role": "user", "content": "1+1?"}]
GOOD = '{"prompt": "1+1?", "answer": "2"}\n'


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


def test_overlong_prompts_are_left_out_and_counted_never_cut(tmp_path, caplog):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "x" * length, "answer": 1} for length in (5, 50, 5)])
    assert [prompt.id for prompt in training(load(path, **{"data.max_prompt_tokens": 30}))] == ["a:1", "a:3"]
    assert "left out 1 of 3" in caplog.text
    with pytest.raises(UserError, match="all 3 prompts are longer"):
        load(path, **{"data.max_prompt_tokens": 3})
    with pytest.raises(UserError, match="max_position_embeddings"):
        load(path, **{"rollout.max_response_tokens": 4090})


def test_evaluation_files_with_one_name_stay_apart(tmp_path):
    paths = [str(tiny.write_jsonl(tmp_path / name / "test.jsonl", [json.loads(GOOD)])) for name in ("aime", "gsm8k")]
    assert list(load(paths[0], **{"data.eval": json.dumps(paths)}).eval) == ["aime_test", "gsm8k_test"]


def test_every_epoch_meets_every_prompt_in_a_new_order(tmp_path):
    prompts = load(tiny.write_jsonl(tmp_path / "a.jsonl", [json.loads(GOOD)] * 7))
    stream = [prompt.id for start in range(0, 21, 3) for prompt in prompts.training_slice(start, 3)]
    epochs = [tuple(stream[start : start + 7]) for start in (0, 7, 14)]
    assert [len(set(epoch)) for epoch in epochs] == [7, 7, 7]
    assert len(set(epochs)) == 3


@pytest.mark.parametrize(
    ("template", "adds_bos", "expected"),
    [
        (tiny.TEMPLATE, True, "<s>[user]1+1?[assistant]"),  # as Llama: template and tokenizer would each add one
        (tiny.TEMPLATE.removeprefix("{{ bos_token }}"), False, "[user]1+1?[assistant]"),  # as Qwen
        (None, True, "<s>1+1?"),  # a base model
    ],
)
def test_a_prompt_has_one_bos_token_at_most(tmp_path, template, adds_bos, expected):
    (path := tmp_path / "a.jsonl").write_text(GOOD)
    tokenizer = tiny.make_tokenizer(template, adds_bos)
    assert tokenizer.decode(training(load(path, tokenizer))[0].tokens) == expected


def test_a_prompt_that_has_its_template_already(tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "<s>[user]1+1?[assistant]", "answer": 2}])
    (prompt,) = training(load(path, **{"data.apply_chat_template": False}))
    assert tiny.make_tokenizer().decode(prompt.tokens) == "<s>[user]1+1?[assistant]"


@pytest.mark.parametrize("name", TEMPLATES)
def test_released_templates_give_their_own_ids(tmp_path, public_data, name):
    (path := tmp_path / "a.jsonl").write_text(GOOD)
    tokenizer = released_tokenizer(public_data, name)
    tokens = training(load(path, tokenizer))[0].tokens
    assert tokens == tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert tokens.count(tiny.BOS) == (name == "llama3_1")


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("math/gsm8k_train_2000.jsonl", 2000),
        ("math/math500.jsonl", 500),
        ("math/aime24.jsonl", 30),
        ("verl/gsm8k_test_tool_agent.parquet", 1319),
    ],
)
def test_public_data_sets_load_whole(public_data, name, rows):
    assert len(training(load(public_data / name, **{"data.max_prompt_tokens": 4000}))) == rows


def test_a_sentencepiece_only_tokenizer(tmp_path):
    folder = tiny.make_model(tmp_path / "model", "llama", vocab_size=320, bos_token_id=1, eos_token_id=2)
    for path in [*folder.glob("tokenizer*"), folder / "chat_template.jinja", folder / "generation_config.json"]:
        path.unlink()
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"What is the sum of {a} and {a * 7}?" for a in range(99)),
        model_writer=proto,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')

    text, model = "What is the sum of 12 and ½?", ModelFolder(folder)
    config = config_from({"data.train": tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": text, "answer": 1}])})
    (prompt,) = training(Prompts(config, model.tokenizer, model.vocab_size, context_tokens=10_000))
    assert prompt.tokens == sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue()).encode(
        text, add_bos=True
    )
    assert (model.vocab_size, model.stop_tokens) == (300, [2])

    (copy := tmp_path / "copy").mkdir()
    model.copy_description(copy)
    assert ModelFolder(copy).tokenizer.encode(text) == prompt.tokens


DAPO_RULE = {"task.math_rule": "dapo"}


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(
        "megatron_easyppo.tasks.prompts.log.warning", lambda text, *parts: messages.append(text % parts)
    )
    return messages


def shown(prompts):
    return [tiny.make_tokenizer().decode(prompt.tokens) for prompt in training(prompts)]


@pytest.mark.parametrize("task", ["math", "math_python"])
def test_under_the_dapo_rule_every_prompt_asks_for_an_answer_line(tmp_path, warnings, task):
    rows = [{"prompt": text, "answer": 2} for text in ("1+1?", "1+1? Finish with Answer: N", "4/2?")]
    texts = shown(load(tiny.write_jsonl(tmp_path / "a.jsonl", rows), **DAPO_RULE, **{"task.name": task}))
    assert [text.count("Answer:") for text in texts] == [1, 1, 1] and "boxed" not in "".join(texts)
    (warning,) = warnings
    assert 'a.jsonl: 2 of 3 rows do not ask for "Answer:"' in warning


def test_the_dapo_rule_warns_of_numbers_that_a_response_would_spell_otherwise(tmp_path, warnings):
    unusual = ["073", "73.0", "0.50", "7.3E+01", "\N{MINUS SIGN}73", "7\N{NO-BREAK SPACE}300", "\uff17"]
    plain = [73.0, "730", "0", "-0.5", "7,300", "7 300", r"\frac{7}{3}"]
    rows = [{"prompt": "Answer:", "answer": answer} for answer in unusual + plain]
    load(tiny.write_jsonl(tmp_path / "a.jsonl", rows), **DAPO_RULE)
    (warning,) = warnings
    assert "7 of 14 rows have a number in an unusual form" in warning


@pytest.mark.parametrize("answer", ["1 + 1 = 2\n#### 2", "$2$\nor so", "x =", "9" * 300, "#N/A", [2]])
def test_the_dapo_rule_refuses_an_answer_that_no_response_could_match(tmp_path, answer):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Answer:", "answer": answer}])
    with pytest.raises(UserError, match=r"a\.jsonl, line 1: .*(the final answer alone|the answer is #N/A|or text)"):
        load(path, **DAPO_RULE)


def test_a_reward_of_the_users_own_turns_the_dapo_rule_off(tmp_path, warnings):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "1+1?", "answer": "1 + 1 = 2\n#### 2"}])
    assert shown(load(path, **DAPO_RULE, **{"task.reward": "own.py"})) == ["<s>[user]1+1?[assistant]"] and not warnings


@pytest.mark.parametrize(
    ("recipe", "text", "columns", "right", "wrong"),
    [
        (
            "aime",
            "What is 1+1? Finish with Answer: N",
            {
                "data_source": "math_dapo",
                "reward_model": {"ground_truth": "2", "style": "rule"},
                "extra_info": {"index": "0b5e"},
            },
            "Answer: 2",
            r"\boxed{2}",
        ),
        (
            "search_r1",
            "Use <search> if you must. Where does the Tagus end?\n",
            {
                "question": "where does the tagus end",
                "golden_answers": ["Lisbon"],
                "data_source": "nq",
                "reward_model": {"ground_truth": {"target": ["Lisboa", "Lisbon"]}, "style": "rule"},
                "extra_info": {"index": 0, "split": "test"},
                "metadata": None,
            },
            "<answer> Lisboa </answer>",
            "<answer> Porto </answer>",
        ),
        (
            "frontiercs",
            "Reply in a ```cpp block. Print at most twice the input.",
            {"data_source": "frontiercs", "reward_model": {"ground_truth": "double"}},
            cpp('scanf("%d", &n); printf("%d", 2 * n);'),
            cpp(""),
        ),
    ],
    ids=["aime", "search_r1", "frontiercs"],
)
def test_a_recipe_takes_a_file_in_the_authors_layout_unchanged(request, tmp_path, recipe, text, columns, right, wrong):
    if recipe == "frontiercs":
        request.getfixturevalue("compiler")
    table = pyarrow.Table.from_pylist([columns | {"prompt": [{"role": "user", "content": text}]}])
    pyarrow.parquet.write_table(table, path := tmp_path / "published.parquet", compression="zstd")
    config = load_config([recipe, f"data.train={path}", f"task.problems_dir={write_problems(tmp_path / 'problems')}"])
    tokenizer = tiny.make_tokenizer()
    prompts = Prompts(config, tokenizer, len(tokenizer), context_tokens=2**16)
    assert shown(prompts) == [f"<s>[user]{text}[assistant]"]

    (prompt,) = training(prompts)
    corpus = tiny.write_jsonl(tmp_path / "corpus.jsonl", [{"text": "A passage."}])
    config = config.with_changes({"task.corpus": str(corpus), "task.workers": 1})
    with closing(TaskRunner(config.task)) as workers:
        results = scores(workers, (prompt.problem, wrong), (prompt.problem, right))
    assert [score.reward for score in results] == config.task.reward_range
