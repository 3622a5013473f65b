"""Tool calls and reasoning in a turn's text, in the forms that the released models' templates write."""

import pytest
from support import tiny
from support.agents import TEMPLATE, tool
from support.tasks import TEMPLATES, released_tokenizer

from megatron_easyppo import ToolCall
from megatron_easyppo.data.chat import ChatFormat
from megatron_easyppo.data.replies import Reply, ReplyParser

TOOLS = [tool("run", code="string", times="integer", flags="array"), tool("run_all")]
ARGUMENTS = {"code": '  if x:\n\tprint("<é>")\n', "times": 3, "flags": ["a", 1]}
JSON_TEXT = '{"code": "  if x:\\n\\tprint(\\"<é>\\")\\n", "times": 3, "flags": ["a", 1]}'
HERMES = f'<tool_call>\n{{"name": "run", "arguments": {JSON_TEXT}}}\n</tool_call>'
XML = (
    '<tool_call>\n<function=run>\n<parameter=code>\n  if x:\n\tprint("<é>")\n\n</parameter>\n'
    '<parameter=times>\n3\n</parameter>\n<parameter=flags>\n["a", 1]\n</parameter>\n</function>\n</tool_call>'
)
LLAMA = f'{{"name": "run", "parameters": {JSON_TEXT}}}'
CALL = ToolCall("run", ARGUMENTS)


def parser_for(public_data, name):
    return ReplyParser(ChatFormat(released_tokenizer(public_data, name), True))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen2_5", f"Let me see.\n{HERMES}\n{HERMES}", Reply("Let me see.", "", (CALL, CALL))),
        ("qwen2_5", "  It is 4.\n", Reply("It is 4.")),
        ("qwen3", f"<think>\nOr {HERMES}?\n</think>\n\n{HERMES}", Reply("", f"Or {HERMES}?", (CALL,))),
        ("qwen3", "<think>\nAnd so", Reply("", "And so")),
        ("qwen3", "Write <think> first.", Reply("Write <think> first.")),
        ("qwen3_5_think", f"Hm.\n</think>\n\nSo:\n\n{XML}\n{XML}", Reply("So:", "Hm.", (CALL, CALL))),
        ("qwen3_5_nothink", XML, Reply("", "", (CALL,))),
        ("llama3_1", LLAMA, Reply("", "", (CALL,))),
        ("llama3_1", f"<|python_tag|>{LLAMA}", Reply("", "", (CALL,))),
        ("llama3_1", '{"name": "Al", "job": "run"}', Reply('{"name": "Al", "job": "run"}')),
    ],
)
def test_a_turn_is_read_as_its_model_means_it(public_data, name, text, expected):
    assert parser_for(public_data, name).parse(text, TOOLS) == expected


@pytest.mark.parametrize(
    ("name", "text", "named", "reason"),
    [
        ("qwen2_5", '<tool_call>{"name": "run_all", "arguments": {1}}</tool_call>', "run_all", "not valid JSON"),
        ("qwen2_5", HERMES[:40], "run", "not valid JSON"),
        ("qwen2_5", '<tool_call>{"arguments": {}}</tool_call>', "", "needs a tool's name"),
        ("qwen2_5", '<tool_call>{"name": "run", "arguments": [1]}</tool_call>', "run", "needs a tool's name"),
        ("qwen2_5", f"<tool_call>{'[' * 100_000}</tool_call>", "", "needs a tool's name"),
        ("qwen3_5_nothink", XML[:60], "run", "complete"),
        ("qwen3_5_nothink", HERMES, "run", "in the form that you were shown"),
        ("qwen3_5_nothink", '<tool_call><function=run>{"code": "1"}</function></tool_call>', "run", "in the form"),
        ("qwen2_5", 'I run it: <tool_call>{"name": "rm", "arguments": {1}}</tool_call>', "", "not valid JSON"),
        ("llama3_1", LLAMA[:-1], "run", "not valid JSON"),
    ],
    ids=range(10),
)
def test_a_malformed_call_is_a_call_with_an_error(public_data, name, text, named, reason):
    (call,) = parser_for(public_data, name).parse(text, TOOLS).tool_calls
    assert call.name == named and reason in call.error


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_is_only_text_where_no_tool_was_offered(public_data, name):
    text = "</think>" * (name == "qwen3_5_think") + HERMES
    assert parser_for(public_data, name).parse(text) == Reply(HERMES)


@pytest.mark.parametrize(
    "schema", [{"$ref": "#/$defs/Point"}, {"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]}]
)
def test_a_nested_models_argument_is_read_as_an_object(public_data, schema):
    parameters = {"properties": {"at": schema}, "$defs": {"Point": {"type": "object"}}}
    text = '<tool_call>\n<function=go>\n<parameter=at>\n{"x": 1}\n</parameter>\n</function>\n</tool_call>'
    reply = parser_for(public_data, "qwen3_5_nothink").parse(
        text, [{"function": {"name": "go", "parameters": parameters}}]
    )
    assert reply.tool_calls == (ToolCall("go", {"at": {"x": 1}}),)


def test_a_template_without_tools_or_with_an_unknown_form_of_call_has_no_parser():
    def reads_calls(template):
        return ReplyParser(ChatFormat(tiny.make_tokenizer(template), True)).reads_tool_calls

    assert reads_calls(TEMPLATE)
    assert not any(map(reads_calls, [None, tiny.TEMPLATE, TEMPLATE.replace("tool_call>", "invoke>")]))


def test_a_tokenizers_own_response_template_is_used():
    tokenizer = tiny.make_tokenizer(TEMPLATE.replace("tool_call>", "invoke>"))
    calls = {"open": "<invoke>", "close": "</invoke>", "content": "json", "transform": {"function": "{content}"}}
    fields = {"tool_calls": calls | {"repeats": True}, "content": {}}
    tokenizer.response_template = {"start_anchor": "[assistant]", "fields": fields}
    reply = ReplyParser(ChatFormat(tokenizer, True)).parse(HERMES.replace("tool_call>", "invoke>"), TOOLS)
    assert reply.tool_calls == (CALL,)


def test_glms_calls_are_read():
    template = (
        "{{ tools | tojson if tools }}{% for message in messages %}[{{ message.role }}]{{ message.content }}"
        "{% for call in message.tool_calls %}\n<tool_call>{{ call.function.name }}\n"
        "{% for key, value in call.function.arguments.items() %}"
        "<arg_key>{{ key }}</arg_key>\n<arg_value>{{ value }}</arg_value>\n{% endfor %}</tool_call>{% endfor %}"
        "{% endfor %}[assistant]"
    )
    parser = ReplyParser(ChatFormat(tiny.make_tokenizer(template), True))
    texts = ARGUMENTS | {"flags": '["a", 1]'}
    pairs = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in texts.items())
    text = f"\n<think>Hm.</think>\nSo:\n<tool_call>run\n{pairs}</tool_call>\n<tool_call>run_all\n</tool_call>"
    assert parser.parse(text, TOOLS) == Reply("So:", "Hm.", (CALL, ToolCall("run_all", {})))
    (cut_off,) = parser.parse(text[:70], TOOLS).tool_calls
    assert cut_off.name == "run" and "complete" in cut_off.error
