"""The session through which a task's `run` samples from the policy during one episode."""

import json
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection
from typing import Any

from megatron_easyppo.cluster.nodes import LOOPBACK
from megatron_easyppo.data.conversation import Chat, as_messages
from megatron_easyppo.tasks.scores import Score

MODEL_NAME = "policy"


@dataclass(frozen=True)
class Address:
    """Where an episode worker serves one episode."""

    port: int
    api_key: str = field(repr=False)
    control_key: str = field(repr=False)


class ChatError(Exception):
    """A request to the model failed. `code` is the API's, such as "context_length_exceeded" or "episode_ended"."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class AgentSession:
    """`base_url`, `api_key` and `model` point an OpenAI client at this episode, from any process on this node."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self.base_url = f"http://{LOOPBACK}:{address.port}/v1"
        self.api_key = address.api_key
        self.model = MODEL_NAME

    async def chat(self, messages: Chat, tools: list[dict[str, Any]] | None = None, **options: Any) -> dict[str, Any]:
        """Sample a turn, and return it as a message that can be appended to `messages`.

        The `options` are those of the chat completions API, such as `max_tokens` and `stop`.
        """
        request = options | {"model": self.model, "messages": as_messages(messages), "tools": tools, "stream": False}
        return (await self._post("/v1/chat/completions", request, self.api_key))["choices"][0]["message"]

    def reward(self, value: float) -> None:
        """Pay a reward for the turn that ended last. It adds to what `run` returns."""
        self._send_control("reward", Score.of(value).reward)

    def _begin(self) -> None:
        self._send_control("begin", None)

    async def _run_default_loop(self) -> None:
        await self._post("/episode/default_loop", {}, self._address.control_key)

    def _send_control(self, action: str, argument: Any) -> None:
        """Send a control request to the episode worker. It blocks, so that no later call can overtake it."""
        with closing(HTTPConnection(LOOPBACK, self._address.port)) as connection:
            headers = _authorization(self._address.control_key)
            connection.request("POST", f"/episode/{action}", json.dumps(argument), headers)
            _checked(json.load(connection.getresponse()))

    async def _post(self, route: str, body: Any, key: str) -> Any:
        import aiohttp  # a login node imports this module too, and should answer at once

        url, no_limit = f"http://{LOOPBACK}:{self._address.port}{route}", aiohttp.ClientTimeout()
        # A tool's output may hold a lone surrogate, which UTF-8 cannot encode.
        data = json.dumps(body, ensure_ascii=False).encode(errors="replace")
        async with aiohttp.request("POST", url, data=data, headers=_authorization(key), timeout=no_limit) as response:
            return _checked(await response.json())


def _authorization(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}


def _checked(reply: dict[str, Any]) -> dict[str, Any]:
    if error := reply.get("error"):
        raise ChatError(error["message"], error["code"])
    return reply
