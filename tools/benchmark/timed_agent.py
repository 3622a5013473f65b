"""An agent that times its own calls. It uses the standard library's cheap client, and keeps its connections open."""

import json
import random
import time
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

import psutil

from megatron_easyppo import AgentSession, Problem, Task

TURN_TOKENS = 50
_OBSERVATION_TOKENS = 50
_WORDS = ("the", "file", "test", "error", "line", "value", "of", "and", "return", "in")  # each is one token


class Timed(Task):
    async def run(self, problem: Problem, session: AgentSession) -> dict[str, float]:
        turns, pause = self.args["turns"], self.args["pause"]
        endpoint, server = HTTPConnection(urlsplit(session.base_url).netloc), HTTPConnection(self.args["server"])
        messages = [{"role": "user", "content": _text(self.args["tokens"])}]
        opened = time.monotonic()

        def chat() -> tuple[float, int]:
            body = {"model": session.model, "messages": messages}
            seconds, reply = _timed(endpoint, "/v1/chat/completions", body, session.api_key)
            messages.extend([reply["choices"][0]["message"], {"role": "user", "content": _text(_OBSERVATION_TOKENS)}])
            return seconds, reply["usage"]["prompt_tokens"]

        def meet() -> None:
            _timed(server, f"/meet/{self.args['episodes']}", None)

        first, _ = chat()
        meet()
        ours = direct = 0.0
        for _ in range(turns):
            time.sleep(random.uniform(0, pause))  # with the next, `pause` on average, as if for a tool and the model
            seconds, tokens = chat()
            time.sleep(random.uniform(0, pause))
            ours += seconds
            direct += _timed(server, "/inference/v1/generate", {"token_ids": [12345] * tokens})[0]
        meet()
        measured = {"first": first, "ours": ours / turns, "direct": direct / turns, "opened": opened}
        return measured | {"score": 0, "closed": time.monotonic(), "memory": psutil.Process().memory_full_info().uss}


def _text(tokens: int) -> str:
    return " ".join(random.choices(_WORDS, k=tokens))


def _timed(connection: HTTPConnection, route: str, body: Any, key: str = "") -> tuple[float, Any]:
    """The client's own writing and reading of JSON is left out."""
    data = json.dumps(body).encode()
    started = time.perf_counter()
    connection.request("POST", route, data, {"Authorization": f"Bearer {key}"})
    reply = connection.getresponse().read()
    return time.perf_counter() - started, json.loads(reply)
