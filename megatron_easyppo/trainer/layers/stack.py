"""The spec of Megatron's HybridStack for a model's blocks. Each block is one layer of that stack."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.transformer import ModuleSpec
from torch import Tensor

from megatron_easyppo.trainer.layers import attention, delta_net, experts, latent_attention
from megatron_easyppo.trainer.layers.parts import Parts
from megatron_easyppo.weights.blocks.block import Block

# By a block's symbol: its field of HybridStackSubmodules, and what makes its spec.
_SPECS: dict[str, tuple[str, Callable[[Parts, Any], ModuleSpec]]] = {
    "*": ("attention_layer", attention.spec),
    "+": ("mla_layer", latent_attention.spec),
    "G": ("gdn_layer", delta_net.spec),
    "-": ("mlp_layer", lambda parts, _: ModuleSpec(MLPLayer, submodules=parts.mlp_half())),
    "E": ("moe_layer", experts.spec),
}


class OffloadingStack(HybridStack):
    """Keeps what the layers save for the backward pass in host memory. With recomputation, that is their inputs."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return super().forward(*args, **kwargs)


def stack_spec(blocks: list[Block], parts: Parts, offload_activations: bool) -> ModuleSpec:
    layers = HybridStackSubmodules(final_norm=parts.norm)
    for block in blocks:
        field, spec = _SPECS[block.symbol]
        setattr(layers, field, spec(parts, block))
    return ModuleSpec(OffloadingStack if offload_activations else HybridStack, submodules=layers)
