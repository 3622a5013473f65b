"""An engine that needs no weights, so that `check` can play an episode on a login node."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from megatron_easyppo.data.chat import ChatFormat
from megatron_easyppo.data.conversation import ToolCall
from megatron_easyppo.sampling.engine import OpenStream, Weights
from megatron_easyppo.sampling.requests import Completion, Request, StopRule
from megatron_easyppo.weights.tokenizer import end_of_turn_token

_EXAMPLES = {"string": "1", "integer": 1, "number": 1, "boolean": False, "array": [], "object": {}, "null": None}


class StandIn:
    """A scripted engine that calls each tool once, with placeholder arguments, and then gives a fixed answer."""

    def __init__(self, chat: ChatFormat, stop_tokens: list[int], answer: str) -> None:
        self._chat = chat
        self._stop_rule = StopRule(chat.tokenizer, stop_tokens)
        self._end = end if (end := end_of_turn_token(chat.tokenizer)) in stop_tokens else stop_tokens[0]
        self._answer = answer
        self._called: set[str] = set()

    def load(self, weights: Weights, version: int = 0) -> None:
        raise NotImplementedError("the stand-in has no weights")

    @asynccontextmanager
    async def sampling(self) -> AsyncIterator[OpenStream]:
        yield lambda group, is_agent=False: self

    async def generate(self, request: Request) -> Completion:
        functions = [tool.get("function", tool) for tool in request.tools]
        text = self._answer
        if function := next((each for each in functions if each["name"] not in self._called), None):
            self._called.add(function["name"])
            text = self._chat.render_tool_call(ToolCall(function["name"], _example(function.get("parameters")) or {}))
        text = ("\n</think>\n\n" if self._chat.reply_opening else "") + text.rpartition("</think>")[2].lstrip()
        tokens: list[int] = []
        for token in [*self._chat.tokenizer.encode(text, add_special_tokens=False), self._end]:
            tokens.append(token)
            if len(tokens) == request.params.max_tokens or self._stop_rule.has_stopped(tokens, request.params):
                break
        return Completion(tokens, [0.0] * len(tokens), [0] * len(tokens))

    def close(self) -> None:
        pass


def _example(schema: Any) -> Any:
    """A value that a JSON schema allows, if the schema is a simple one."""
    match schema:
        case {"enum": [first, *_]} | {"const": first} | {"default": first}:
            return first
        case {"anyOf": [first, *_]} | {"oneOf": [first, *_]}:
            return _example(first)
        case {"properties": dict(properties)}:
            return {name: _example(properties.get(name, {})) for name in schema.get("required", [])}
        case {"type": str(kind)} | {"type": [str(kind), *_]}:
            return _EXAMPLES.get(kind)
    return _EXAMPLES["string"] if schema is not None else None
