"""Sampling on vLLM servers, and the live update of their weights."""

import resource
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from megatron_easyppo.config.schema import RolloutConfig
from megatron_easyppo.errors import RunError
from megatron_easyppo.models.folder import ModelFolder
from megatron_easyppo.models.storage import in_buckets
from megatron_easyppo.rollout.engine import NO_WEIGHTS, Completion, Group, Sampling, Weights, checked
from megatron_easyppo.rollout.vllm_server import Server

_REQUESTS_IN_FLIGHT = 512  # for each server
_NOT_FINITE = -9999  # what vLLM's HTTP layer sends for a log-prob that is NaN or -inf


class VllmEngine:
    """Colocated servers sleep whenever they are not sampling. Separate ones pause while their weights change.

    Both clear the prefix cache, which would otherwise outlive the weights that filled it.
    """

    def __init__(self, servers: list[Server], model: ModelFolder, config: RolloutConfig, scratch: Path) -> None:
        self._servers, self._model, self._bucket_path = servers, model, scratch / "bucket.safetensors"
        self._colocated = config.placement == "colocated"
        self._bucket_bytes = config.sync_bucket_megabytes * 2**20
        sockets = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        self._requests_in_flight = min(_REQUESTS_IN_FLIGHT, sockets // len(servers))
        self._has_weights = False
        self._asleep: set[str] = set()
        for server in servers:
            server.wait_until_ready()
        self._sleep()

    def load(self, weights: Weights) -> None:
        """After a failure the servers hold mixed weights, and so are left stopped."""
        self._has_weights = False
        if self._colocated:
            self._wake("weights")
        else:
            self._tell_all("/pause?mode=wait&clear_cache=true")
        self._tell_all("/start_weight_update")
        for bucket in in_buckets(checked(weights, self._model), self._bucket_bytes):
            try:
                save_file(bucket, self._bucket_path)
                self._tell_all("/update_weights", {"update_info": {"path": str(self._bucket_path)}})
            finally:
                # Removed and never overwritten: a server may still have the file mapped.
                self._bucket_path.unlink(missing_ok=True)
        self._tell_all("/finish_weight_update")
        if self._colocated:
            # The critic trains next and needs the memory. vLLM falls asleep only from fully awake.
            self._wake("kv_cache")
            self._sleep()
        else:
            self._tell_all("/resume")
        self._has_weights = True

    def generate(self, groups: list[Group], sampling: Sampling) -> Iterator[list[Completion]]:
        if not self._has_weights:
            raise RunError(NO_WEIGHTS)
        self._wake("weights")
        self._wake("kv_cache")
        queues = [ThreadPoolExecutor(self._requests_in_flight) for _ in self._servers]
        try:
            pending = []
            for index, group in enumerate(groups):
                # A group stays on one server, for its prefix cache. Each sample is a request of its own, because
                # vLLM gives the samples of one request consecutive seeds, and neighbouring groups would share them.
                queue, server = queues[index % len(queues)], self._servers[index % len(queues)]
                pending.append([queue.submit(self._sample, server, group.prompt, sampling, s) for s in group.seeds])
            yield from ([sample.result() for sample in samples] for samples in pending)
        finally:
            for queue in queues:
                queue.shutdown(wait=False, cancel_futures=True)
        self._sleep()

    def _sample(self, server: Server, prompt: list[int], sampling: Sampling, seed: int) -> Completion:
        stop_tokens = self._model.stop_tokens
        body = {"token_ids": prompt, "sampling_params": sampling_parameters(sampling, seed, stop_tokens)}
        (choice,) = server.request("/inference/v1/generate", body, timeout=None)["choices"]
        tokens = choice["token_ids"]
        if not tokens or (tokens[-1] not in stop_tokens and len(tokens) != sampling.max_tokens):
            raise RunError(
                f"vLLM ended a response after {len(tokens or ())} of {sampling.max_tokens} tokens with no stop token "
                f"(finish_reason {choice['finish_reason']}). Its log is {server.log}"
            )
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        if min(logprobs) <= _NOT_FINITE:
            raise RunError(f"vLLM's log-probs are not finite. Its log is {server.log}")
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

    def _tell_all(self, route: str, body: Any = None) -> None:
        with ThreadPoolExecutor(len(self._servers)) as pool:
            list(pool.map(lambda server: server.request(route, body), self._servers))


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
