"""Sampling on vLLM servers, and the live update of their weights."""

import asyncio
import resource
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from threading import Lock
from typing import Any, NoReturn

from megatron_easyppo.errors import RunError, Stopped
from megatron_easyppo.sampling.engine import (
    NO_WEIGHTS,
    Check,
    Completion,
    Request,
    Sample,
    Weights,
    Work,
    carry_on,
    checked,
    has_stopped,
    run_while_serving,
)
from megatron_easyppo.sampling.vllm.server import REQUESTS_IN_FLIGHT, Server, in_parallel
from megatron_easyppo.sampling.vllm.transports import Transport
from megatron_easyppo.weights.folder import ModelFolder

_NOT_FINITE = -9999  # what vLLM's HTTP layer sends for a log-prob that is NaN or -inf


class VllmEngine:
    """Colocated servers sleep whenever they are not sampling. Separate ones pause while their weights change.

    Both clear the prefix cache, which would otherwise outlive the weights that filled it.
    """

    def __init__(
        self, servers: list[Server], model: ModelFolder, transport: Transport, colocated: bool, runs_at_once: int = 1
    ) -> None:
        self._servers, self._model, self._transport, self._colocated = servers, model, transport, colocated
        sockets = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        self._requests_in_flight = min(REQUESTS_IN_FLIGHT, sockets // len(servers) // runs_at_once)
        self._loading = Lock()
        self._has_weights = model.architecture.is_foreign
        self._asleep: set[str] = set()
        transport.connect()
        self._sleep()

    def load(self, weights: Weights, version: int = 0) -> None:
        """After a failure the servers hold mixed weights, and so are left stopped."""
        with self._loading:
            self._has_weights = False
            self._transport.send(checked(weights, self._model), self._begin_update, partial(self._end_update, version))
            self._has_weights = True

    def _begin_update(self) -> None:
        if self._colocated:
            self._wake("weights")
        else:
            # Requests stay, and have their keys and values computed again by the new weights.
            self._tell_all("/pause?mode=keep&clear_cache=true")
        self._tell_all("/start_weight_update")

    def _end_update(self, version: int) -> None:
        self._tell_all("/finish_weight_update", {"weight_version": str(version)})
        if self._colocated:
            # The critic trains next and needs the memory. vLLM falls asleep only from fully awake.
            self._wake("kv_cache")
            self._sleep()
        else:
            self._tell_all("/resume")

    def run[T](self, work: Work[T], check: Check = carry_on) -> T:
        check()
        with self._loading:
            if not self._has_weights:
                raise RunError(NO_WEIGHTS)
        self._wake("weights")
        self._wake("kv_cache")
        queues = [_Queue(server, self._sample, self._requests_in_flight) for server in self._servers]
        try:
            result = run_while_serving(work, _Dealer(queues), check)
        except Stopped:
            with suppress(RunError):
                self._sleep()  # aborts the requests: the critic may still need the memory
            raise
        finally:
            for queue in queues:
                queue.shutdown(wait=False, cancel_futures=True)
        self._sleep()
        return result

    def _sample(self, server: Server, request: Request) -> Completion:
        """One sample a request: vLLM would give several consecutive seeds, which neighbouring groups would share."""
        sampling = request.sampling
        body = {"token_ids": request.tokens, "sampling_params": sampling_parameters(request, self._model.stop_tokens)}
        (choice,) = server.request("/inference/v1/generate", body, patient=True)["choices"]
        tokens = choice["token_ids"]
        if not tokens or not (len(tokens) == sampling.max_tokens or has_stopped(tokens, sampling, self._model)):
            raise server.failure(
                f"ended a response after {len(tokens or ())} of {sampling.max_tokens} tokens with no stop token "
                f"(finish_reason {choice['finish_reason']})"
            )
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        if min(logprobs) <= _NOT_FINITE:
            raise server.failure("gave log-probs that are not finite")
        if self._model.architecture.is_foreign:  # it was never loaded
            return Completion(tokens, logprobs, [0] * len(tokens))
        versions: list[int] = []
        for span in choice["weight_versions"]:
            versions += [int(span["version"])] * (span["end"] - span["start"])
        if len(versions) < len(tokens):
            raise server.failure(f"named the weights of only {len(versions)} of {len(tokens)} tokens")
        return Completion(tokens, logprobs, versions[: len(tokens)])

    def _sleep(self) -> None:
        if self._colocated:
            # Level 1 keeps the weights, in host memory. A step need not end with a load, and level 2 discards them.
            self._tell_all("/sleep?level=1")
            self._asleep = {"weights", "kv_cache"}

    def _wake(self, part: str) -> None:
        if part in self._asleep:
            self._tell_all(f"/wake_up?tags={part}")
            self._asleep.remove(part)

    def _tell_all(self, route: str, body: Any = None) -> None:
        in_parallel([partial(server.request, route, body) for server in self._servers])


class _Queue(ThreadPoolExecutor):
    """One server's requests. A response may rightly take hours, so it is the server's count of tokens that is timed."""

    def __init__(self, server: Server, sample: Callable[[Server, Request], Completion], in_flight: int) -> None:
        super().__init__(in_flight)
        self.server, self._sample, self._unanswered = server, sample, 0
        self._tokens: float | None = None
        self._moved = self._looked = time.monotonic()

    async def ask(self, request: Request) -> Completion:
        if not self._unanswered:  # it was rightly idle
            self._moved = time.monotonic()
        self._unanswered += 1
        try:
            return await asyncio.wrap_future(self.submit(self._sample, self.server, request))
        finally:
            self._unanswered -= 1

    def require_progress(self) -> None:
        timeout = self.server.timeout
        if time.monotonic() - self._looked < timeout / 10 or not self._unanswered:
            return
        with suppress(RunError):  # no answer is no progress
            tokens = self.server.tokens_processed()
            if tokens is None or tokens != self._tokens:
                self._tokens, self._moved = tokens, time.monotonic()
        self._looked = time.monotonic()
        if self._looked - self._moved > timeout:
            raise self.server.failure(f"has not sampled a token for {timeout:g} s")


class _Dealer:
    """A group stays on one server, for its prefix cache."""

    def __init__(self, queues: list[_Queue]) -> None:
        self._queues = queues
        self._dealt: dict[int, int] = defaultdict(deal([queue.server.width for queue in queues]).__next__)

    def line(self, group: int) -> AbstractContextManager[Sample]:
        return nullcontext(self._queues[self._dealt[group]].ask)

    async def serve(self, check: Check) -> NoReturn:
        while True:
            await asyncio.sleep(1)
            check()
            for queue in self._queues:
                queue.require_progress()


def deal(widths: list[int]) -> Iterator[int]:
    """A server for each group, in proportion to the servers' devices."""
    loads = [0] * len(widths)
    while True:
        yield (chosen := min(range(len(widths)), key=lambda index: (loads[index] + 1) / widths[index]))
        loads[chosen] += 1


def sampling_parameters(request: Request, stop_tokens: list[int]) -> dict[str, Any]:
    """vLLM ignores a misspelt name, so a test holds these against its SamplingParams."""
    sampling = request.sampling
    return {
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "seed": request.seed,
        "logprobs": 0,
        "stop_token_ids": stop_tokens,
        "stop": list(sampling.stop),
        "detokenize": bool(sampling.stop),
        "skip_special_tokens": False,  # or a stop string that is a special token would never be found
    }
