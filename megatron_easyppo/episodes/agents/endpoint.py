"""An episode worker's HTTP server, at which agents reach the policy. It listens on loopback only."""

import asyncio
import json
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from aiohttp import web

from megatron_easyppo.cluster.nodes import LOOPBACK
from megatron_easyppo.episodes.agents.api import ApiError, Json, chunks
from megatron_easyppo.episodes.agents.calls import Answer
from megatron_easyppo.tasks.agent_session import MODEL_NAME, Address

MAX_REQUEST_MEBIBYTES = 16


class Served(Protocol):
    """A running episode, as the endpoint calls it."""

    async def chat(self, body: bytes, says_it_is_a_retry: bool, idempotency_key: str) -> Answer: ...

    async def control(self, action: str, argument: Any) -> None: ...


class Endpoint:
    """Serves the chat completions API to the agents of one worker's episodes.

    An episode has two keys. The harness gets the one for the model, and the task keeps the one that can pay rewards. So
    the commands that a model runs through its harness cannot reward it, even if they read the first key.
    """

    def __init__(self, window: int) -> None:
        self._window = window
        self._by_api_key: dict[str, Served] = {}
        self._by_control_key: dict[str, Served] = {}
        self._socket = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
        self._starting = asyncio.create_task(self._start())  # connections queue until then

    @contextmanager
    def serving(self, episode: Served) -> Iterator[Address]:
        address = Address(self._socket.getsockname()[1], f"sk-{secrets.token_hex(24)}", secrets.token_hex(24))
        self._by_api_key[address.api_key] = self._by_control_key[address.control_key] = episode
        try:
            yield address
        finally:
            del self._by_api_key[address.api_key], self._by_control_key[address.control_key]

    async def close(self) -> None:
        await (await self._starting).cleanup()

    async def _start(self) -> web.AppRunner:
        app = web.Application(middlewares=[_errors_as_the_api_gives_them], client_max_size=MAX_REQUEST_MEBIBYTES << 20)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get(f"/v1/models/{MODEL_NAME}", self._model)
        app.router.add_post("/episode/{action}", self._control)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, handle_signals=False)
        await runner.setup()
        await web.SockSite(runner, self._socket, backlog=socket.SOMAXCONN).start()
        return runner

    async def _chat(self, request: web.Request) -> web.Response:
        _episode_of(request, self._by_api_key)  # before a stranger's body is read
        body, headers = await request.read(), request.headers
        is_a_retry = headers.get("X-Stainless-Retry-Count", "0") != "0"  # as the openai package marks one
        episode = _episode_of(request, self._by_api_key)
        answer = await episode.chat(body, is_a_retry, headers.get("Idempotency-Key", ""))
        if not answer.is_streamed:
            return web.json_response(answer.completion)
        events = [*map(json.dumps, chunks(answer.completion, answer.streams_usage)), "[DONE]"]
        return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._description(request)]})

    async def _model(self, request: web.Request) -> web.Response:
        return web.json_response(self._description(request))

    def _description(self, request: web.Request) -> Json:
        _episode_of(request, self._by_api_key)
        return {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "you", "max_model_len": self._window}

    async def _control(self, request: web.Request) -> web.Response:
        episode = _episode_of(request, self._by_control_key)
        await episode.control(request.match_info["action"], await request.json())
        return web.json_response({})


def _episode_of(request: web.Request, episodes: dict[str, Served]) -> Served:
    if episode := episodes.get(request.headers.get("Authorization", "").rpartition(" ")[2]):
        return episode
    message = "This key opens no episode. Use session.api_key, which is new in every episode and ends with it."
    raise ApiError(message, "invalid_api_key", status=401)


@web.middleware
async def _errors_as_the_api_gives_them(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as refusal:
        error = refusal
    except web.HTTPRequestEntityTooLarge:
        error = ApiError(f"A request may have at most {MAX_REQUEST_MEBIBYTES} MiB.", "request_too_large", status=413)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as unknown:
        served = "Only POST /v1/chat/completions and GET /v1/models are served, so use the chat completions API"
        error = ApiError(f"{served}, and not {request.path!r:.100}.", "unknown_url", status=unknown.status)
    return web.json_response(error.body, status=error.status)
