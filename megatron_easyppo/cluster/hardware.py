"""What this node has, and the settings that follow from it."""

import logging
import os
from importlib.util import find_spec
from pathlib import Path

import torch

from megatron_easyppo.config import Config, resolve
from megatron_easyppo.errors import RunError, UserError

log = logging.getLogger(__name__)


def count_gpus() -> int:
    gpus, granted = torch.cuda.device_count(), int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)
    if granted and not gpus and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        message = f"Slurm gave this node {granted} GPU(s), but torch sees none"
        if Path("/proc/driver/nvidia").exists():
            raise RunError(f"{message}: check the driver, the container's access to GPUs, and torch's CUDA build")
        log.warning("%s, and there is no NVIDIA driver; running on the CPU", message)
    return gpus


def gpu_memory_bytes() -> int:
    return torch.cuda.get_device_properties(0).total_memory


def fp8_hardware() -> tuple[tuple[int, int], tuple[int, int]]:
    """The GPU's compute capability, and torch's CUDA version."""
    major, minor = str(torch.version.cuda).split(".")[:2]
    return torch.cuda.get_device_capability(0), (int(major), int(minor))


def resolve_for_node(config: Config, gpus: int) -> Config:
    return resolve(config, on_gpus=bool(gpus), has_transformer_engine=find_spec("transformer_engine") is not None)


def check_node(config: Config, gpus: int) -> None:
    """Refuse the settings of a resolved config that this node cannot honour."""
    model, rollout = config.model, config.rollout
    if config.run.wandb_project and find_spec("wandb") is None:
        raise UserError("run.wandb_project is set, but wandb is not installed: run `pip install wandb`")
    if config.starts_vllm and find_spec("vllm") is None:
        raise UserError(
            "rollout.engine is vllm, but vLLM is not installed: "
            "install this package with its `vllm` extra, or set rollout.engine=transformers"
        )
    obstacle = _obstacle_to_transformer_engine(config, gpus)
    if obstacle and (model.fp8 or model.transformer_engine):
        raise UserError(
            f"{'model.fp8' if model.fp8 else 'model.transformer_engine'} needs Transformer Engine, but {obstacle}"
        )
    if rollout.fp8 and not (gpus and rollout.engine == "vllm" and model.dtype == "bfloat16"):
        raise UserError("rollout.fp8 needs a GPU, rollout.engine=vllm and model.dtype=bfloat16")


def _obstacle_to_transformer_engine(config: Config, gpus: int) -> str | None:
    if not gpus:
        return "there is no GPU"
    if config.model.dtype != "bfloat16":
        return "its fused attention needs model.dtype=bfloat16"
    if find_spec("transformer_engine") is None:
        return "it is not installed: install this package with its `gpu` extra"
    if not config.model.transformer_engine:
        return "model.transformer_engine is false"
    return None
