"""Which of the algorithm's settings go together."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_easyppo.config.schema import Config

CRITIC_FREE_ESTIMATORS = ("grpo", "dr_grpo", "batch_centered")
CATEGORICAL_LOSSES = ("hl_gauss", "one_hot", "two_hot", "bernoulli")
# EasyPPO's value clip is for rewards from -1 to 1. On a wider scale it would keep the critic from following them.
_WIDEST_RANGE_OF_THE_PAPER = 2


def settle_method(config: "Config") -> "Config":
    """Adapt EasyPPO's defaults to the chosen method, and refuse settings that do not go together.

    A default that the method has no use for is switched off. Setting such a key explicitly is an error.
    """
    config = _without_unused_critic_settings(config)
    config = _without_unused_actor_settings(config)
    critic = config.critic
    if critic.noise_normalize and critic.spread == "predicted" and critic.loss not in CATEGORICAL_LOSSES:
        raise ValueError(
            "critic.spread=predicted needs a critic that predicts a distribution: add algorithm/easyppo_hl_gauss"
        )
    config = _with_fitting_defaults(config)
    _require_several_responses(config)
    if config.rollout.max_staleness_steps:
        _check_asynchronous_rollouts(config)
    if config.replay_buffer.steps:
        _check_replay_buffer(config)
    return config


def _without_unused_critic_settings(config: "Config") -> "Config":
    estimator = f"advantage.estimator={config.advantage.estimator}"
    if config.advantage.estimator in CRITIC_FREE_ESTIMATORS:
        config = _switched_off(config, "critic", f"{estimator} uses no critic", loss=None)
        config = _switched_off(config, "advantage", f"{estimator} judges whole responses", gamma=1.0, lambda_=1.0)
        config = _switched_off(config, "advantage", f"{estimator} sets its own baseline and scale", whiten=False)
    if config.critic.loss is None:
        if config.advantage.estimator in ("gae", "vapo", "vtrace"):
            raise ValueError(f"{estimator} needs a critic's values, but critic.loss is null: set critic.loss=mse")
        reason = "this method has no critic"
        config = _switched_off(config, "critic", reason, noise_normalize=False, filter_truncated=False)
    if config.critic.loss in CATEGORICAL_LOSSES:
        config = _switched_off(config, "critic", f"critic.loss={config.critic.loss} has no value clip", value_clip=None)
    return config


def _without_unused_actor_settings(config: "Config") -> "Config":
    loss = f"actor.loss={config.actor.loss}"
    if config.actor.loss in ("abc", "sapo", "gspo", "unclipped", "flash_reinforce"):
        config = _switched_off(config, "actor", f"{loss} has no dual clip", dual_clip=None)
    if config.actor.loss == "flash_reinforce":
        config = _switched_off(config, "actor", f"{loss} takes one update for each batch", mini_batches=1, epochs=1)
        config = _switched_off(config, "actor", f"{loss} already corrects for the sampler", importance_cap=None)
    if config.advantage.estimator == "vtrace":
        estimator = "advantage.estimator=vtrace"
        config = _switched_off(config, "advantage", f"whitening would undo the weights of {estimator}", whiten=False)
        config = _switched_off(config, "actor", f"{estimator} already corrects for the sampler", importance_cap=None)
        if config.actor.loss == "flash_reinforce":
            raise ValueError(f"{estimator} and {loss} both correct for the sampler: choose one")
    return config


def _with_fitting_defaults(config: "Config") -> "Config":
    """Change the defaults that would be wrong with GSPO, a wide reward range or a quantized sampler."""
    lowest, highest = config.task.reward_range
    if config.actor.loss == "gspo":
        config = _with_defaults(config, "actor", clip_low=3e-4, clip_high=4e-4, averaging="sequence_mean")
    if config.critic.value_clip and highest - lowest > _WIDEST_RANGE_OF_THE_PAPER:
        scale = (highest - lowest) / _WIDEST_RANGE_OF_THE_PAPER
        config = _with_defaults(config, "critic", value_clip=scale * config.critic.value_clip)
    if (config.model.fp8 or config.rollout.is_quantized) and not _corrects_for_the_sampler(config):
        if _is_users_function(config.actor.loss) and "importance_cap" not in config.actor.model_fields_set:
            raise ValueError(
                "with FP8 or a quantized sampler, the sampler's policy differs from the trainer's: set "
                "actor.importance_cap=2 to correct for that, or actor.importance_cap=null if your own loss does"
            )
        config = _with_defaults(config, "actor", importance_cap=2.0)
    return config


def _corrects_for_the_sampler(config: "Config") -> bool:
    actor = config.actor
    return bool(actor.importance_cap) or actor.loss == "flash_reinforce" or config.advantage.estimator == "vtrace"


def _is_users_function(name: str) -> bool:
    return ":" in name or "." in name


def _with_defaults(config: "Config", section_name: str, **defaults: Any) -> "Config":
    """Set those of these keys that the user has not set. Validation calls this, so it cannot use `with_changes`."""
    section = getattr(config, section_name)
    unset = {name: value for name, value in defaults.items() if name not in section.model_fields_set}
    return config.model_copy(update={section_name: section.model_copy(update=unset)})


def _switched_off(config: "Config", section_name: str, reason: str, **off: Any) -> "Config":
    """Give these keys the values in `off`, and raise an error with `reason` if the user has set other values."""
    section = getattr(config, section_name)
    for name, value in off.items():
        if name in section.model_fields_set and getattr(section, name) != value:
            key = f"{section_name}.{name.rstrip('_')}"
            spelling = "null" if value is None else str(value).lower()
            raise ValueError(f"{key} is set, but {reason}: set {key}={spelling}, or start from the method's overlay")
    return _with_defaults(config, section_name, **off)


def _require_several_responses(config: "Config") -> None:
    estimator = config.advantage.estimator
    if estimator == "batch_centered" and config.responses_per_step == 1:
        raise ValueError("advantage.estimator=batch_centered needs several responses: raise rollout.prompts_per_step")
    for key, is_on, remedy in [
        (
            "critic.noise_normalize",
            config.critic.noise_normalize and config.critic.spread == "group",
            "critic.noise_normalize=false, or with a categorical critic critic.spread=predicted",
        ),
        (f"advantage.estimator={estimator}", estimator in ("grpo", "dr_grpo"), "advantage.estimator=batch_centered"),
        ("rollout.dynamic_sampling", config.rollout.dynamic_sampling, "rollout.dynamic_sampling=false"),
    ]:
        if is_on and config.rollout.samples_per_prompt == 1:
            raise ValueError(
                f"{key} needs several responses to each prompt: "
                f"raise rollout.samples_per_prompt above 1, or set {remedy}"
            )


def _check_asynchronous_rollouts(config: "Config") -> None:
    rollout = config.rollout
    if rollout.placement != "separate":
        need = "devices of its own for sampling: set rollout.placement=separate"
    elif rollout.dynamic_sampling:
        need = "to know each step's prompts in advance: set rollout.dynamic_sampling=false"
    elif not (_corrects_for_the_sampler(config) or _is_users_function(config.actor.loss)):
        # A user's loss gets the sampler's log-probs, so it can make its own correction.
        need = "a correction: set actor.importance_cap=2, or add algorithm/impala or algorithm/flash_reinforce"
    else:
        return
    raise ValueError(f"rollout.max_staleness_steps={rollout.max_staleness_steps} needs {need}")


def _check_replay_buffer(config: "Config") -> None:
    if not config.critic.loss:
        raise ValueError(
            "replay_buffer.steps draws episodes by the critic's error, but this method has no critic: "
            "set replay_buffer.steps=0"
        )
    if not config.replay_buffer.train_actor:
        return
    if _is_users_function(config.advantage.estimator):
        raise ValueError(
            "replay_buffer.train_actor draws episodes without their groups, which your own advantage.estimator may "
            "need: use gae, vapo or vtrace, or set replay_buffer.train_actor=false"
        )
    if not _corrects_for_the_sampler(config):
        raise ValueError(
            "replay_buffer.train_actor needs an off-policy correction: set actor.importance_cap=2, "
            "advantage.estimator=vtrace or actor.loss=flash_reinforce"
        )
