"""Which fused kernels the layers use. Each is used wherever its library is installed and there is a GPU."""

from importlib.util import find_spec

from megatron.core.extensions.transformer_engine import HAVE_TE

from megatron_easyppo.config.sections import ModelConfig


def fusions(config: ModelConfig, on_gpu: bool) -> dict[str, bool]:
    """The options of Megatron's TransformerConfig that turn on fused kernels."""
    transformer_engine = config.transformer_engine and HAVE_TE
    # In fp32, Apex's kernel would let cuBLAS compute in half precision.
    apex = on_gpu and config.dtype == "bfloat16" and find_spec("fused_weight_gradient_mlp_cuda") is not None
    return {
        "bias_activation_fusion": on_gpu,  # SwiGLU, in Megatron's own Triton kernels
        "apply_rope_fusion": transformer_engine,
        "moe_permute_fusion": transformer_engine,
        # The plain linear layers call Apex's kernel for this. Transformer Engine's have their own, but Megatron
        # builds its output layer from a plain one, and refuses the option without Apex.
        "gradient_accumulation_fusion": apex,
    }
