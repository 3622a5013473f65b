"""How a vLLM server is started, and how to speak to one."""

import json
import os
import socket
import sys
import time
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from megatron_easyppo.config import Config
from megatron_easyppo.errors import RunError
from megatron_easyppo.models.folder import ModelFolder
from megatron_easyppo.rollout.vllm_plugin import SECRET_VARIABLE, TRANSPORT, RequireSecret

HOST = "127.0.0.1"
START_TIMEOUT_SECONDS = 1800
CONTROL_TIMEOUT_SECONDS = 300
# Colocated, the trainer's models stay on the GPUs beside the server.
_GPU_MEMORY_SHARE = {"colocated": 0.35, "separate": 0.9}
_CPU_CACHE_BYTES = 2**30


@dataclass(frozen=True)
class Server:
    port: int
    log: Path

    @classmethod
    def on_free_port(cls, log: Path) -> "Server":
        with socket.create_server((HOST, 0)) as probe:
            return cls(probe.getsockname()[1], log)

    def command(self, config: Config, model: ModelFolder, on_gpu: bool) -> list[str]:
        hf, rollout = model.architecture.hf, config.rollout
        longest = min(config.data.max_prompt_tokens + rollout.max_response_tokens, hf.max_position_embeddings)
        options: dict[str, Any] = {
            "host": HOST,
            "port": self.port,
            "middleware": f"{RequireSecret.__module__}.{RequireSecret.__name__}",
            "dtype": config.model.dtype,
            "hf-overrides": json.dumps({"head_dtype": "float32"}),
            "tensor-parallel-size": rollout.tensor_parallel,
            "max-model-len": longest,
            # It starts with random weights, so a faulty sync cannot hide behind right ones read from disk.
            "load-format": "dummy",
            "weight-transfer-config": json.dumps({"backend": TRANSPORT}),
            "generation-config": "vllm",  # not the model's own sampling defaults
            "logprobs-mode": "processed_logprobs",  # after temperature, as the trainer's are
        }
        flags = ["--skip-tokenizer-init", "--disable-uvicorn-access-log"]
        if on_gpu:
            options["gpu-memory-utilization"] = _GPU_MEMORY_SHARE[rollout.placement]
            flags += ["--enable-sleep-mode"] if rollout.placement == "colocated" else []
        else:
            options["kv-cache-memory-bytes"] = _CPU_CACHE_BYTES
            flags += ["--enforce-eager"]
        if beyond_tokenizer := range(model.vocab_size, hf.vocab_size):
            flags += ["--masked-token-ids", *map(str, beyond_tokenizer)]
        flags += [f"--{name}={value}" for name, value in options.items()]
        return [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model.path), *flags, *rollout.vllm_args]

    @staticmethod
    def environment(gpus: list[str]) -> dict[str, str]:
        return {
            "CUDA_VISIBLE_DEVICES": ",".join(gpus) or "-1",  # vLLM takes an empty list for GPUs still to come
            "VLLM_SERVER_DEV_MODE": "1",  # opens the token and weight routes
            "VLLM_API_KEY": "",  # the user's own would lock us out
            "VLLM_HOST_IP": HOST,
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

    def request(
        self, route: str, body: Any = None, method: str = "POST", timeout: float | None = CONTROL_TIMEOUT_SECONDS
    ) -> Any:
        # A connection for each request: after an error, the server resets the next one on a kept connection.
        connection = HTTPConnection(HOST, self.port, timeout=timeout)
        headers = {"Authorization": f"Bearer {os.environ[SECRET_VARIABLE]}", "Content-Type": "application/json"}
        try:
            connection.request(method, route, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            content = response.read()
        except (OSError, HTTPException) as error:
            raise RunError(f"vLLM did not answer {route}: {error!r}. Its log is {self.log}") from None
        finally:
            connection.close()
        if response.status != 200:
            reason = content.decode(errors="replace")[:1000]
            raise RunError(f"vLLM answered {route} with {response.status}: {reason}. Its log is {self.log}")
        return json.loads(content) if content else None
