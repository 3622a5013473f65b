"""Which vLLM server one episode's requests go to, and how the episode moves to another."""

from dataclasses import replace
from uuid import uuid4

from megatron_easyppo import event_loop
from megatron_easyppo.sampling.requests import Completion, Request
from megatron_easyppo.sampling.vllm.client import VllmClient


class Route:
    """Sends an episode's requests to one server, whose cache has their prefix, until the episode is moved."""

    def __init__(self, client: VllmClient, priority: int) -> None:
        self._client = client
        self._priority = priority
        self._under_way: dict[str, VllmClient] = {}  # by the request's name

    async def generate(self, request: Request) -> Completion:
        """Sample a completion.

        After a move it continues from the tokens so far, since sampling long responses again would favour short ones.
        """
        params, stop_rule = request.params, self._client.stop_rule
        completion = await self._ask(request)
        while not stop_rule.is_complete(completion.tokens, params):
            count = len(completion.tokens)
            # The same seed would repeat the random numbers that chose the first tokens.
            rest = replace(params, max_tokens=params.max_tokens - count)
            tokens = request.tokens + completion.tokens
            routed = len(tokens) - 1 if count else request.routed_tokens
            completion += await self._ask(Request(tokens, rest, request.seed + count, routed_tokens=routed))
            # The new server cannot see a stop string that began before the move. A token spells at least a byte.
            reach = max((len(stop.encode()) for stop in params.stop), default=0)
            for end in range(count + 1, min(count + reach, len(completion.tokens))):
                if stop_rule.has_stopped(completion.tokens[:end], params):
                    return completion.beginning(end)
        return completion

    async def move_to(self, client: VllmClient) -> bool:
        """Move the episode, and return whether it moved. One that is waiting for a tool or a reward stays."""
        if not self._under_way:
            return False
        self._client = client
        await event_loop.gather(*(old.interrupt(name) for name, old in self._under_way.items()))
        return True

    async def _ask(self, request: Request) -> Completion:
        self._under_way[name := uuid4().hex] = self._client
        try:
            return await self._client.generate(request, self._priority, name)
        finally:
            del self._under_way[name]
