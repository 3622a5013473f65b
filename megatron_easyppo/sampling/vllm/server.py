"""A running vLLM server, and how to speak to it."""

import asyncio
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import aiohttp
import msgspec

from megatron_easyppo import event_loop
from megatron_easyppo.errors import RunError, ServerFailed, ServerLost
from megatron_easyppo.sampling.vllm.plugin import SECRET_VARIABLE

START_TIMEOUT_SECONDS = 1800
REQUESTS_IN_FLIGHT = 512  # from each process to each server
_TOKEN_COUNTERS = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total")


@dataclass(frozen=True)
class Server:
    name: str
    host: str
    port: int
    width: int  # its tensor parallel size
    log: Path
    timeout: float  # seconds that it may take to answer anything but a request for samples

    async def wait_until_ready(self, seconds: float = START_TIMEOUT_SECONDS) -> None:
        """Wait until the server answers. If it dies meanwhile, the launcher ends the job."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                await self.exchange("GET", "/health", None, self.timeout)
                return
            except RunError:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.5)

    async def tokens_processed(self) -> float | None:
        """The server's count of prompt tokens and sampled tokens, or None if it reports no statistics."""
        counts = await self.statistics(*_TOKEN_COUNTERS)
        return sum(counts.values()) if counts else None

    async def statistics(self, *names: str) -> dict[str, float]:
        """Those of the named Prometheus metrics that the server has, each summed over its labels."""
        page = await self.exchange("GET", "/metrics", None, min(self.timeout / 2, 30))
        found: dict[str, float] = {}
        for line in page.decode().splitlines():
            if (name := line.partition("{")[0]) in names:
                found[name] = found.get(name, 0) + float(line.split()[-1])
        return found

    async def request(self, route: str, body: Any = None, method: str = "POST") -> Any:
        content = await self.exchange(method, route, body, self.timeout)
        return msgspec.json.decode(content) if content else None

    async def exchange(self, method: str, route: str, body: Any, timeout: float | None) -> bytes:
        """Send one HTTP request, and return the reply's body.

        Each request has its own connection: after an error, the server resets the next request on a kept one.
        """
        headers = {"Authorization": f"Bearer {os.environ[SECRET_VARIABLE]}", "Content-Type": "application/json"}
        url, data = f"http://{self.host}:{self.port}{route}", None if body is None else msgspec.json.encode(body)
        limit = aiohttp.ClientTimeout(timeout)
        try:
            async with aiohttp.request(method, url, data=data, headers=headers, timeout=limit) as response:
                content = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise self.loss(f"did not answer {route}: {type(error).__name__}: {error}") from None
        if response.status != 200:
            # A server whose engine has died answers so until it exits.
            describe = self.loss if response.status >= 500 else self.failure
            raise describe(f"answered {route} with {response.status}: {content.decode(errors='replace')[:1000]}")
        return content

    def failure(self, what: str) -> ServerFailed:
        return ServerFailed(f"{self.name} {what}. Its log is {self.log}")

    def loss(self, what: str) -> ServerLost:
        return ServerLost(str(self.failure(what)))


class AskServers(Protocol):
    async def __call__(self, servers: list[Server], method: str, *arguments: Any) -> list[Any]:
        """Call a coroutine of every server. Returns the results in the servers' order."""


async def ask_servers(servers: list[Server], method: str, *arguments: Any) -> list[Any]:
    """Call a coroutine of every server from this process. Returns the results in the servers' order."""
    return await event_loop.gather(*(getattr(server, method)(*arguments) for server in servers))
