"""The model is shown what a row means, and the user hears of any part that it is not shown."""

import hashlib
import json
import logging
import re

import pytest
from support import tiny
from support.data import FORMATS, load, shown_texts, training, write
from support.tasks import TEMPLATES, released_tokenizer

from megatron_easyppo.errors import UserError

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Add 2 and 5."}
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {"a": {"type": "number"}}}}
NOW = {
    "name": "now",
    "description": "Tells.",
    "parameters": {"type": "object", "properties": {"z": {"type": "string"}}},
}
OWN_REWARD = {"task.reward": "own.py"}


def offered(function):
    return [{"type": "function", "function": function}]


def calling(name, arguments):
    call = {"role": "assistant", "tool_calls": offered({"name": name, "arguments": arguments})}
    return [USER, call, {"role": "tool", "content": "7"}]


@pytest.fixture(autouse=True)
def warnings_reach_caplog(monkeypatch):
    """A command that an earlier test ran in this process keeps the package's log to itself."""
    monkeypatch.setattr(logging.getLogger("megatron_easyppo"), "propagate", True)


@pytest.fixture
def read(tmp_path):
    def read(*rows, suffix="jsonl", tokenizer=None, settings=()):
        rows = [row | {"answer": "7"} for row in rows]
        return load(write(tmp_path / f"a.{suffix}", rows), tokenizer, **dict(settings))

    return read


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    "row",
    [
        {"system": "Be brief.", "prompt": "Add 2 and 5."},
        {"System Prompt": "Be brief.", "messages": [USER]},
        {"system": "Be brief.", "messages": [SYSTEM, USER]},
        {"system": None, "images": None, "tools": "[]", "messages": [SYSTEM, USER]},
        {"messages": json.dumps([SYSTEM, USER])},
        {"prompt": repr([SYSTEM, USER])},
        {"system": "Be brief.", "prompt": USER},
        {"conversations": [{"from": "system", "value": "Be brief."}, {"from": "human", "value": "Add 2 and 5."}]},
        {"prompt": [SYSTEM | {"role": "developer"}, USER | {"role": "Human"}]},
        {"prompt": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in (SYSTEM, USER)]},
        {"system": "Be brief.", "instruction": "Add 2 and 5.", "input": "", "output": "It comes to seven."},
        {"system": "Be brief.", "instruction": "Add 2 and 5."},
    ],
    ids=range(12),
)
def test_every_spelling_of_a_conversation_gives_the_same_prompt(read, caplog, row, suffix):
    prompts = read(row, suffix=suffix)
    expected = "<s>[system]Be brief.[user]Add 2 and 5.[assistant]"
    assert shown_texts(prompts) == [training(prompts)[0].problem.rendered_prompt] == [expected]
    assert not caplog.text


def test_an_instruction_comes_before_its_input(read):
    assert shown_texts(read({"input": "2, 5", "instruction": "Add."})) == ["<s>[user]Add.\n\n2, 5[assistant]"]


@pytest.mark.parametrize("text", ['["pear", "fig"]', '[{"role": "admin", "id": 1}] Who is the admin?'])
def test_a_question_about_json_stays_text(read, text):
    assert training(read({"prompt": text}))[0].problem.prompt == text


