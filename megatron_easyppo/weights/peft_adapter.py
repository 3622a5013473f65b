"""A checkpoint's LoRA adapters as the folder that peft writes, which vLLM loads too."""

import json
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from megatron_easyppo.weights.contents import ADAPTER_CONFIG
from megatron_easyppo.weights.folder import ModelFolder
from megatron_easyppo.weights.lora import module_name
from megatron_easyppo.weights.table import is_expert

_Factors = tuple[Tensor, Tensor]  # A and B


def write_adapter(source: ModelFolder, folder: Path) -> None:
    assert source.base and source.manifest
    trainable, dtype = source.base.trainable, getattr(torch, source.manifest["dtype"])
    family = source.architecture.family
    by_module: dict[str, _Factors] = {}
    stacks: dict[str, list[_Factors]] = defaultdict(list)
    targets: set[str] = set()
    for adapter in trainable.adapters(source.rows):
        a, b = (source.saved_weights.read(key).to(dtype) for key in adapter.keys)
        if is_expert(adapter.row.key) and family.stacks_expert_adapters:
            # peft wraps the experts' module once for each of its two tensors, the gate and up projections innermost.
            experts = adapter.targets[0].rsplit(".", 3)[0]
            stacks[f"{experts}.base_layer" if len(adapter.targets) > 1 else experts].append((a, b))
        else:
            by_module |= {name.removesuffix(".weight"): (a, b) for name, a, b in adapter.by_target(a, b)}
            targets.update(map(module_name, adapter.targets))
    for module, experts_factors in stacks.items():
        each_a, each_b = zip(*experts_factors, strict=True)
        by_module[module] = torch.cat(each_a), torch.stack(each_b, -1).flatten(1)

    hub_name, _, commit = (source.base.hub_name or "").partition("@")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": hub_name or source.base.path,
        "revision": commit or None,
        "r": trainable.lora_rank,
        "lora_alpha": trainable.lora_alpha,
        "target_modules": sorted(targets),
        "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"] if stacks else None,
    }
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": factor.contiguous()
        for module, factors in by_module.items()
        for letter, factor in zip("AB", factors, strict=True)
    }
    save_file(tensors, path := folder / "adapter_model.safetensors", metadata={"format": "pt"})
    path.chmod((folder / ADAPTER_CONFIG).stat().st_mode)  # safetensors ignores the umask
