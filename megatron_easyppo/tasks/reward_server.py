"""The client of a reward model that a server runs: `vllm serve` of a sequence classifier with one output."""

import json
import math
from typing import Any
from urllib.parse import urlsplit

from megatron_easyppo.config.secrets import without_secrets
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.services import fetch_json, with_route

_ROUTE = "/classify"
_OPTIONS = {
    "use_activation": False,  # vLLM would otherwise apply a sigmoid
    "add_generation_prompt": False,
    "add_special_tokens": False,  # the chat template writes its own
}
_TEST_CONVERSATION = [
    {"role": "user", "content": "What is the capital of France?"},
    {"role": "assistant", "content": "It is Paris."},
]
_TEST_SECONDS = 60
_SCORE_SECONDS = 10**6  # the caller applies task.timeout_seconds, which is at most this


class RewardServer:
    def __init__(self, url: str) -> None:
        """`url` may be the server's base URL, or may end in /v1 or /classify."""
        parts = urlsplit(url)
        base_path = parts.path.rstrip("/").removesuffix(_ROUTE).removesuffix("/v1")
        self._url = with_route(parts._replace(path=base_path).geturl(), _ROUTE)
        self._shown_url = without_secrets(self._url)

    async def score(self, messages: list[dict[str, Any]]) -> float:
        """The reward model's raw output. An outage raises ConnectionError, and any other failure UserError."""
        return self._score_in(await self._classify(messages, _SCORE_SECONDS))

    async def describe(self) -> str:
        """Score a test conversation, so that a missing or unsuitable server is a UserError before a job starts."""
        try:
            reply = await self._classify(_TEST_CONVERSATION, _TEST_SECONDS)
        except (ConnectionError, UserError) as error:
            raise UserError(
                f"task.reward_model: {without_secrets(str(error))}\n"
                "The URL must be that of `vllm serve MODEL`, for a sequence classifier with a chat template"
            ) from None
        score = self._score_in(reply)
        return f"the reward model {reply.get('model')} at {self._shown_url}, which gives a test answer {score:.3g}"

    async def _classify(self, messages: list[dict[str, Any]], timeout: float) -> Any:
        body = {"messages": [_in_openai_form(message) for message in messages], **_OPTIONS}
        return await fetch_json(self._url, body, timeout=timeout)

    def _score_in(self, reply: Any) -> float:
        match reply:
            case {"data": [{"probs": [int() | float() as score]}]} if math.isfinite(score):
                return float(score)
            case {"data": [{"probs": [_, _, *_] as outputs}]}:
                raise UserError(
                    f"{self._shown_url} runs a classifier with {len(outputs)} outputs; "
                    "task.reward_model takes a sequence classifier with one output"
                )
        raise UserError(f"{self._shown_url} did not answer with one finite score, but {reply!r:.200}")


def _in_openai_form(message: dict[str, Any]) -> dict[str, Any]:
    """Give each of a message's tool calls an id, and its arguments as JSON text, because vLLM requires both."""
    calls = []
    for number, call in enumerate(message.get("tool_calls") or ()):
        function = call.get("function") or call
        arguments = function.get("arguments") or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        written = {"name": function.get("name"), "arguments": text}
        calls.append({"id": call.get("id") or f"call{number:05}", "type": "function", "function": written})
    message = message | {"tool_calls": calls or None}
    return {name: value for name, value in message.items() if value is not None}