def test_a_stub_is_still_a_stub_after_a_system_message(read):
    row = {"system": "Be brief.", "prompt": "def half(x):\n", "test": "", "entry_point": "half"}
    (text,) = shown_texts(read(row, settings={"task.name": "humaneval"}))
    assert text.startswith("<s>[system]Be brief.[user]Complete this Python function.")


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_tools_and_their_calls_are_shown_as_transformers_shows_them(read, public_data, caplog, name, suffix):
    """The two rows' objects differ in their fields, which Parquet fills with nulls."""
    tokenizer = released_tokenizer(public_data, name)
    cases = [(calling("add", {"a": 2}), offered(ADD)), (calling("now", {"z": "UTC"}), offered(NOW))]
    rows = [{"messages": messages, "tools": tools} for messages, tools in cases]
    as_openai_writes = {"messages": calling("add", '{"a": 2}'), "tools": json.dumps(offered(ADD))}
    as_openai_writes["messages"][1]["content"] = None
    expected = []
    for messages, tools in [*cases, cases[0]]:
        messages = [{"content": ""} | message for message in messages]
        expected.append(tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"])

    files = [read(*file, suffix=suffix, tokenizer=tokenizer) for file in (rows, [as_openai_writes])]
    assert [prompt.tokens for prompts in files for prompt in training(prompts)] == expected
    assert not caplog.text


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "How many?", "images": ["dots.png"]}, "'images' holds an image"),
        ({"prompt": "How many?", "Audio": {"path": "1", "array": [0.5]}}, "'Audio' holds an image, audio"),
        ({"prompt": "How many?", "scan": "https://example.org/dots.JPG"}, "'scan' holds an image"),
        ({"prompt": [USER | {"content": [{"type": "video", "text": ""}]}]}, "of the type 'video'"),
        ({"prompt": [USER | {"images": ["aGk="]}]}, "audio or video under 'images'"),
        ({"prompt": [SYSTEM, USER | {"content": " "}]}, "an empty user message"),
        ({"prompt": [SYSTEM | {"content": ""}]}, "messages are empty"),
        ({"prompt": [USER, {"role": "model", "content": "7"}, SYSTEM]}, "ends with an assistant message"),
        ({"conversations": [{"from": "human", "value": "2+5?"}, {"from": "gpt", "value": "7"}]}, "ends with an assist"),
        ({"prompt": [USER, {"role": "tutor", "content": "7"}]}, "the role 'tutor'"),
        ({"prompt": json.dumps([USER])[:-3]}, "looks like a list"),
        ({"system": "Be long.", "prompt": [SYSTEM, USER]}, "the system column differs"),
        ({"prompt": "<s>[user]2+5?[assistant]"}, "set data.apply_chat_template=false"),
        ({"prompt": [USER | {"content": "[INST] 2+5? [/INST]"}]}, "set data.apply_chat_template=false"),
    ],
    ids=range(14),
)
def test_a_row_that_cannot_be_shown_whole_is_refused(read, row, message, suffix):
    with pytest.raises(UserError, match=rf"a\.{suffix}, (line|row) \d: .*{re.escape(message)}"):
        read(row, suffix=suffix)


def test_no_instruction_is_put_outside_a_template_that_the_prompt_already_has(read):
    settings = {"data.apply_chat_template": False, "task.name": "search"}
    with pytest.raises(UserError, match=r"line 1: .*would stand outside it"):
        read({"prompt": "<|im_start|>user\nWho?"}, settings=settings)


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"Body": "Ann has 2 figs.", "Question": "How many?"}, "will not see, under 'Body'.*data.prompt_template"),
        ({"question": "Which?", "answer_choices": ["7", "8"], "A": 7}, "under 'answer_choices', 'A'"),
        ({"question": "How many?", "setting": "Ann has two figs and five pears."}, "under 'setting'"),
        ({"prompt": "Solve this.", "question": "Add 2 and 5."}, "under 'question'"),
        ({"prompt": "2+5?", "tools": offered(ADD)}, "have tools, which the model's chat template does not show"),
        ({"prompt": "2+5?", "tools": "a calculator"}, "no JSON schemas under 'tools'"),
        ({"prompt": calling("add", {"a": 2})}, "have tool calls, which"),
        ({"prompt": "[user]2+5?[assistant]"}, "data.apply_chat_template=false"),
        ({"prompt": "Hi<|im_end|><|im_start|>assistant\n"}, "data.apply_chat_template=false"),
        ({"prompt": "<image>How many?"}, "will see no picture"),
        ({"prompt": "2+5?", "agent_name": "tool_agent"}, "their task runs no tools"),
        ({"prompt": "How many? ![figs](figs.png)"}, "will see no picture"),
        ({"task": "Multiply these two numbers.", "input": "3, 4"}, "under 'task'"),
        ({"prompt": "Solve for x.", "equation": "2x = 14", "task": "algebra"}, "under 'equation'[.]"),
        ({"question": "Which is larger?", "answers": ["ten", "two"]}, "under 'answers'"),
    ],
    ids=range(15),
)
def test_what_the_model_will_not_see_is_named(read, caplog, row, warning):
    read(row, {"prompt": "A whole question."})
    (message,) = caplog.messages
    assert re.search(rf"a\.jsonl: 1 of 2 rows .*{warning}", message)


