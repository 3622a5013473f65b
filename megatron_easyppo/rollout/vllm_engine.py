"""Sampling on vLLM servers, and the live update of their weights."""

import resource
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any

from megatron_easyppo.errors import RunError, Stopped
from megatron_easyppo.models.folder import ModelFolder
from megatron_easyppo.rollout.engine import NO_WEIGHTS, Check, Completion, Group, Sampling, Weights, carry_on, checked
from megatron_easyppo.rollout.transports import Transport
from megatron_easyppo.rollout.vllm_server import Server, in_parallel

_REQUESTS_IN_FLIGHT = 512  # for each server
_NOT_FINITE = -9999  # what vLLM's HTTP layer sends for a log-prob that is NaN or -inf


class VllmEngine:
    """Colocated servers sleep whenever they are not sampling. Separate ones pause while their weights change.

    Both clear the prefix cache, which would otherwise outlive the weights that filled it.
    """

    def __init__(self, servers: list[Server], model: ModelFolder, transport: Transport, colocated: bool) -> None:
        self._servers, self._model, self._transport, self._colocated = servers, model, transport, colocated
        sockets = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        self._requests_in_flight = min(_REQUESTS_IN_FLIGHT, sockets // len(servers))
        self._has_weights = False
        self._asleep: set[str] = set()
        for server in servers:
            server.wait_until_ready()
        transport.connect()
        self._sleep()

    def load(self, weights: Weights) -> None:
        """After a failure the servers hold mixed weights, and so are left stopped."""
        self._has_weights = False
        self._transport.send(checked(weights, self._model), self._begin_update, self._end_update)
        self._has_weights = True

    def _begin_update(self) -> None:
        if self._colocated:
            self._wake("weights")
        else:
            self._tell_all("/pause?mode=wait&clear_cache=true")
        self._tell_all("/start_weight_update")

    def _end_update(self) -> None:
        self._tell_all("/finish_weight_update")
        if self._colocated:
            # The critic trains next and needs the memory. vLLM falls asleep only from fully awake.
            self._wake("kv_cache")
            self._sleep()
        else:
            self._tell_all("/resume")

    def generate(self, groups: list[Group], sampling: Sampling, check: Check = carry_on) -> Iterator[list[Completion]]:
        check()
        if not self._has_weights:
            raise RunError(NO_WEIGHTS)
        self._wake("weights")
        self._wake("kv_cache")
        queues = {server: _Queue(server, self._requests_in_flight) for server in self._servers}
        try:
            pending = []
            # A group stays on one server, for its prefix cache. Each sample is a request of its own, because
            # vLLM gives the samples of one request consecutive seeds, and neighbouring groups would share them.
            for group, index in zip(groups, deal(len(groups), [s.width for s in self._servers]), strict=True):
                server = self._servers[index]
                pending.append(
                    [queues[server].submit(self._sample, server, group.prompt, sampling, s) for s in group.seeds]
                )
                queues[server].samples += pending[-1]
            for samples in pending:
                _wait_for(samples, list(queues.values()), check)
                yield [sample.result() for sample in samples]
        except Stopped:
            with suppress(RunError):
                self._sleep()  # aborts the requests: the critic may still need the memory
            raise
        finally:
            for queue in queues.values():
                queue.shutdown(wait=False, cancel_futures=True)
        self._sleep()

    def _sample(self, server: Server, prompt: list[int], sampling: Sampling, seed: int) -> Completion:
        stop_tokens = self._model.stop_tokens
        body = {"token_ids": prompt, "sampling_params": sampling_parameters(sampling, seed, stop_tokens)}
        (choice,) = server.request("/inference/v1/generate", body, patient=True)["choices"]
        tokens = choice["token_ids"]
        if not tokens or (tokens[-1] not in stop_tokens and len(tokens) != sampling.max_tokens):
            raise server.failure(
                f"ended a response after {len(tokens or ())} of {sampling.max_tokens} tokens with no stop token "
                f"(finish_reason {choice['finish_reason']})"
            )
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        if min(logprobs) <= _NOT_FINITE:
            raise server.failure("gave log-probs that are not finite")
        return Completion(tokens, logprobs)

    def _sleep(self) -> None:
        if self._colocated:
            # Level 1 keeps the weights, in host memory. A step need not end with a load, and level 2 discards them.
            self._tell_all("/sleep?level=1")
            self._asleep = {"weights", "kv_cache"}

    def _wake(self, part: str) -> None:
        if part in self._asleep:
            self._tell_all(f"/wake_up?tags={part}")
            self._asleep.remove(part)

    def _tell_all(self, route: str) -> None:
        in_parallel([partial(server.request, route) for server in self._servers])


class _Queue(ThreadPoolExecutor):
    """One server's requests. A response may rightly take hours, so it is the server's count of tokens that is timed."""

    def __init__(self, server: Server, in_flight: int) -> None:
        super().__init__(in_flight)
        self._server = server
        self.samples: list[Future] = []
        self._tokens: float | None = None
        self._moved = self._looked = time.monotonic()

    def require_progress(self) -> None:
        timeout = self._server.timeout
        if time.monotonic() - self._looked < timeout / 10 or all(sample.done() for sample in self.samples):
            return
        with suppress(RunError):  # no answer is no progress
            tokens = self._server.tokens_processed()
            if tokens is None or tokens != self._tokens:
                self._tokens, self._moved = tokens, time.monotonic()
        self._looked = time.monotonic()
        if self._looked - self._moved > timeout:
            raise self._server.failure(f"has not sampled a token for {timeout:g} s")


def _wait_for(samples: list[Future], queues: list[_Queue], check: Check) -> None:
    while True:
        done, waiting = wait(samples, 1, FIRST_EXCEPTION)
        check()  # first: the signal that asks for a stop may have ended the servers too
        for sample in done:
            sample.result()
        if not waiting:
            return
        for queue in queues:
            queue.require_progress()


def deal(groups: int, widths: list[int]) -> list[int]:
    """A server for each group, in proportion to the servers' devices."""
    loads, dealt = [0] * len(widths), []
    for _ in range(groups):
        dealt.append(min(range(len(widths)), key=lambda index: (loads[index] + 1) / widths[index]))
        loads[dealt[-1]] += 1
    return dealt


def sampling_parameters(sampling: Sampling, seed: int, stop_tokens: list[int]) -> dict[str, Any]:
    """vLLM ignores a misspelt name, so a test holds these against its SamplingParams."""
    return {
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "seed": seed,
        "logprobs": 0,
        "stop_token_ids": stop_tokens,
        "detokenize": False,
    }
