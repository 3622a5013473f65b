"""Which parallel layouts a model allows. Each refusal names sizes that work."""

from collections.abc import Callable

from megatron_easyppo.config import Config
from megatron_easyppo.config.sections import ModelConfig, ParallelConfig, RolloutConfig
from megatron_easyppo.errors import UserError
from megatron_easyppo.trainer import fp8
from megatron_easyppo.weights.architecture import Architecture
from megatron_easyppo.weights.families.experts import expert_count, shared_expert_size


def check_layout(architecture: Architecture, parallel: ParallelConfig, model: ModelConfig, key: str) -> None:
    """`key` is the layout's name in the config."""
    hf = architecture.hf
    layers, stages = hf.num_hidden_layers, parallel.pipeline * parallel.virtual_pipeline
    if stages > layers:
        raise UserError(
            f"{key}.pipeline x {key}.virtual_pipeline is {stages}, but the model has only {layers} layers: "
            f"use {key}.pipeline={min(parallel.pipeline, layers)} "
            f"{key}.virtual_pipeline={max(1, layers // parallel.pipeline)}"
        )
    _check_tensor_size(architecture, f"{key}.tensor", parallel.tensor, {})
    if architecture.has_delta_net:
        heads = hf.linear_num_key_heads // parallel.tensor
        need = f"divide the {heads} key heads of Gated DeltaNet that each tensor-parallel rank has"
        _require(f"{key}.context", parallel.context, need, lambda n: heads % n == 0, heads)
    experts = expert_count(hf)
    need = f"divide the model's {experts} experts" if experts else "be 1 for a model without experts"
    _require(f"{key}.expert", parallel.expert, need, lambda n: (experts or 1) % n == 0, experts or 1)
    if model.fp8:
        fp8.check_widths(model.fp8, hf, parallel.tensor, f"{key}.tensor")


def check_critic(critic: Architecture, actor: Architecture, config: Config) -> None:
    longest = actor.longest_sequence(config)
    if (limit := critic.hf.max_position_embeddings) < longest:
        raise UserError(f"critic.path has a max_position_embeddings of {limit}, but sequences reach {longest} tokens")
    try:
        check_layout(critic, config.critic.parallel or config.parallel, config.model, "critic.parallel")
    except UserError as error:
        raise UserError(
            f"{error}{'' if config.critic.parallel else ' (null gives it the layout of the actor)'}"
        ) from None


def check_servers(architecture: Architecture, rollout: RolloutConfig) -> None:
    """Unlike the trainer, vLLM cuts each expert over its tensor-parallel ranks."""
    hf = architecture.hf
    experts = {"moe_intermediate_size": hf.moe_intermediate_size} if expert_count(hf) else {}
    for width in rollout.widths:
        _check_tensor_size(architecture, "rollout.tensor_parallel", width, experts)
        if experts and rollout.fp8 == "per_block" and (share := hf.moe_intermediate_size // width) % 128:
            # vLLM would pad the experts, never count a layer as whole, and so hold all that it is sent until the end.
            raise UserError(
                f"rollout.fp8=per_block needs widths that 128 divides, but with rollout.tensor_parallel={width} "
                f"a GPU's part of an expert is {share} wide: use a smaller size, or rollout.fp8=per_channel"
            )


def _check_tensor_size(architecture: Architecture, key: str, size: int, more: dict[str, int]) -> None:
    hf = architecture.hf
    counts = {
        "num_attention_heads": hf.num_attention_heads,
        "intermediate_size": 0 if expert_count(hf) else hf.intermediate_size,
        "shared_expert_intermediate_size": shared_expert_size(hf),
        "linear_num_key_heads": hf.linear_num_key_heads if architecture.has_delta_net else 0,
    } | more
    groups = hf.num_key_value_heads

    def works(n: int) -> bool:
        return all(count % n == 0 for count in counts.values()) and (groups % n == 0 or n % groups == 0)

    described = " and ".join(f"{field} ({count})" for field, count in counts.items() if count)
    need = f"divide the model's {described}, and divide or be a multiple of num_key_value_heads ({groups})"
    _require(key, size, need, works, hf.num_attention_heads)


def _require(key: str, size: int, need: str, works: Callable[[int], bool], largest: int) -> None:
    if not works(size):
        raise UserError(f"{key} is {size}, but must {need}: use one of {list(filter(works, range(1, largest + 1)))}")
