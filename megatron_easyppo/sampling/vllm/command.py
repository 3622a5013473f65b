"""How a vLLM server is started."""

import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_easyppo.cluster.nodes import LOOPBACK
from megatron_easyppo.config import Config
from megatron_easyppo.sampling.vllm.plugin import RECEIVERS, RequireSecret
from megatron_easyppo.sampling.vllm.server import REQUESTS_IN_FLIGHT, Server
from megatron_easyppo.weights.architecture import Architecture
from megatron_easyppo.weights.block_fp8 import QUANTIZATION
from megatron_easyppo.weights.blocks.experts import Experts
from megatron_easyppo.weights.blocks.latent_attention import LatentAttention
from megatron_easyppo.weights.folder import ModelFolder

_CPU_CACHE_BYTES = 2**30


@dataclass(frozen=True)
class Part:
    """One node's part of a server that spans several nodes. The first part answers requests."""

    index: int
    count: int
    meeting_port: int  # on the first part's node


def server_command(
    server: Server,
    config: Config,
    model: ModelFolder,
    transport: str,
    on_gpu: bool,
    most_sequences: int = REQUESTS_IN_FLIGHT,
    part: Part | None = None,
    draft: Path | None = None,
    tokenizer: Path | None = None,
) -> list[str]:
    """The command line of one vLLM server.

    `draft` is the folder of the MTP head. `tokenizer` is for a model whose own folder has none that vLLM reads.
    """
    architecture, hf, rollout = model.architecture, model.architecture.hf, config.rollout
    options: dict[str, Any] = {
        "host": server.host,
        "port": server.port,
        "middleware": f"{RequireSecret.__module__}.{RequireSecret.__name__}",
        "dtype": config.model.dtype,
        "hf-overrides": json.dumps(_config_overrides(architecture)),
        "tensor-parallel-size": server.width,
        "max-model-len": architecture.longest_sequence(config),
        # It starts with random weights, so a faulty sync cannot hide behind right ones read from disk.
        "load-format": "auto" if architecture.is_foreign else "dummy",
        "config-format": "hf",  # a Mistral folder may also describe the model in Mistral's own names
        "weight-transfer-config": json.dumps({"backend": RECEIVERS[transport]}),
        "generation-config": "vllm",  # not the model's own sampling defaults
        "logprobs-mode": "processed_logprobs",  # after temperature, as the trainer's are
        "scheduling-policy": "priority",  # so that the latest episodes wait, which are the ones that we move
    }
    flags = ["--disable-uvicorn-access-log", *architecture.family.vllm_flags(hf)]
    # It needs a tokenizer only to see stop strings.
    flags += ["--tokenizer-mode=hf" if config.task.may_take_turns else "--skip-tokenizer-init"]
    if rollout.fp8:  # it is still sent bf16, and quantises each layer as that arrives
        options["quantization"] = f"fp8_{rollout.fp8}"
        patterns = [pattern for block in architecture.blocks for pattern in block.never_in_fp8]
        spared = list(dict.fromkeys([*Experts.never_in_fp8, *patterns]))  # a foreign model may have routers too
        options["quantization-config"] = json.dumps({"ignore": spared})
    if tokenizer:
        options["tokenizer"] = tokenizer
    if architecture.replays_routing(config):
        flags += ["--enable-return-routed-experts"]
    if part:
        options |= {"nnodes": part.count, "node-rank": part.index, "distributed-executor-backend": "mp"}
        options |= {"master-addr": server.host, "master-port": part.meeting_port}
        flags += ["--headless"] if part.index else []
    if rollout.expert_parallel:
        flags += ["--enable-expert-parallel"]
    if draft:
        speculation = {"method": "mtp", "model": str(draft), "num_speculative_tokens": rollout.speculative_tokens}
        # Without load_format, the head would keep random weights, as the policy does until its first sync.
        options["speculative-config"] = json.dumps(speculation | {"draft_load_config": {"load_format": "auto"}})
    if architecture.is_recurrent:  # vLLM refuses to start unless it can cache a state for each sequence
        options["max-num-seqs"] = most_sequences
    if on_gpu:
        options["gpu-memory-utilization"] = gpu_memory_share(config)
        flags += ["--enable-sleep-mode"] if rollout.placement == "colocated" else []
    else:
        options["kv-cache-memory-bytes"] = _CPU_CACHE_BYTES
        flags += ["--enforce-eager"]
        if any(isinstance(block, LatentAttention) for block in architecture.blocks):
            # vLLM's rotary kernel for CPUs needs contiguous heads, but latent attention rotates a slice of each.
            options["compilation-config"] = json.dumps({"custom_ops": ["all", "-rotary_embedding"]})
    if beyond_tokenizer := range(model.vocab_size, hf.vocab_size):
        flags += ["--masked-token-ids", *map(str, beyond_tokenizer)]
    flags += [f"--{name}={value}" for name, value in options.items()]
    return [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model.path), *flags, *rollout.vllm_args]


def _config_overrides(architecture: Architecture) -> dict[str, Any]:
    """The changes to config.json with which vLLM builds the same model as the trainer."""
    hf, overrides = architecture.hf, dict[str, Any](head_dtype="float32")
    for block in architecture.blocks:
        overrides |= block.vllm_overrides()
    if getattr(hf, "sliding_window", None) and not any(getattr(block, "window", None) for block in architecture.blocks):
        overrides["sliding_window"] = None  # which vLLM would apply to every layer, whatever layer_types says
    if architecture.fp8_block:  # it is sent dequantized weights
        overrides[QUANTIZATION] = None
    if hf.base_config_key:  # transformers ties the embeddings by the outer config, and vLLM by the inner one
        overrides[hf.base_config_key] = {"tie_word_embeddings": hf.tie_word_embeddings}
    return overrides


def server_environment(gpus: list[str], transport: str, address: str = LOOPBACK) -> dict[str, str]:
    """A server's environment variables. `address` is the one by which the server's own processes reach each other."""
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus) or "-1",  # vLLM takes an empty list for GPUs still to come
        # FlashInfer builds its kernels with the ninja that is installed beside this Python.
        "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]),
        "VLLM_SERVER_DEV_MODE": "1",  # opens the token and weight routes
        "VLLM_API_KEY": "",  # the user's own would lock us out
        "VLLM_HOST_IP": address,
        # CUDA IPC handles are pickles. They are read only from requests that have shown the secret.
        "VLLM_ALLOW_INSECURE_SERIALIZATION": str(int(transport == "ipc")),
        "VLLM_MAX_STOP_STRINGS": str(2**20),  # its default of 4 guards a public server
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }


def gpu_memory_share(config: Config) -> float:
    """vLLM's `--gpu-memory-utilization`. A colocated trainer keeps at least its CUDA context and NCCL's buffers."""
    if chosen := re.findall(r"--gpu.memory.utilization[= ]([\d.]+)", " ".join(config.rollout.vllm_args)):
        return float(chosen[-1])
    if config.rollout.placement == "separate":
        return 0.9
    return 0.8 if config.model.offload else 0.35
