"""Sampling on vLLM servers, and the live update of their weights."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from threading import Lock
from typing import Any

from megatron_easyppo import event_loop
from megatron_easyppo.errors import RunError
from megatron_easyppo.sampling.engine import NO_WEIGHTS, OpenStream, Weights, checked
from megatron_easyppo.sampling.requests import Completion, Request, StopRule
from megatron_easyppo.sampling.vllm.client import VllmClient
from megatron_easyppo.sampling.vllm.server import AskServers, Server, ask_servers
from megatron_easyppo.sampling.vllm.transports import Transport
from megatron_easyppo.weights.folder import ModelFolder

# Level 1 keeps the weights, in host memory. A step need not end with a load, and level 2 discards them.
_SLEEP = "/sleep?level=1"
_LAST_SLEEP_SECONDS = 60


class VllmEngine:
    """Controls the vLLM servers: their weight updates, and their sleep.

    Colocated servers sleep whenever they are not sampling. Separate ones pause while their weights change. Both clear
    the prefix cache, which would otherwise outlive the weights that filled it.
    """

    def __init__(
        self,
        servers: list[Server],
        model: ModelFolder,
        transport: Transport,
        colocated: bool,
        ask: AskServers = ask_servers,
    ) -> None:
        self._ask = ask
        self._servers = servers
        self._model = model
        self._transport = transport
        self._colocated = colocated
        stop_rule, is_foreign = StopRule(model.tokenizer, model.stop_tokens), model.architecture.is_foreign
        self._streams = [_Stream(VllmClient(each, stop_rule, len(servers), not is_foreign)) for each in servers]
        self._loading = Lock()
        self._has_weights = is_foreign  # such a model is read from disk
        self._asleep: set[str] = set()
        event_loop.run(self._sleep())

    def load(self, weights: Weights, version: int = 0) -> None:
        """Send new weights to the servers. After a failure they hold mixed weights, and so are left stopped."""
        with self._loading:
            self._has_weights = False
            self._transport.send(
                checked(weights, self._model),
                before=lambda: event_loop.run(self._begin_update()),
                after=lambda: event_loop.run(self._end_update(version)),
            )
            self._has_weights = True

    @asynccontextmanager
    async def sampling(self) -> AsyncIterator[OpenStream]:
        """Keep the servers awake for one batch.

        Episode workers talk to the servers themselves. Of this process's own streams, group n's use the nth server.
        """
        await asyncio.to_thread(self._require_weights)
        waking = asyncio.create_task(self._wake("weights", "kv_cache"))
        try:
            await asyncio.shield(waking)  # vLLM falls asleep only from fully awake
            yield lambda group, is_agent=False: self._streams[group % len(self._streams)]
        except BaseException:
            with suppress(RunError):
                await waking
            await self._sleep_where_possible()
            raise
        await self._sleep()

    def _require_weights(self) -> None:
        with self._loading:
            if not self._has_weights:
                raise RunError(NO_WEIGHTS)

    async def _begin_update(self) -> None:
        if self._colocated:
            await self._wake("weights")
        else:
            # Requests stay, and have their keys and values computed again by the new weights.
            await self._tell_all("/pause?mode=keep&clear_cache=true")
        await self._tell_all("/start_weight_update")

    async def _end_update(self, version: int) -> None:
        await self._tell_all("/finish_weight_update", {"weight_version": str(version)})
        if self._colocated:
            # The critic trains next and needs the memory. vLLM falls asleep only from fully awake.
            await self._wake("kv_cache")
            await self._sleep()
        else:
            await self._tell_all("/resume")

    async def _sleep(self) -> None:
        if self._colocated:
            await self._tell_all(_SLEEP)
            self._asleep = {"weights", "kv_cache"}

    async def _sleep_where_possible(self) -> None:
        """After a failure, put the servers that still answer to sleep, as the critic may need their memory."""
        if self._colocated:
            seconds = min(self._servers[0].timeout, _LAST_SLEEP_SECONDS)
            calls = (server.exchange("POST", _SLEEP, None, seconds) for server in self._servers)
            await asyncio.gather(*calls, return_exceptions=True)
            self._asleep = {"weights", "kv_cache"}

    async def _wake(self, *parts: str) -> None:
        for part in parts:
            if part in self._asleep:
                await self._tell_all(f"/wake_up?tags={part}")
                self._asleep.remove(part)

    async def _tell_all(self, route: str, body: Any = None) -> None:
        await self._ask(self._servers, "request", route, body)


@dataclass(frozen=True)
class _Stream:
    """A stream to one server. vLLM takes each request as it comes, so all of a server's episodes can share it."""

    client: VllmClient

    async def generate(self, request: Request) -> Completion:
        return await self.client.generate(request)

    def close(self) -> None:
        pass
