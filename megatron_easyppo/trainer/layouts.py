"""Checks that a model allows a parallel layout. Each error suggests sizes that work."""

from megatron_easyppo.config import Config
from megatron_easyppo.config.sections import ModelConfig, ParallelConfig, RolloutConfig
from megatron_easyppo.errors import UserError
from megatron_easyppo.trainer import fp8
from megatron_easyppo.weights.architecture import Architecture
from megatron_easyppo.weights.blocks.block import Rule

_LARGEST_SUGGESTED_SIZE = 1024


def check_layout(architecture: Architecture, parallel: ParallelConfig, model: ModelConfig, key: str) -> None:
    """Raise if the model cannot train in this layout. `key` is the layout's name in the config."""
    hf = architecture.hf
    layers, stages = hf.num_hidden_layers, parallel.pipeline * parallel.virtual_pipeline
    if stages > layers:
        raise UserError(
            f"{key}.pipeline x {key}.virtual_pipeline is {stages}, but the model has only {layers} layers: "
            f"use {key}.pipeline={min(parallel.pipeline, layers)} "
            f"{key}.virtual_pipeline={max(1, layers // parallel.pipeline)}"
        )
    blocks, experts = architecture.blocks, architecture.expert_count
    _require(f"{key}.tensor", parallel.tensor, [rule for block in blocks for rule in block.tensor_rules()])
    _require(
        f"{key}.context", parallel.context, [rule for block in blocks for rule in block.context_rules(parallel.tensor)]
    )
    need = f"divide the model's {experts} experts" if experts else "be 1 for a model without experts"
    _require(f"{key}.expert", parallel.expert, [Rule(need, lambda size: (experts or 1) % size == 0)])
    if model.fp8:
        fp8.check_widths(model.fp8, blocks, parallel.tensor, f"{key}.tensor")


def check_critic(critic: Architecture, actor: Architecture, config: Config) -> None:
    longest = actor.longest_sequence(config)
    if (limit := critic.hf.max_position_embeddings) < longest:
        raise UserError(
            f"critic.path has a max_position_embeddings of {limit}, but sequences reach {longest} tokens: "
            "lower data.max_prompt_tokens or rollout.max_response_tokens, or use another critic"
        )
    try:
        check_layout(critic, config.critic.parallel or config.parallel, config.model, "critic.parallel")
    except UserError as error:
        note = "" if config.critic.parallel else " (critic.parallel is null, so the critic has the actor's layout)"
        raise UserError(f"{error}{note}") from None


def check_servers(architecture: Architecture, rollout: RolloutConfig) -> None:
    """Raise if the sampler cannot run the model with these rollout settings."""
    hf, rules = architecture.hf, [rule for block in architecture.blocks for rule in block.sampler_rules()]
    if rollout.engine == "vllm" and hf.tie_word_embeddings and not architecture.family.vllm_ties_embeddings:
        raise UserError(f"vLLM ignores tie_word_embeddings for {hf.model_type}: use a model with untied weights")
    for width in rollout.widths:
        _require("rollout.tensor_parallel", width, rules)
        if architecture.experts and rollout.fp8 == "per_block" and (share := hf.moe_intermediate_size // width) % 128:
            # vLLM would pad the experts, never count a layer as whole, and so hold all that it is sent until the end.
            raise UserError(
                f"rollout.fp8=per_block needs weights whose sizes are multiples of 128, "
                f"but with rollout.tensor_parallel={width} "
                f"a GPU's part of an expert is {share} wide: "
                "use a smaller rollout.tensor_parallel, or rollout.fp8=per_channel"
            )


def _require(key: str, size: int, rules: list[Rule]) -> None:
    if broken := list(dict.fromkeys(rule.need for rule in rules if not rule.allows(size))):
        allowed = [
            other for other in range(1, _LARGEST_SUGGESTED_SIZE + 1) if all(rule.allows(other) for rule in rules)
        ]
        raise UserError(f"{key} is {size}, but must {' and '.join(broken)}: use one of {allowed}")
