"""A vLLM platform plugin that runs the CUDA wheel on an x86 CPU; `build.py` installs it beside the kernels."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

# The kernels are built for AVX2, and on a newer CPU vLLM would call others.
for extension in ("avx512", "avx512_bf16", "amx_tile"):
    setattr(torch.cpu, f"_is_{extension}_supported", lambda: False)


@cache
def _allow_routing_reports() -> None:
    """vLLM lists what its own runner lacks, and refuses that."""
    from vllm.config import VllmConfig

    lacking = VllmConfig._get_standalone_cpu_model_runner_unsupported_features
    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda config: [
        feature for feature in lacking(config) if not feature.startswith("routed-expert")
    ]


class TritonFreeCpuPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        # vLLM's x86 runner needs triton-cpu, which has no release; its runner for other CPUs does not.
        return CpuArchEnum.OTHER

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        # vLLM gives even a lone CPU worker its own process, to bind its threads to cores. Ours are not bound, so the
        # worker stays in the engine's process, as on a GPU, and one process fewer has to import vLLM.
        executor = vllm_config.parallel_config.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        vllm_config.parallel_config.distributed_executor_backend = executor
        if vllm_config.aux_output_config.enabled:
            vllm_config.parallel_config.worker_cls = "vllm_cpu_routing.Worker"
            _allow_routing_reports()

    @classmethod
    def import_kernels(cls) -> None:
        torch.ops.load_library(str(Path(__file__).with_name("_C_AVX2.so")))
        # The sampler calls torch.compile even under --enforce-eager, and raises if compilation is disabled outright.
        torch.compiler.set_stance("force_eager")
