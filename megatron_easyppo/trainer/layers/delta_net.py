"""Megatron's Gated DeltaNet, on flash-linear-attention's kernels, or in plain torch on a CPU."""

from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules, common, gdn
from megatron.core.transformer import ModuleSpec, TransformerLayer
from torch import Tensor

from megatron_easyppo.trainer.layers.parts import Parts
from megatron_easyppo.weights.blocks.block import Block


def spec(parts: Parts, _: Block) -> ModuleSpec:
    if torch.device(torch.cuda.current_device()).type == "cpu":
        _use_plain_torch()
    elif find_spec("fla"):
        _make_kernels_independent_of_length()
    half = parts.mixer_half()
    linears = half.self_attention.submodules
    submodules = GatedDeltaNetSubmodules(linears.linear_qkv, DeltaNetNorm, linears.linear_proj)
    half = replace(
        half,
        self_attention=ModuleSpec(DeltaNet, submodules=submodules),
        sharded_state_dict_keys_map={"input_layernorm.": "self_attention.in_proj.layer_norm_"},
    )
    return ModuleSpec(TransformerLayer, submodules=half)


class DeltaNetNorm(torch.nn.RMSNorm):
    """The output norm, which unlike the model's other norms is not zero-centred.

    Megatron's would be zero-centred, which changes what weight decay does.
    """

    def __init__(self, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=torch.float32)

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden.float())


class DeltaNet(GatedDeltaNet):
    gate_params_dtype = torch.float32  # the decay is an exponential of an exponential of these

    def _resolve_cu_seqlens(self, _padded_bounds: None, bounds: Tensor, *_: Any, **__: Any) -> Tensor:
        """Skip Megatron's check of the sequences' bounds, which waits for the GPU four times in each layer."""
        return bounds


@cache
def _make_kernels_independent_of_length() -> None:
    """Keep flash-linear-attention from tuning and compiling its kernels again for each length of pack.

    It derives a constant, NB, from that length. No result depends on NB, but each new value has the convolution tuned
    again, for half a minute, and has torch compile the L2 norm again.
    """
    from fla.modules.conv.triton.kernels import causal_conv1d_bwd_kernel, causal_conv1d_fwd_kernel

    for kernel in (causal_conv1d_fwd_kernel, causal_conv1d_bwd_kernel):
        kernel.values["NB"] = lambda _arguments: 1
    common.l2norm = common.torch_l2norm


def _use_plain_torch() -> None:
    common.HAVE_FLA, common.l2norm = True, common.torch_l2norm
    gdn.causal_conv1d, gdn.chunk_gated_delta_rule = _packed_convolution, _packed_delta_rule


def _packed_convolution(x: Tensor, weight: Tensor, cu_seqlens: Tensor, **_: Any) -> tuple[Tensor, None]:
    """A causal convolution and SiLU over [1, tokens, channels], in which no sequence sees the one before it."""
    channels, taps = weight.shape
    sequences = x.mT.split(cu_seqlens.diff().tolist(), -1)
    outputs = [F.conv1d(F.pad(sequence, (taps - 1, 0)), weight[:, None], groups=channels) for sequence in sequences]
    return F.silu(torch.cat(outputs, -1).mT), None


def _packed_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """The gated delta rule over inputs of [1, tokens, heads, ...]. Each sequence starts from an empty state."""
    sequences = zip(*(tensor.split(cu_seqlens.diff().tolist(), 1) for tensor in (q, k, v, g, beta)), strict=True)
    return torch.cat([gdn.torch_chunk_gated_delta_rule(*sequence)[0] for sequence in sequences], 1), None
