"""How a vLLM server is started, and how to speak to one."""

import json
import os
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from megatron_easyppo.cluster.nodes import LOOPBACK
from megatron_easyppo.config import Config
from megatron_easyppo.errors import RunError, ServerFailed
from megatron_easyppo.sampling.vllm.plugin import RECEIVERS, SECRET_VARIABLE, RequireSecret
from megatron_easyppo.weights.folder import ModelFolder

START_TIMEOUT_SECONDS = 1800
REQUESTS_IN_FLIGHT = 512  # for each server
_CPU_CACHE_BYTES = 2**30
# An expert's router, and Gated DeltaNet's decay and update gates. They are small, and every rounding there counts.
_NEVER_IN_FP8 = ["*.mlp.gate", "*.in_proj_ba"]
_TOKEN_COUNTERS = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total")


@dataclass(frozen=True)
class Server:
    name: str
    host: str
    port: int
    width: int  # its tensor parallel size
    log: Path
    timeout: float  # seconds that it may take to answer anything but a request for samples

    def command(
        self, config: Config, model: ModelFolder, transport: str, on_gpu: bool, most_sequences: int = REQUESTS_IN_FLIGHT
    ) -> list[str]:
        hf, rollout = model.architecture.hf, config.rollout
        # Where a config is nested, transformers ties the embeddings by the outer one and vLLM by the inner one.
        nested = {hf.base_config_key: {"tie_word_embeddings": hf.tie_word_embeddings}} if hf.base_config_key else {}
        options: dict[str, Any] = {
            "host": self.host,
            "port": self.port,
            "middleware": f"{RequireSecret.__module__}.{RequireSecret.__name__}",
            "dtype": config.model.dtype,
            "hf-overrides": json.dumps({"head_dtype": "float32"} | nested),
            "tensor-parallel-size": self.width,
            "max-model-len": model.architecture.longest_sequence(config),
            # It starts with random weights, so a faulty sync cannot hide behind right ones read from disk.
            "load-format": "auto" if model.architecture.is_foreign else "dummy",
            "config-format": "hf",  # a Mistral folder may also describe the model in Mistral's own names
            "weight-transfer-config": json.dumps({"backend": RECEIVERS[transport]}),
            "generation-config": "vllm",  # not the model's own sampling defaults
            "logprobs-mode": "processed_logprobs",  # after temperature, as the trainer's are
        }
        flags = ["--disable-uvicorn-access-log", *model.architecture.family.vllm_flags]
        # It needs a tokenizer only to see stop strings.
        flags += ["--tokenizer-mode=hf" if config.task.may_take_turns else "--skip-tokenizer-init"]
        if rollout.fp8:  # it is still sent bf16, and quantises each layer as that arrives
            options["quantization"] = f"fp8_{rollout.fp8}"
            options["quantization-config"] = json.dumps({"ignore": _NEVER_IN_FP8})
        if model.architecture.has_delta_net:  # vLLM refuses to start unless it can cache a state for each sequence
            options["max-num-seqs"] = most_sequences
        if on_gpu:
            options["gpu-memory-utilization"] = gpu_memory_share(config)
            flags += ["--enable-sleep-mode"] if rollout.placement == "colocated" else []
        else:
            options["kv-cache-memory-bytes"] = _CPU_CACHE_BYTES
            flags += ["--enforce-eager"]
        if beyond_tokenizer := range(model.vocab_size, hf.vocab_size):
            flags += ["--masked-token-ids", *map(str, beyond_tokenizer)]
        flags += [f"--{name}={value}" for name, value in options.items()]
        return [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model.path), *flags, *rollout.vllm_args]

    @staticmethod
    def environment(gpus: list[str], transport: str) -> dict[str, str]:
        return {
            "CUDA_VISIBLE_DEVICES": ",".join(gpus) or "-1",  # vLLM takes an empty list for GPUs still to come
            # FlashInfer builds its kernels with the ninja that is installed beside this Python.
            "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]),
            "VLLM_SERVER_DEV_MODE": "1",  # opens the token and weight routes
            "VLLM_API_KEY": "",  # the user's own would lock us out
            "VLLM_HOST_IP": LOOPBACK,  # for its own processes, which share a node
            # CUDA IPC handles are pickles. They are read only from requests that have shown the secret.
            "VLLM_ALLOW_INSECURE_SERIALIZATION": str(int(transport == "ipc")),
            "VLLM_MAX_STOP_STRINGS": str(2**20),  # its default of 4 guards a public server
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        }

    def wait_until_ready(self) -> None:
        """The launcher ends the job if the server dies meanwhile."""
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while True:
            try:
                self.request("/health", method="GET")
                return
            except RunError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)

    def tokens_processed(self) -> float | None:
        """None if the user has turned vLLM's statistics off."""
        lines = self._exchange("/metrics", None, "GET", min(self.timeout / 2, 30)).decode().splitlines()
        counts = [float(line.split()[-1]) for line in lines if line.startswith(_TOKEN_COUNTERS)]
        return sum(counts) if counts else None

    def request(self, route: str, body: Any = None, method: str = "POST", patient: bool = False) -> Any:
        content = self._exchange(route, body, method, None if patient else self.timeout)
        return json.loads(content) if content else None

    def failure(self, what: str) -> ServerFailed:
        return ServerFailed(f"{self.name} {what}. Its log is {self.log}")

    def _exchange(self, route: str, body: Any, method: str, timeout: float | None) -> bytes:
        # A connection for each request: after an error, the server resets the next one on a kept connection.
        connection = HTTPConnection(self.host, self.port, timeout=timeout)
        headers = {"Authorization": f"Bearer {os.environ[SECRET_VARIABLE]}", "Content-Type": "application/json"}
        try:
            connection.request(method, route, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            content = response.read()
        except (OSError, HTTPException) as error:
            raise self.failure(f"did not answer {route}: {error!r}") from None
        finally:
            connection.close()
        if response.status != 200:
            raise self.failure(f"answered {route} with {response.status}: {content.decode(errors='replace')[:1000]}")
        return content


def in_parallel(calls: list[Callable[[], Any]]) -> None:
    """The first error is raised at once: the other calls may be waiting for the one that failed."""
    pool = ThreadPoolExecutor(len(calls))
    futures = [pool.submit(call) for call in calls]
    pool.shutdown(wait=False)
    for future in as_completed(futures):
        future.result()


def gpu_memory_share(config: Config) -> float:
    """Colocated, the trainer keeps at least its CUDA context and NCCL's buffers beside the server."""
    if chosen := re.findall(r"--gpu.memory.utilization[= ]([\d.]+)", " ".join(config.rollout.vllm_args)):
        return float(chosen[-1])
    if config.rollout.placement == "separate":
        return 0.9
    return 0.8 if config.model.offload else 0.35
