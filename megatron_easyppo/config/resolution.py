"""The settings that a config may leave to the hardware."""

from megatron_easyppo.config.schema import Config


def resolve(config: Config, *, on_gpus: bool, has_transformer_engine: bool = False) -> Config:
    """Fill in the settings that were left to the hardware. Explicit values stay, even if the hardware lacks support."""
    model, rollout = config.model, config.rollout
    dtype = model.given_dtype or ("bfloat16" if on_gpus else "float32")
    engine = rollout.given_engine or ("vllm" if on_gpus else "transformers")
    offload = model.given_offload
    if offload is None:
        offload = on_gpus and rollout.placement == "colocated"
    transformer_engine = model.given_transformer_engine
    if transformer_engine is None:
        transformer_engine = on_gpus and has_transformer_engine and dtype == "bfloat16"
    return config.with_changes(
        {
            "model.dtype": dtype,
            "model.offload": offload,
            "model.transformer_engine": transformer_engine,
            "rollout.engine": engine,
        }
    )
