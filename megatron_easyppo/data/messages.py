"""Converting messages and tools from the formats of OpenAI, ShareGPT and others to the one that chat templates take."""

import json
import re
from typing import Any

from megatron_easyppo.data.conversation import Chat, as_messages
from megatron_easyppo.data.lookup import find, folded, has_column, value_of
from megatron_easyppo.data.unseen import TEXT_ONLY, media_column
from megatron_easyppo.data.values import is_empty, parsed

_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_OTHER_ROLE_NAMES = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "model", "bot", "chatbot", "ai", "function_call"),
    "tool": ("function", "observation", "function_response", "tool_response"),
    "ipython": (),  # Llama's own name for a tool
}
_ROLES = {name: role for role, others in _OTHER_ROLE_NAMES.items() for name in (role, *others)}
_TEXT_PART_TYPES = (None, "text", "input_text", "output_text")
_MESSAGES_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_MESSAGE_FORM = "each of the prompt's messages must have a role and text content"


def read_chat(prompt: Any) -> Chat:
    if isinstance(prompt, str) and not holds_messages(prompt):
        if _MESSAGES_START.match(prompt) and not re.search(r"\]\s+\w[^\]]*\Z", prompt):  # unless a question follows
            raise ValueError("the prompt looks like a list of messages, but is not JSON")
        return prompt
    listed = _as_list(prompt)
    if not (isinstance(prompt, str | list) or holds_messages(prompt)) or not listed:
        raise ValueError("the prompt must be text, or a list of messages that each have a role and text content")
    messages = [_read_message(message) for message in listed]
    roles = [message["role"] for message in messages if message["role"] != "system"]
    if roles[-1:] == ["assistant"]:
        raise ValueError(
            "the prompt ends with an assistant message, which would show the model an answer; remove that message, "
            "and keep the answer in a column of its own (data.answer_key)"
        )
    if all(is_empty(message["content"]) for message in messages):
        raise ValueError("the prompt's messages are empty")
    return messages


def holds_messages(value: Any) -> bool:
    """Whether the value is a message, a list of messages, or the JSON text of either."""
    first = next(iter(_as_list(value)), None)
    return isinstance(first, dict) and has_column(first, _ROLE_KEYS) and has_column(first, _CONTENT_KEYS)


def with_system_message(prompt: Chat, text: str) -> Chat:
    messages = as_messages(prompt)
    own = [message["content"].strip() for message in messages if message["role"] == "system"]
    is_in_the_prompt = not own and text.strip() in messages[0]["content"]
    if is_in_the_prompt or any(text.strip() in content for content in own):
        return prompt
    if any(own):
        raise ValueError(
            "the system column differs from the prompt's own system message; "
            "keep one of the two, or name the column in data.ignore_columns"
        )
    return [{"role": "system", "content": text}, *(message for message in messages if message["role"] != "system")]


def read_objects(value: Any) -> list[dict[str, Any]] | None:
    """Read one or a list of tools or tool calls, each perhaps as JSON text. Returns None for any other value."""
    if is_empty(value) or (isinstance(value, str) and value.strip() in ("[]", "{}", "null")):
        return []
    objects = [parsed(item) for item in _as_list(value)]
    return objects if all(isinstance(item, dict) for item in objects) else None


def _as_list(value: Any) -> list[Any]:
    value = parsed(value)
    return value if isinstance(value, list) else [value]


def _read_message(message: Any) -> dict[str, Any]:
    message = parsed(message)
    if not isinstance(message, dict) or not isinstance(name := value_of(message, *_ROLE_KEYS), str):
        raise ValueError(_MESSAGE_FORM)
    if (role := _ROLES.get(folded(name))) is None:
        raise ValueError(f"a message has the role {name!r}, which is none of system, user, assistant and tool")
    if media := media_column(message):
        raise ValueError(f"a message has an image, audio or video under {media!r}, but {TEXT_ONLY}")

    content = find(message, _CONTENT_KEYS)
    if folded(name) == "function_call" and content and (functions := read_objects(content.value)):  # ShareGPT's form
        return {"role": role, "content": "", "tool_calls": [{"type": "function", "function": f} for f in functions]}
    calls = read_objects(message.get("tool_calls"))
    if calls is None:
        raise ValueError("a message's tool_calls must be a list of objects")
    if not (content or calls):
        raise ValueError(_MESSAGE_FORM)
    text = _text_of(content.value if content else None, role)
    # An empty system message turns off a template's own, and a tool may print nothing.
    if is_empty(text) and role in ("user", "assistant") and not calls:
        raise ValueError(f"the prompt has an empty {role} message")

    others = {key: value for key, value in message.items() if key not in ("from", "value", "parts")}
    if calls or isinstance(others.get("tool_calls"), str | float):
        others["tool_calls"] = calls
    return others | {"role": role, "content": text}


def _text_of(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    is_parts = isinstance(content, list) and all(_is_part(part) for part in content)
    if is_parts:
        return "".join(map(_text_of_part, content))
    if is_empty(content):
        return ""
    if role in ("tool", "ipython"):
        return json.dumps(content, ensure_ascii=False, default=str)
    raise ValueError(_MESSAGE_FORM)


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and ("type" in part or "text" in part or media_column(part) is not None)


def _text_of_part(part: dict[str, Any]) -> str:
    kind = part["type"] if part.get("type") not in _TEXT_PART_TYPES else media_column(part)
    if kind:
        raise ValueError(f"a message has a part of the type {kind!r}, but {TEXT_ONLY}")
    if not isinstance(part.get("text"), str):
        raise ValueError(_MESSAGE_FORM)
    return part["text"]
