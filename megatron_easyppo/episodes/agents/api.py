"""OpenAI's chat completions API: what a request asks for, and the form of a reply and of an error."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from megatron_easyppo.tasks.agent_session import MODEL_NAME

type Json = dict[str, Any]

_MAX_STOP_STRINGS = 64
_MAX_STOP_CHARACTERS = 256
_HONOURED = {"model", "tools", "max_tokens", "max_completion_tokens", "stop", "stream", "stream_options"}
_WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
# The run's own values replace these. Each is listed with the value that would change nothing.
_OVERRIDDEN: Json = {"top_k": -1, "min_p": 0, "frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
_OVERRIDDEN |= {"logit_bias": {}, "min_tokens": 0, "seed": None, "reasoning_effort": None, "verbosity": None}
_FORCES_A_FORMAT = "as a forced format would sample from another distribution than the policy's"
# By parameter, the values that can be honoured, and the reason why no other can.
_RESTRICTED: dict[str, tuple[list[Any], str]] = {
    "tool_choice": (["auto", "none"], f'must be "auto" or "none", {_FORCES_A_FORMAT}'),
    "response_format": ([{"type": "text"}], f"must be text, {_FORCES_A_FORMAT}"),
    "parallel_tool_calls": ([True, False], "must be true or false"),
    "n": ([1], "must be 1; for several samples, send the request several times"),
    "logprobs": ([False], "is not supported"),
    "top_logprobs": ([0], "is not supported"),
    "modalities": ([["text"]], "must be text alone"),
}


class ApiError(Exception):
    def __init__(self, message: str, code: str = "invalid_value", param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


def context_is_full(window: int, tokens: str) -> ApiError:
    """The error for messages that leave no room for a reply. Harnesses recognise it by its code or its first words."""
    message = f"This model's maximum context length is {window} tokens. However, your messages have {tokens} tokens."
    return ApiError(f"{message} Shorten them, so that a reply fits.", "context_length_exceeded", "messages")


# Every request repeats its whole conversation, so its messages are decoded and hashed without any Python code.
class Part(msgspec.Struct, frozen=True, gc=False):
    type: str
    text: str = ""


class Function(msgspec.Struct, frozen=True, gc=False):
    name: str
    arguments: str = ""  # as JSON


class FunctionCall(msgspec.Struct, frozen=True, gc=False):
    function: Function
    id: str | None = None
    type: Literal["function"] = "function"


class Message(msgspec.Struct, frozen=True, gc=False):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | tuple[Part, ...] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: tuple[FunctionCall, ...] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for the same
    audio: None = None  # these two are named only so that a value is refused
    function_call: None = None

    @property
    def text(self) -> str:
        if not isinstance(self.content, tuple):
            return self.content or ""
        if other := next((part.type for part in self.content if part.type != "text"), None):
            message = f"A message has a part of the type {other!r:.100}, but the model reads only text."
            raise ApiError(message, "unsupported_value", "messages")
        return "\n".join(part.text for part in self.content)


_PARAMETERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_MESSAGES = msgspec.json.Decoder(Annotated[list[Message], msgspec.Meta(min_length=1)])


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    tools: list[Json]
    most_tool_calls: int | None
    max_tokens: int | None
    stop: tuple[str, ...]
    is_streamed: bool
    streams_usage: bool
    overridden: list[str]  # the names of the parameters that the run's own replace


def read_request(data: bytes, sampling: Json, template_args: Json) -> ChatRequest:
    """Parse and validate a request's body. `sampling` has the run's temperature and top_p."""
    try:
        encoded = _PARAMETERS.decode(data)
        body = {name: msgspec.json.decode(value) for name, value in encoded.items() if name != "messages"}
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The request must be a JSON object: {error}", "invalid_json") from None
    try:
        messages = _MESSAGES.decode(encoded.get("messages", b"[]"))
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The messages are not valid: {error!s:.300}", param="messages") from None
    body = {name: value for name, value in body.items() if value is not None}
    if body.get("model") != MODEL_NAME:
        message = f"The model {body.get('model')!r:.100} does not exist here. Use session.model, which is {MODEL_NAME}."
        raise ApiError(message, "model_not_found", "model", status=404)
    neutral = _OVERRIDDEN | sampling
    for name in body.keys() - _HONOURED - _WITHOUT_EFFECT - neutral.keys():
        _require_supported(name, body[name], template_args)
    options = body.get("stream_options")
    single_call = None if body.get("parallel_tool_calls", True) else 1
    return ChatRequest(
        messages=messages,
        tools=_read_tools(body.get("tools", [])),
        most_tool_calls=0 if body.get("tool_choice") == "none" else single_call,
        max_tokens=_read_limit(body),
        stop=_read_stop(body.get("stop", [])),
        is_streamed=bool(body.get("stream")),
        streams_usage=isinstance(options, dict) and bool(options.get("include_usage")),
        overridden=[name for name, value in neutral.items() if body.get(name, value) != value],
    )


def completion(name: str, message: Message, finish_reason: str, prompt_tokens: int, reply_tokens: int) -> Json:
    reply: Json = {"role": "assistant", "content": message.content or (None if message.tool_calls else "")}
    if message.reasoning_content:
        reply["reasoning_content"] = message.reasoning_content
    if message.tool_calls:
        reply["tool_calls"] = msgspec.to_builtins(message.tool_calls)
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": reply_tokens}
    return {
        "id": name,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL_NAME,
        "choices": [{"index": 0, "message": reply, "finish_reason": finish_reason, "logprobs": None}],
        "usage": usage | {"total_tokens": prompt_tokens + reply_tokens},
    }


def chunks(whole: Json, with_usage: bool) -> Iterator[Json]:
    """A finished completion as the events of a stream."""
    (choice,), head = whole["choices"], {name: whole[name] for name in ("id", "created", "model")}
    head["object"], message = "chat.completion.chunk", choice["message"]
    deltas: list[Json] = [{"role": "assistant", "content": ""}]
    deltas += [{name: message[name]} for name in ("reasoning_content", "content") if message.get(name)]
    deltas += [{"tool_calls": [call | {"index": index}]} for index, call in enumerate(message.get("tool_calls", []))]
    for delta in deltas:
        yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield head | {"choices": [], "usage": whole["usage"]}


def _require_supported(name: str, value: Any, template_args: Json) -> None:
    if name == "chat_template_kwargs":
        if not (isinstance(value, dict) and value.items() <= template_args.items()):
            reason = "must agree with the run's data.template_args: set the chat template's variables there"
            raise ApiError(f"{name} {reason}.", "unsupported_value", name)
    elif name not in _RESTRICTED:
        raise ApiError(f"The parameter {name!r:.100} is not supported.", "unsupported_parameter", name[:100])
    elif value not in _RESTRICTED[name][0]:
        raise ApiError(f"{name} {_RESTRICTED[name][1]}.", "unsupported_value", name)


def _read_tools(tools: Any) -> list[Json]:
    def is_a_function(tool: Any) -> bool:
        match tool:
            case {"type": "function", "function": {"name": str(name)}}:
                return bool(name)
        return False

    if not (isinstance(tools, list) and all(map(is_a_function, tools))):
        raise ApiError('Each tool must be {"type": "function", "function": {"name": ...}}.', param="tools")
    return tools


def _read_limit(body: Json) -> int | None:
    limit = body.get("max_completion_tokens", body.get("max_tokens"))
    if limit is not None and not (type(limit) is int and limit > 0):
        raise ApiError("The limit on a reply's tokens must be a whole number of at least 1.", param="max_tokens")
    return limit


def _read_stop(stop: Any) -> tuple[str, ...]:
    strings = stop if isinstance(stop, list) else [stop]
    are_texts = all(isinstance(each, str) and len(each) <= _MAX_STOP_CHARACTERS for each in strings)
    if len(strings) > _MAX_STOP_STRINGS or not are_texts:
        limits = f"at most {_MAX_STOP_STRINGS} strings of up to {_MAX_STOP_CHARACTERS} characters"
        raise ApiError(f"stop must be {limits}.", param="stop")
    return tuple(filter(None, strings))
