"""The whole config: what must hold between its sections, and what follows from them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import ValidationError, model_validator

from megatron_easyppo.config.dotted import with_settings
from megatron_easyppo.config.method_sections import ActorConfig, AdvantageConfig, CriticConfig, ReplayBufferConfig
from megatron_easyppo.config.methods import CATEGORICAL_LOSSES, settle_method
from megatron_easyppo.config.problems import describe_problems
from megatron_easyppo.config.sections import (
    DataConfig,
    EvalConfig,
    GuardConfig,
    ModelConfig,
    ParallelConfig,
    RolloutConfig,
    RunConfig,
)
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.config.values import Section
from megatron_easyppo.errors import UserError

# A share of the returns' range, on each side: room for a Gaussian around the lowest and the highest return.
_SUPPORT_MARGIN = 0.1
# The floor of a predicted standard deviation assumes the paper's group size. A size of 1 would make all weights equal.
_GROUP_SIZE_FOR_PREDICTED_STD = 16
_MAX_RESPONSES_PER_STEP = 2**20


class Config(Section):
    """A job's immutable config. Settings that are left to the hardware can be read only after `resolve`."""

    run: RunConfig
    model: ModelConfig
    parallel: ParallelConfig
    data: DataConfig
    task: TaskConfig
    rollout: RolloutConfig
    advantage: AdvantageConfig
    actor: ActorConfig
    critic: CriticConfig
    replay_buffer: ReplayBufferConfig
    eval: EvalConfig
    guard: GuardConfig

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], origins: Mapping[str, str] | None = None) -> Self:
        """Build a config from values by dotted key. An error names the key's origin, if `origins` has it."""
        sections = with_settings({section: {} for section in cls.model_fields}, settings)
        try:
            return cls.model_validate(sections)
        except ValidationError as error:
            raise UserError("\n".join(describe_problems(error, origins or {}))) from None

    def with_changes(self, changes: Mapping[str, Any]) -> Self:
        """A validated copy with other values for these dotted keys."""
        return self.from_settings({**self._settings(), **changes})

    def without(self, keys: Iterable[str]) -> Self:
        """A validated copy in which these keys, or whole sections, are back at their defaults."""
        dropped = set(keys)
        kept = {key: value for key, value in self._settings().items() if not {key, key.partition(".")[0]} & dropped}
        return self.from_settings(kept)

    def _settings(self) -> dict[str, Any]:
        """Return only the keys that were set, since a method may switch off a default but not an explicit value."""
        sections = self.model_dump(exclude_unset=True)
        return {f"{section}.{name}": value for section, keys in sections.items() for name, value in keys.items()}

    @model_validator(mode="after")
    def require_a_method_that_makes_sense(self) -> "Config":
        return settle_method(self)

    @model_validator(mode="after")
    def require_a_batch_of_workable_size(self) -> Self:
        prompts = self.rollout.prompts_per_step
        if self.responses_per_step > _MAX_RESPONSES_PER_STEP:
            raise ValueError(
                f"rollout.prompts_per_step times rollout.samples_per_prompt is {self.responses_per_step:,}, "
                f"but a step has at most {_MAX_RESPONSES_PER_STEP:,} responses"
            )
        for name, update in self.updates.items():
            by_group = name == "critic" and self.critic.keep_groups_whole
            available, unit = (prompts, "groups") if by_group else (self.responses_per_step, "responses")
            if update.mini_batches > available:
                raise ValueError(
                    f"{name}.mini_batches is {update.mini_batches}, but a step has only {available} {unit}"
                )
        return self

    @model_validator(mode="after")
    def require_some_data_to_have_weight(self) -> Self:
        if self.data.weights and not any(self.data.weights.values()):
            raise ValueError("data.weights are all 0, which leaves nothing to train on")
        return self

    @model_validator(mode="after")
    def require_a_size_for_each_replica(self) -> Self:
        sizes, replicas = self.rollout.tensor_parallel, self.rollout.replicas
        if isinstance(sizes, list) and replicas not in (None, len(sizes)):
            raise ValueError(f"rollout.tensor_parallel lists {len(sizes)} replicas, but rollout.replicas is {replicas}")
        return self

    @model_validator(mode="after")
    def require_vllm_for_its_settings(self) -> Self:
        for key in ("speculative_tokens", "expert_parallel", "nodes_per_server"):
            if getattr(self.rollout, key) and self.rollout.given_engine == "transformers":
                raise ValueError(f"rollout.{key} is a setting of vLLM's servers: set rollout.engine=vllm")
        return self

    @model_validator(mode="after")
    def require_layouts_that_megatron_can_run(self) -> Self:
        for key, layout in self.layouts.items():
            if layout.virtual_pipeline > layout.pipeline == 1:
                raise ValueError(
                    f"{key}.virtual_pipeline needs a pipeline: set it to 1, or {key}.pipeline to 2 or more"
                )
        if self.model.fp8 == "delayed" and "critic.parallel" in self.layouts:
            raise ValueError(
                "model.fp8=delayed exchanges all models' scales at once, so they need one layout: "
                "set critic.parallel=null, or model.fp8=tensorwise"
            )
        return self

    @model_validator(mode="after")
    def require_a_spread_to_probe(self) -> Self:
        critic = self.critic
        if critic.loss and critic.probe_every and self.rollout.samples_per_prompt == 1 and not self.predicts_spread:
            raise ValueError(
                "critic.probe_every needs the standard deviation of each prompt's returns: "
                "raise rollout.samples_per_prompt above 1, or with a categorical critic set critic.spread=predicted"
            )
        return self

    @property
    def predicts_spread(self) -> bool:
        return self.critic.spread == "predicted" and bool(self.value_bins)

    @property
    def replays_routing(self) -> bool:
        """Whether routing replay is on. It has an effect only if the actor is a mixture of experts."""
        return self.rollout.can_report_routing if self.actor.routing_replay is None else self.actor.routing_replay

    @property
    def starts_vllm(self) -> bool:
        return self.rollout.engine == "vllm" and not self.run.replay

    @property
    def layouts(self) -> dict[str, ParallelConfig]:
        """The job's parallel layouts, by config key. All of them are layouts of the same ranks."""
        own = self.critic.parallel if self.critic.loss else None
        return {"parallel": self.parallel} | ({"critic.parallel": own} if own else {})

    @property
    def updates(self) -> dict[str, ActorConfig | CriticConfig]:
        """The config section of each model that the method trains, by the model's name."""
        return {"actor": self.actor, "critic": self.critic} if self.critic.loss else {"actor": self.actor}

    @property
    def critic_only_steps(self) -> int:
        return self.critic.only_steps if self.critic.loss else 0

    @property
    def responses_per_step(self) -> int:
        return self.rollout.prompts_per_step * self.rollout.samples_per_prompt

    @property
    def replayed_per_step(self) -> int:
        """The number of episodes that a step draws from the replay buffer."""
        return (self.replay_buffer.episodes_per_step or self.responses_per_step) if self.replay_buffer.steps else 0

    @property
    def _possible_returns(self) -> tuple[float, float]:
        lowest, highest = self.task.reward_range
        if self.advantage.overlong_buffer_fraction:
            lowest -= self.advantage.overlong_penalty
        is_discounted = self.advantage.gamma < 1  # so that a distant reward is worth nearly 0
        return (min(lowest, 0), max(highest, 0)) if is_discounted else (lowest, highest)

    @property
    def value_support(self) -> tuple[float, float]:
        """The returns that a categorical critic can be trained towards."""
        lowest, highest = self.critic.value_range or self._possible_returns
        margin = 0 if self.critic.loss == "bernoulli" else _SUPPORT_MARGIN * (highest - lowest)
        return lowest - margin, highest + margin

    @property
    def value_bins(self) -> tuple[float, ...]:
        """The value that each output of a categorical head stands for. Empty for a head that outputs the value."""
        if self.critic.loss not in CATEGORICAL_LOSSES:
            return ()
        (start, end), count = self.value_support, self.critic.bins
        if self.critic.loss == "bernoulli":
            return start, end
        return tuple(start + (index + 0.5) * (end - start) / count for index in range(count))

    @property
    def std_floor(self) -> float:
        lowest, highest = self.task.reward_range
        samples = self.rollout.samples_per_prompt if self.critic.spread == "group" else _GROUP_SIZE_FOR_PREDICTED_STD
        return self.critic.std_floor or (highest - lowest) / (2 * math.sqrt(samples))

    @property
    def max_logprob_gap(self) -> float:
        usual = 0.3 if self.model.fp8 or self.rollout.is_quantized else 1e-3 if self.model.dtype == "float32" else 0.1
        return self.rollout.max_logprob_gap or usual
