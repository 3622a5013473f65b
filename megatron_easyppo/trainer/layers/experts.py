"""Megatron's mixture of experts, with a router that can follow the sampler's choices."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core.transformer import ModuleSpec, TransformerLayer
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_easyppo.trainer.layers.parts import Parts
from megatron_easyppo.trainer.sequences import PackedSequences
from megatron_easyppo.weights.blocks.experts import Experts


def spec(parts: Parts, block: Experts) -> ModuleSpec:
    half = parts.mlp_half(block.count)
    submodules = replace(half.mlp.keywords["submodules"], router=Router)
    half = replace(half, mlp=partial(ExpertsLayer, submodules=submodules), sharded_state_dict_keys_map={})
    return ModuleSpec(TransformerLayer, submodules=half)


class ExpertsLayer(MoELayer):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Drop the routing maps afterwards. They would keep over a GiB on the GPU while the model is offloaded."""
        outputs = super().forward(*args, **kwargs)
        self.token_dispatcher.routing_map = self.token_dispatcher.reversed_local_input_permutation_mapping = None
        return outputs


class Router(TopKRouter):
    """A top-k router that can replay the sampler's choices of experts.

    The choices arrive with the pack, so a recomputed layer finds them again in any pipeline schedule.
    Megatron's own RouterReplay is global to the process, and relies on the order of the backward passes.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.score_function == "sigmoid":  # Megatron's own bias would move with every update
            self.expert_bias = torch.nn.Parameter(torch.empty(self.num_experts), requires_grad=False)

    def routing(self, logits: Tensor, *, packed_seq_params: PackedSequences, **options: Any) -> tuple[Tensor, Tensor]:
        """[tokens, experts] each: the weights of the chosen experts, and which those are."""
        weights, own_choice = super().routing(logits, packed_seq_params=packed_seq_params, **options)
        if not (pack := packed_seq_params.routing):
            return weights, own_choice
        layer, choice = (self.layer_number - 1) // 2, own_choice  # Megatron counts attention and MLP separately, from 1
        if pack.experts is not None:
            given = pack.experts[:, layer].long()
            # Padding, and tokens after a segment's last action, have no recorded choice.
            indices = torch.where(given >= 0, given, own_choice.to(torch.uint8).topk(self.topk).indices)
            weights, choice = topk_routing_with_score_function(
                logits.view(-1, self.num_experts),
                self.topk,
                use_pre_softmax=self.config.moe_router_pre_softmax,
                scaling_factor=self.config.moe_router_topk_scaling_factor,
                score_function=self.score_function,
                precomputed_indices=indices,
            )
        pack.count(layer, choice, own_choice)
        return weights, choice
