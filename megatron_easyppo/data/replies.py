"""Parsing the model's turn into its content, reasoning and tool calls, with transformers' response parser."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from megatron_easyppo.data.chat import ChatFormat
from megatron_easyppo.data.conversation import ToolCall

_TEXT_FIELDS: dict[str, Any] = {
    # Only a message's beginning is reasoning. Later on, the model may just mention the tag.
    "reasoning_content": {"open_pattern": r"\A\s*<think>", "close": "</think>"},
    "content": {"repeats": True, "join": "", "content_args": {"strip": False}},
}
_JSON_IN_TAGS = {  # Qwen2.5, Qwen3 and Hermes
    "open": "<tool_call>",
    "close": "</tool_call>",
    "content": "json",
    "transform": {"function": {"name": "{content.name}", "arguments": "{content.arguments}"}},
}
_PARAMETERS_IN_TAGS = {  # Qwen3.5. Without its form or its end, a call has no `name`, so the transform refuses it.
    "open_pattern": r"<tool_call>(?:\s*<function=(?P<name>[^>\n]+)>(?=\s*(?:<parameter=.*?)?</function>))?",
    "close_pattern": r"</function>(?:\s*</tool_call>)?",
    "content": "xml-inline",
    # Only the template's own line breaks go, since an argument may be indented code.
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?(?:</parameter>|\Z)"},
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
}
_KEYS_AND_VALUES_IN_TAGS = {  # GLM-4.5. A call without its end has no `name` here either.
    "open_pattern": r"<tool_call>(?:\s*(?P<name>[^\s<{]+)(?=\s*(?:<arg_key>.*?</arg_value>\s*)?</tool_call>))?",
    "close": "</tool_call>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"},
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
}
_BARE_JSON = {  # Llama 3.1, whose whole message is the call
    "open_pattern": r'\A\s*(?:<\|python_tag\|>|(?=\{\s*"(?:name|type)".*?"(?:parameters|arguments)"))',
    "content": "json",
    "transform": {"function": {"name": "{content.name}", "arguments": "{content.parameters}"}},
}
_NAME_IN_A_CALL = re.compile(r'(?:"name"\s*:\s*"|<function=|<tool_call>(?=\w))([^"<>\n]+)')
_EXAMPLE = ToolCall("example_tool", {"text": "a b"})

NO_TOOL_CALLS = (
    "this model's chat template does not show tools, or writes their calls in a form that cannot be read; the "
    "supported forms are those of Qwen2.5, Qwen3, Qwen3.5, GLM-4.5 and Llama 3.1, and any that the tokenizer's "
    "response_template describes"
)


@dataclass(frozen=True)
class Reply:
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class ReplyParser:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat

    @property
    def reads_tool_calls(self) -> bool:
        return self._with_calls is not None

    def parse(self, text: str, tools: Sequence[dict[str, Any]] = ()) -> Reply:
        """Parse a turn. Tool calls are read only if there are `tools`, and any malformed one gives one failed call."""
        text = self._chat.reply_opening + text
        if not (tools and self._with_calls):
            return self._without_calls(text)
        try:
            return _read(text, self._with_calls, tools)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            reply = self._without_calls(text)
            offered = [tool.get("function", tool).get("name") for tool in tools]
            name = next((name for name in _NAME_IN_A_CALL.findall(reply.content) if name in offered), "")
            return Reply(reply.content, reply.reasoning, (ToolCall(name, {}, _describe(error)),))

    def _without_calls(self, text: str) -> Reply:
        return _read(text, self._text_only, ()) if text.lstrip().startswith("<think>") else Reply(text)

    @cached_property
    def _text_only(self) -> ResponseTemplate:
        return _template(_TEXT_FIELDS)

    @cached_property
    def _with_calls(self) -> ResponseTemplate | None:
        """The first response template that can parse a tool call as the chat template writes it, or None."""
        forms = (_JSON_IN_TAGS, _PARAMETERS_IN_TAGS, _KEYS_AND_VALUES_IN_TAGS, _BARE_JSON)
        templates = [_template(_TEXT_FIELDS | {"tool_calls": form | {"repeats": True}}) for form in forms]
        for template in filter(None, [*templates, getattr(self._chat.tokenizer, "response_template", None)]):
            with suppress(Exception):  # a chat template can raise anything
                template = load_response_template(template)
                if _read(self._chat.render_tool_call(_EXAMPLE), template, ()).tool_calls == (_EXAMPLE,):
                    return template
        return None


def _template(fields: dict[str, Any]) -> ResponseTemplate:
    # The parser is given the turn alone, so it has no use for the anchor that it requires.
    return load_response_template({"start_anchor_pattern": r"\A", "fields": fields})


def _read(text: str, template: ResponseTemplate, tools: Sequence[dict[str, Any]]) -> Reply:
    message = parse_response(text, template, prefix="", tools=list(map(_with_references_resolved, tools)))
    calls = tuple(_tool_call(**call["function"]) for call in message.get("tool_calls", ()))
    reasoning = message.get("reasoning_content") or message.get("thinking") or ""
    return Reply(message.get("content", "").strip(), reasoning, calls)


def _with_references_resolved(tool: dict[str, Any]) -> dict[str, Any]:
    """Inline each `$ref` in a tool's schema, since the parser takes argument types from it but follows no `$ref`."""

    def resolved(schema: Any, definitions: dict[str, Any]) -> Any:
        match schema:
            case {"$ref": str(reference)}:
                return definitions.get(reference.rpartition("/")[2], schema)
            case {"anyOf": list(choices)} | {"oneOf": list(choices)} | {"allOf": list(choices)}:
                return {"anyOf": [resolved(choice, definitions) for choice in choices]}
        return schema

    match function := tool.get("function", tool):
        case {"parameters": {"properties": dict(properties), "$defs": dict(own)}} | {
            "parameters": {"properties": dict(properties), "definitions": dict(own)}
        }:
            return function | {"parameters": {"properties": {name: resolved(p, own) for name, p in properties.items()}}}
    return tool


def _tool_call(name: Any, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):  # as the OpenAI API writes them
        arguments = json.loads(arguments)
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError
    return ToolCall(name, arguments)


def _describe(error: Exception) -> str:
    """Why a tool call could not be parsed, in words for the model. The parser's own message would quote the call."""
    cause = error.__cause__ or error
    if isinstance(cause, json.JSONDecodeError):
        return f"it is not valid JSON ({cause})"
    return "it needs a tool's name and its arguments, complete and in the form that you were shown"