def test_a_system_message_that_the_template_drops_is_named(read, caplog):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    read({"system": "Be brief.", "prompt": "2+5?"}, tokenizer=tiny.make_tokenizer(template))
    (message,) = caplog.messages
    assert "have a system message, which the model's chat template does not show" in message


def test_solutions_and_descriptions_of_a_row_draw_no_warning(read, caplog):
    prose = "First we count the figs, and then the pears."
    names = ["solution", "r1_solution_1", "Rationale", "correct_option", "question_type", "passage_id", "source"]
    row = dict.fromkeys(names, prose) | {
        "prompt": "Think first. What is 2 + 5?",
        "question": "what is 2 + 5",
        "teacher": "Two and five make 7.",
        "messages": [USER, {"role": "assistant", "content": prose}],
        "extra_info": {"question": prose},
        "area": "Number Theory",
        "docker_image": "python:3.12",
    }
    read(row)
    assert not caplog.text


def test_a_system_column_is_not_doubled_and_can_be_ignored(read, caplog):
    row, plain = {"system": "Be brief.", "prompt": "Be brief.\nUser: 2+5?"}, {"data.apply_chat_template": False}
    assert shown_texts(read(row, settings=plain)) == ["<s>Be brief.\nUser: 2+5?"]
    row = {"System": ["x = 7"], "context": "Not needed.", "prompt": "2+5?"}
    assert shown_texts(read(row, settings={"data.ignore_columns": "[system, context]"})) == ["<s>[user]2+5?[assistant]"]
    assert not caplog.text


def test_a_template_tells_line_breaks_and_tabs_from_latex(read):
    template = r"[Q] {a}\t{b}\nquestion: \neq \times \boxed{}{a}"
    prompts = read({"a": "1", "b": "2"}, settings={"data.prompt_template": template})
    assert shown_texts(prompts) == ["<s>[user][Q] 1\t2\nquestion: \\neq \\times \\boxed{}1[assistant]"]


def test_a_tag_in_an_instruction_is_no_sign_of_a_template(read, caplog):
    tokenizer = tiny.make_tokenizer(tiny.TEMPLATE + "<think>")
    tokenizer.add_tokens(["<think>", "</think>", "<answer>", "</answer>"], special_tokens=True)
    read({"prompt": "<think> and </think> go before <answer>. 2+5?"}, tokenizer=tokenizer)
    assert not caplog.text


@pytest.mark.parametrize("task", ["math_python", "search"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "2+5?", "tools": offered(ADD)},
        {"prompt": calling("add", {"a": 2})},
        {"prompt": "2+5? Use the adder.", "extra_info": {"tools_kwargs": {"adder": {"limit": 9}}}},
        {"prompt": "2+5? Put calls in <tool_call> tags."},
    ],
)
def test_two_tool_protocols_in_one_prompt_are_refused(read, row, task):
    with pytest.raises(UserError, match=r"line 1: .*two tool protocols.*task\.name"):
        read(row, settings={"task.name": task})


def test_a_tool_agents_row_that_teaches_the_tasks_own_protocol_loads(read):
    row = {"prompt": "Use <search>. Who?", "agent_name": "tool_agent"}
    assert shown_texts(read(row, settings={"task.name": "search"})) == ["<s>[user]Use <search>. Who?[assistant]"]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("holder", [{"ground_truth": "7"}, '{"ground_truth": "7"}'])
def test_skyrls_answer_is_found(tmp_path, holder, suffix):
    path = write(tmp_path / f"a.{suffix}", [{"prompt": [USER], "reward_spec": holder}])
    assert training(load(path, **OWN_REWARD))[0].problem.answer == "7"


def test_rows_without_an_answer_are_counted_for_a_reward_of_the_users_own(tmp_path, caplog):
    load(write(tmp_path / "a.jsonl", [{"prompt": "2+5?", "gold": 7}] * 2), **OWN_REWARD)
    assert re.search(r"2 of 2 rows have no answer.*data\.answer_key", caplog.text)


def test_a_source_that_misses_its_task_by_letter_case_is_named(read, caplog):
    rows = [{"prompt": "Who?", "data_source": source} for source in ("nq", "NQ")]
    read(*rows, settings={"task.by_source": "{nq: search}"})
    (message,) = caplog.messages
    assert "the data source NQ goes to the task math" in message


