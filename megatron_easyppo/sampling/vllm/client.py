"""Asking one vLLM server for samples."""

import asyncio
import io
import resource
import time
from contextlib import suppress
from typing import Any, NoReturn

import msgspec
import numpy as np

from megatron_easyppo.errors import RunError
from megatron_easyppo.sampling.requests import Completion, Request, StopRule
from megatron_easyppo.sampling.vllm.server import REQUESTS_IN_FLIGHT, Server

_NOT_FINITE = -9999  # what vLLM's HTTP layer sends for a log-prob that is NaN or -inf
_FEWEST_IN_FLIGHT = 16  # however many servers there are, since one process has episodes on only a few of them


# Only the fields that we read. The decoder skips the rest, which is most of a reply, without building it.
class _Logprob(msgspec.Struct, gc=False):
    logprob: float


class _Logprobs(msgspec.Struct):
    content: list[_Logprob] | None = None


class _VersionSpan(msgspec.Struct):
    version: str
    start: int
    end: int


class _Choice(msgspec.Struct):
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    weight_versions: list[_VersionSpan] | None = None
    routed_experts: bytes | None = None  # a .npy file, which the decoder takes out of its base64


class _Reply(msgspec.Struct):
    choices: tuple[_Choice]


_DECODER = msgspec.json.Decoder(_Reply)


class VllmClient:
    """Sends requests for samples to one server.

    A response may rightly take hours, so requests have no timeout. Instead the server's token count must keep growing.
    """

    def __init__(self, server: Server, stop_rule: StopRule, servers: int = 1, has_weight_versions: bool = True) -> None:
        """This process talks to `servers` servers in all.

        One that read its weights from disk has no weight versions.
        """
        self._server = server
        self.stop_rule = stop_rule
        self._has_weight_versions = has_weight_versions
        sockets = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        self._in_flight = asyncio.Semaphore(min(REQUESTS_IN_FLIGHT, max(_FEWEST_IN_FLIGHT, sockets // servers)))
        self._unanswered = 0
        self._interrupted: set[str] = set()  # the names of requests
        self._watchdog: asyncio.Task[Any]

    async def generate(self, request: Request, priority: int = 0, name: str = "") -> Completion:
        """Sample one completion. For several, vLLM would use consecutive seeds, which neighbouring groups would share.

        A server that has too little room serves the requests with the lowest `priority` first. A request with a `name`
        can be interrupted, and then gives the tokens that it has so far, which may be none.
        """
        parameters = sampling_parameters(request, self.stop_rule.stop_tokens)
        body = {"token_ids": request.tokens, "sampling_params": parameters, "priority": priority}
        try:
            async with self._in_flight:
                reply = await self._ask(body | ({"request_id": name} if name else {}))
            return self.decode(reply, request, may_be_cut_short=name in self._interrupted)
        finally:
            self._interrupted.discard(name)

    async def interrupt(self, name: str) -> None:
        """Abort the named request. If the server does not have it at this moment, it runs to its end."""
        self._interrupted.add(name)
        await self._server.request("/abort_requests", {"request_ids": [f"generate-tokens-{name}"]})

    def decode(self, reply: bytes, request: Request, may_be_cut_short: bool = False) -> Completion:
        server, params = self._server, request.params
        try:
            (choice,) = _DECODER.decode(reply).choices
        except msgspec.DecodeError as error:
            raise server.failure(f"gave a reply that cannot be read: {error}") from None
        tokens = choice.token_ids or []
        if not (self.stop_rule.is_complete(tokens, params) or (may_be_cut_short and choice.finish_reason == "abort")):
            raise server.failure(
                f"ended a response after {len(tokens)} of {params.max_tokens} tokens with no stop token "
                f"(finish_reason {choice.finish_reason})"
            )
        logprobs = [entry.logprob for entry in (choice.logprobs and choice.logprobs.content) or ()]
        if len(logprobs) != len(tokens):
            raise server.failure(f"gave {len(logprobs)} log-probs for {len(tokens)} tokens")
        if min(logprobs, default=0) <= _NOT_FINITE:
            raise server.failure("gave log-probs that are not finite")
        versions = self._versions(choice.weight_versions or [], len(tokens))
        if not (tokens and params.reports_routing):
            return Completion(tokens, logprobs, versions)
        routed = len(request.tokens) - request.routed_tokens + len(tokens) - 1
        return Completion(tokens, logprobs, versions, self._experts(choice.routed_experts, routed))

    def _experts(self, file: bytes | None, tokens: int) -> np.ndarray:
        experts = np.load(io.BytesIO(file)) if file else np.empty(0)
        if len(experts) < tokens:
            raise self._server.failure(f"reported the routed experts of only {len(experts)} of {tokens} tokens")
        return experts[:tokens] if experts.dtype == np.uint8 else experts[:tokens].astype(np.int16)

    def _versions(self, spans: list[_VersionSpan], tokens: int) -> list[int]:
        if not self._has_weight_versions:
            return [0] * tokens
        versions: list[int] = []
        for span in spans:
            versions += [int(span.version)] * (span.end - span.start)
        if len(versions) < tokens:
            raise self._server.failure(f"reported the weight version of only {len(versions)} of {tokens} tokens")
        return versions[:tokens]

    async def _ask(self, body: dict[str, Any]) -> bytes:
        if not self._unanswered:
            self._watchdog = asyncio.create_task(self._require_progress())
        self._unanswered += 1
        asking = asyncio.create_task(self._server.exchange("POST", "/inference/v1/generate", body, timeout=None))
        try:
            await asyncio.wait([asking, self._watchdog], return_when=asyncio.FIRST_COMPLETED)
            return asking.result() if asking.done() else self._watchdog.result()
        finally:
            asking.cancel()  # which closes the connection, so that vLLM drops the request
            self._unanswered -= 1
            if not self._unanswered:
                self._watchdog.cancel()

    async def _require_progress(self) -> NoReturn:
        timeout, counted, moved = self._server.timeout, None, time.monotonic()
        while time.monotonic() - moved <= timeout:
            await asyncio.sleep(timeout / 10)
            with suppress(RunError):  # no answer is no progress
                tokens = await self._server.tokens_processed()
                if tokens is None or tokens != counted:
                    counted, moved = tokens, time.monotonic()
        raise self._server.loss(f"has not sampled a token for {timeout:g} s")


def sampling_parameters(request: Request, stop_tokens: list[int]) -> dict[str, Any]:
    """The request's parameters under vLLM's names. vLLM ignores a misspelt name, so a test checks them."""
    params = request.params
    return {
        "max_tokens": params.max_tokens,
        "temperature": params.temperature,
        "top_p": params.top_p,
        "seed": request.seed,
        "logprobs": 0,
        "routed_experts_prompt_start": request.routed_tokens if params.reports_routing else len(request.tokens),
        "stop_token_ids": stop_tokens,
        "stop": list(params.stop),
        "detokenize": bool(params.stop),
        "skip_special_tokens": False,  # or a stop string that is a special token would never be found
    }
