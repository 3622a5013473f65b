"""Rows become the right tokens, under each template and each rule for the answer."""

import io
import json
from contextlib import closing

import pyarrow
import pyarrow.parquet
import pytest
import sentencepiece
from support import tiny
from support.data import CHAT, GOOD, load, training
from support.problems import cpp, write_problems
from support.ranks import config_from
from support.tasks import TEMPLATES, released_tokenizer, scores

from megatron_easyppo.config import load_config
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.tasks.runner import TaskRunner
from megatron_easyppo.weights.folder import ModelFolder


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
