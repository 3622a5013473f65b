"""Builds this rank's chunks of a Megatron model from an architecture, and leaves their weights uninitialised."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from torch import Tensor

from megatron_easyppo.config.sections import ModelConfig
from megatron_easyppo.trainer import fp8, kernels
from megatron_easyppo.trainer.groups import Groups
from megatron_easyppo.trainer.layers.attention import has_plain_attention, window_options
from megatron_easyppo.trainer.layers.parts import Parts
from megatron_easyppo.trainer.layers.stack import stack_spec
from megatron_easyppo.weights.architecture import Architecture
from megatron_easyppo.weights.rope_settings import rope

# Each rank's share of the vocabulary is padded to a size that tensor cores multiply at full speed.
VOCAB_ALIGNMENT = 64


def build_chunks(architecture: Architecture, config: ModelConfig, groups: Groups, tied: bool) -> list[HybridModel]:
    hf, stages = architecture.hf, groups.pp.size() * groups.virtual_stages
    megatron = _transformer_config(architecture, config, groups)
    megatron_rotates = not (has_plain_attention(megatron) or megatron.multi_latent_attention)
    multiple = VOCAB_ALIGNMENT * groups.tp.size()
    symbols = [mixer.symbol + mlp.symbol for mixer, mlp in architecture.layers]
    pattern = "|".join("".join(symbols[layer] for layer in stage) for stage in architecture.stages(stages))
    chunks = []
    for index, stage in enumerate(range(groups.pp.rank(), stages, groups.pp.size())):
        chunk = HybridModel(
            megatron,
            stack_spec(architecture.blocks, Parts(megatron, groups), config.offload_activations),
            vocab_size=math.ceil(hf.vocab_size / multiple) * multiple,
            max_sequence_length=hf.max_position_embeddings,
            hybrid_layer_pattern=pattern,
            pre_process=stage == 0,
            post_process=stage == stages - 1,
            share_embeddings_and_output_weights=tied,
            position_embedding_type="rope" if megatron_rotates else "none",
            pg_collection=groups,
            vp_stage=index if groups.virtual_stages > 1 else None,
        )
        if megatron_rotates:
            chunk.rotary_pos_emb.inv_freq, _ = rope(hf)
        if chunk.pre_process and hf.pad_token_id is not None:
            detach = partial(_detach_pad_token, hf.pad_token_id, groups.tp)
            chunk.embedding.register_forward_hook(detach, with_kwargs=True)
        chunks.append(chunk.to(torch.cuda.current_device()))
    return chunks


def _transformer_config(architecture: Architecture, config: ModelConfig, groups: Groups) -> TransformerConfig:
    hf, dtype = architecture.hf, getattr(torch, config.dtype)
    options = dict(
        num_layers=2 * hf.num_hidden_layers,
        is_hybrid_model=True,
        hidden_size=hf.hidden_size,
        num_attention_heads=hf.num_attention_heads,
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        tensor_model_parallel_size=groups.tp.size(),
        sequence_parallel=groups.tp.size() > 1,
        pipeline_model_parallel_size=groups.pp.size(),
        virtual_pipeline_model_parallel_size=groups.virtual_stages if groups.virtual_stages > 1 else None,
        context_parallel_size=groups.cp.size(),
        expert_model_parallel_size=groups.ep.size(),
        expert_tensor_parallel_size=1,
        variable_seq_lengths=groups.virtual_stages == 1,  # interleaved stages deadlock when they exchange shapes
        moe_token_dispatcher_type="alltoall",  # the default refuses variable lengths, even in a dense model
        # Megatron then sums gradients over micro-batches and ranks, and averages over neither.
        calculate_per_token_loss=True,
        finalize_model_grads_func=_reduce_gradients,
        **_recompute_options(config.recomputed_layers(hf.num_hidden_layers)),
        **window_options(architecture.halves),
        **_layer_options(config),
        **kernels.fusions(config, on_gpu=torch.device(torch.cuda.current_device()).type == "cuda"),
        **architecture.family.megatron_options,
    )
    for block in architecture.blocks:
        options |= block.megatron_options()
    return (MLATransformerConfig if options.get("multi_latent_attention") else TransformerConfig)(**options)


def _recompute_options(layers: int) -> dict[str, Any]:
    """Options to recompute each stage's first `layers`, one at a time. Megatron counts a decoder layer as two."""
    if not layers:
        return {}
    return {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 2 * layers}


def _layer_options(config: ModelConfig) -> dict[str, Any]:
    if not config.transformer_engine:
        return {"transformer_impl": "local"}
    return {
        "transformer_impl": "transformer_engine",
        # Cached FP8 copies of the weights would stay on the GPU while the model is offloaded.
        "disable_parameter_transpose_cache": config.offload,
        **fp8.megatron_options(config.fp8),
    }


def _detach_pad_token(pad_token: int, tp: Any, _module: Any, _args: Any, inputs: Any, embedded: Tensor) -> Tensor:
    """As in transformers, looking up the pad token trains nothing. It matters where that token also ends each turn."""
    own_tokens = inputs["input_ids"].T.chunk(tp.size())[tp.rank()]  # [tokens / tensor parallel size, 1]
    return torch.where(own_tokens[..., None] == pad_token, embedded.detach(), embedded)


def _reduce_gradients(chunks: list[Any], _num_tokens: Any, **options: Any) -> None:
    """Losses arrive divided by their whole mini-batch's denominator, so Megatron is given no count to divide by."""
    finalize_model_grads(chunks, None, **options)
