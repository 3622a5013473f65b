"""Runs in each vLLM worker: DeepSeek-V3 with the latent norms of the models' own code and of transformers."""

from vllm.config import VllmConfig
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM

from megatron_easyppo.weights.blocks.latent_attention import LATENT_NORM_EPSILON


class DeepseekV3(DeepseekV3ForCausalLM):
    """vLLM gives those norms the config's rms_norm_eps, which is ten times as large in Moonlight."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for name, module in self.named_modules():
            if name.endswith((".q_a_layernorm", ".kv_a_layernorm")):
                module.variance_epsilon = LATENT_NORM_EPSILON
