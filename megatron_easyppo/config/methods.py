"""Which of the algorithm's settings go together."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_easyppo.config.schema import Config
    from megatron_easyppo.config.sections import Section

CRITIC_FREE_ESTIMATORS = ("grpo", "dr_grpo", "batch_centered")
CATEGORICAL_LOSSES = ("hl_gauss", "one_hot", "two_hot", "bernoulli")
# EasyPPO's value clip is for rewards from -1 to 1. On a wider scale it would keep the critic from following them.
_WIDEST_RANGE_OF_THE_PAPER = 2


def settle_method(config: "Config") -> None:
    """Switch off those of EasyPPO's defaults that the method has no use for. Asking for one of them is refused."""
    advantage, actor, critic = config.advantage, config.actor, config.critic
    estimator = f"advantage.estimator={advantage.estimator}"
    if advantage.estimator in CRITIC_FREE_ESTIMATORS:
        _switch_off(critic, "critic", f"{estimator} uses no critic", loss=None)
        _switch_off(advantage, "advantage", f"{estimator} judges whole responses", gamma=1.0, lambda_=1.0)
        _switch_off(advantage, "advantage", f"{estimator} sets its own baseline and scale", whiten=False)
    if critic.loss is None:
        if advantage.estimator in ("gae", "vapo", "vtrace"):
            raise ValueError(f"{estimator} needs a critic's values, but critic.loss is null: set critic.loss=mse")
        _switch_off(critic, "critic", "this method has no critic", noise_normalize=False, filter_truncated=False)
    if critic.loss in CATEGORICAL_LOSSES:
        _switch_off(critic, "critic", f"critic.loss={critic.loss} has no value clip", value_clip=None)
    if actor.loss in ("abc", "sapo", "gspo", "unclipped", "flash_reinforce"):
        _switch_off(actor, "actor", f"actor.loss={actor.loss} has no dual clip", dual_clip=None)
    if actor.loss == "flash_reinforce":
        loss = "actor.loss=flash_reinforce"
        _switch_off(actor, "actor", f"{loss} takes one update for each batch", mini_batches=1, epochs=1)
        _switch_off(actor, "actor", f"{loss} already corrects for the sampler", importance_cap=None)
    if advantage.estimator == "vtrace":
        _switch_off(advantage, "advantage", f"whitening would undo the weights of {estimator}", whiten=False)
        _switch_off(actor, "actor", f"{estimator} already corrects for the sampler", importance_cap=None)
        if actor.loss == "flash_reinforce":
            raise ValueError(f"{estimator} and actor.loss=flash_reinforce both correct for the sampler: choose one")
    if critic.noise_normalize and critic.spread == "predicted" and critic.loss not in CATEGORICAL_LOSSES:
        raise ValueError(
            "critic.spread=predicted needs a critic that predicts a distribution: add algorithm/easyppo_hl_gauss"
        )
    _bring_defaults(config)
    _require_something_to_compare(config)
    if config.rollout.max_staleness_steps:
        _require_fitness_for_stale_samples(config)


def _bring_defaults(config: "Config") -> None:
    """Some settings need other defaults than EasyPPO's to be right."""
    actor, (lowest, highest) = config.actor, config.task.reward_range
    if actor.loss == "gspo":
        _set_defaults(actor, clip_low=3e-4, clip_high=4e-4, averaging="sequence_mean")
    if config.critic.value_clip and highest - lowest > _WIDEST_RANGE_OF_THE_PAPER:
        scale = (highest - lowest) / _WIDEST_RANGE_OF_THE_PAPER
        _set_defaults(config.critic, value_clip=scale * config.critic.value_clip)
    if (config.model.fp8 or config.rollout.is_quantized) and not _corrects_for_the_sampler(config):
        if _is_own(actor.loss) and "importance_cap" not in actor.model_fields_set:
            raise ValueError(
                "with FP8 or a quantized sampler, the sampler's policy differs from the trainer's: set "
                "actor.importance_cap=2 to correct for that, or actor.importance_cap=null if your own loss does"
            )
        _set_defaults(actor, importance_cap=2.0)


def _corrects_for_the_sampler(config: "Config") -> bool:
    actor = config.actor
    return bool(actor.importance_cap) or actor.loss == "flash_reinforce" or config.advantage.estimator == "vtrace"


def _is_own(name: str) -> bool:
    return ":" in name or "." in name


def _set_defaults(section: "Section", **defaults: Any) -> None:
    for name in defaults.keys() - section.model_fields_set:
        setattr(section, name, defaults[name])


def _switch_off(section: "Section", section_name: str, reason: str, **off: Any) -> None:
    for name, value in off.items():
        if name in section.model_fields_set and getattr(section, name) != value:
            key, spelling = f"{section_name}.{name.rstrip('_')}", "null" if value is None else str(value).lower()
            raise ValueError(f"{key} is set, but {reason}: set {key}={spelling}, or start from the method's overlay")
        setattr(section, name, value)


def _require_something_to_compare(config: "Config") -> None:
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
                f"{key} needs a spread of returns for each prompt: "
                f"raise rollout.samples_per_prompt above 1, or set {remedy}"
            )


def _require_fitness_for_stale_samples(config: "Config") -> None:
    rollout = config.rollout
    if rollout.placement != "separate":
        need = "devices of its own for sampling: set rollout.placement=separate"
    elif rollout.dynamic_sampling:
        need = "to know each step's prompts in advance: set rollout.dynamic_sampling=false"
    elif not (_corrects_for_the_sampler(config) or _is_own(config.actor.loss)):  # which sees the sampler's log-probs
        need = "a correction: set actor.importance_cap=2, or add algorithm/impala or algorithm/flash_reinforce"
    else:
        return
    raise ValueError(f"rollout.max_staleness_steps={rollout.max_staleness_steps} needs {need}")