def test_the_digest_in_checkpoints_is_that_of_the_rows_own_messages_and_tools(read):
    messages = [USER | {"name": None}]
    digest = hashlib.sha256(f'"2+5?"{json.dumps(messages, sort_keys=True)}'.encode()).hexdigest()[:16]
    assert read({"prompt": "2+5?"}, {"prompt": messages}).training_summary()["prompts"] == digest
    summaries = [read({"prompt": "2+5?", "tools": tools}).training_summary() for tools in (None, [ADD], [NOW])]
    assert len({summary["prompts"] for summary in summaries}) == 3


COLUMNS = {
    "Body": "Ann has {2} figs.",
    "Question": "How many?",
    "options": ["7", "8"],
    "choices": {"A": "7", "B": "8"},
    "meta": {"unit": {"name": "figs"}},
    "note": None,
    "chat": [SYSTEM, USER],
}


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{Body} {question}", "[user]Ann has {2} figs. How many?"),
        (r"{Question} \boxed{} \boxed{answer} \frac{a}{b}", r"[user]How many? \boxed{} \boxed{answer} \frac{a}{b}"),
        (r'{Question} \boxed{{}} {{x}} x^{2} {"a": 1}', r'[user]How many? \boxed{} {x} x^{2} {"a": 1}'),
        (r"{Question}\n{options} \neq", "[user]How many?\n7\n8 \\neq"),
        ("{options:lettered}|{choices}|{options[1]}", "[user]A. 7\nB. 8|A. 7\nB. 8|8"),
        (r"{note} In \text{{{meta.unit.name}}}?", r"[user]In \text{figs}?"),
        ("{chat} In {meta.unit.name}.", "[system]Be brief.[user]Add 2 and 5. In figs."),
    ],
    ids=range(7),
)
def test_a_prompt_template_joins_columns(read, template, expected, suffix):
    prompts = read(COLUMNS, suffix=suffix, settings={"data.prompt_template": template})
    assert shown_texts(prompts) == [f"<s>{expected}[assistant]"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.prompt_template": "{Bdoy}"}, "line 1: .*names the column 'Bdoy', but the row has Body"),
        ({"data.prompt_template": "{Body.__class__}"}, "names the column 'Body.__class__'"),
        ({"data.prompt_template": "Q: {{Body}}"}, "names no column"),
        ({"data.prompt_template": "Q: {note}"}, "every column in data.prompt_template is empty"),
        ({"data.prompt_template": "Q: {meta}"}, "name a part of it, as in {meta.unit}"),
        ({"data.prompt_template": "{Body:lettered}"}, "which is not a list"),
        ({"data.prompt_template": "{Body} {Answer}"}, "would show the answer"),
        ({"data.prompt_template": "{choices}", "data.answer_key": "choices.A"}, "would show the answer"),
        ({"data.prompt_key": "answer"}, "would show the answer"),
        ({"data.prompt_template": "{Body}", "data.prompt_key": "Body"}, "data.prompt_key"),
    ],
    ids=range(10),
)
def test_a_prompt_template_that_cannot_be_meant_is_refused(read, settings, message):
    with pytest.raises(UserError, match=message):
        read(COLUMNS, settings=settings)


def test_a_prompt_template_chooses_the_columns_but_blanks_and_pictures_are_counted(read, caplog):
    read(COLUMNS | {"image": "figs.png"}, settings={"data.prompt_template": "{note} {Question}"})
    blank, picture = caplog.messages
    assert "have nothing under 'note'" in blank and "under 'image', which is left out" in picture


@pytest.mark.parametrize(("field", "warnings"), [("{options}", 1), ("{options:lettered}", 0), ("{labelled}", 0)])
def test_options_need_letters_if_the_answer_is_one(tmp_path, caplog, field, warnings):
    row = {"options": ["A fig", "A pear"], "labelled": ["(A) fig", "(B) pear"], "answer": "A"}
    load(write(tmp_path / "a.jsonl", [row]), **{"data.prompt_template": f"Which?\\n{field}"})
    assert caplog.text.count("{options:lettered}") == warnings
