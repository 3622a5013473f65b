"""Every config key, with its default. The algorithm's defaults are EasyPPO's."""

import difflib
import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from megatron_easyppo.config.methods import CATEGORICAL_LOSSES, CRITIC_FREE_ESTIMATORS, settle_method

Text = Annotated[str, Field(min_length=1)]
Files = Annotated[list[Text], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]
# vLLM refuses temperatures above 2 and silently raises those below 0.01.
Temperature = Annotated[float, Field(ge=0.01, le=2)]

# Of the reward range, on each side: room for a Gaussian around the lowest and the highest reward.
_SUPPORT_MARGIN = 0.1
# For the floor of a predicted spread: the paper's group. With one sample, the floor would make all weights equal.
_SAMPLES_A_PREDICTION_IS_WORTH = 16


def _one_of(*names: str, own: str = "FUNCTION") -> AfterValidator:
    """Or the import path of a user's function or class."""

    def check(name: str) -> str:
        if name in names or ((":" in name or "." in name) and not name.endswith((".py", ":", "."))):
            return name
        guess = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name.lower(), names, n=1))
        raise ValueError(f"must be {', '.join(names)}, FILE.py:{own} or MODULE:{own}{guess}")

    return AfterValidator(check)


def _require_http(url: str) -> str:
    if not re.match(r"https?://[^/\s]+", url):
        raise ValueError("must begin with http:// or https://, and name a host")
    return url


_ONE_TURN_TASKS = ("math", "frontiercs", "humaneval")
TaskName = Annotated[str, _one_of(*_ONE_TURN_TASKS, "math_python", "search", own="CLASS")]
Url = Annotated[str, AfterValidator(_require_http)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, serialize_by_alias=True)


class RunConfig(Section):
    dir: Text = "runs/default"
    steps: PositiveInt = 300
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    save_every: NonNegativeInt = 10
    keep_last: PositiveInt = 2
    save_rollouts: bool = False
    hang_timeout_seconds: Annotated[float, Field(ge=5, le=86_400)] = 600.0
    accept_changes: list[Literal["data.train", "run.seed", "advantage.gamma", "task.reward_range", "critic.path"]] = []


class ModelConfig(Section):
    path: Text
    dtype: Literal["bfloat16", "float32"] | None = None
    transformer_engine: bool | None = None
    fp8: Literal["delayed", "tensorwise", "blockwise", "mxfp8"] | None = None
    offload: bool | None = None
    micro_batch_tokens: PositiveInt = 4096
    recompute_activations: bool = False
    offload_activations: bool = False
    offload_optimizer: bool = False

    @field_validator("dtype", mode="before")
    @classmethod
    def refuse_float16(cls, dtype: Any) -> Any:
        if dtype in ("float16", "fp16"):
            raise ValueError("float16 overflows without loss scaling; use bfloat16")
        return dtype

    @property
    def recomputes(self) -> bool:
        return self.recompute_activations or self.offload_activations


class ParallelConfig(Section):
    tensor: PositiveInt = 1
    pipeline: PositiveInt = 1
    data: PositiveInt | None = None
    virtual_pipeline: PositiveInt = 1
    context: PositiveInt = 1
    expert: PositiveInt = 1

    @property
    def replica_ranks(self) -> int:
        return self.tensor * self.context * self.pipeline

    @property
    def fewest_ranks(self) -> int:
        """Experts are spread over the ranks that a stage has anyway, whether tensor, context or data parallel."""
        return math.lcm(self.replica_ranks, self.expert * self.pipeline)


class DataConfig(Section):
    train: Annotated[Files, Field(min_length=1)]
    eval: Files = []
    max_prompt_tokens: PositiveInt = 2048
    prompt_key: Text | None = None
    answer_key: Text | None = None
    source_key: Text | None = None
    apply_chat_template: bool = True
    max_row_megabytes: PositiveFloat = 64.0


class TaskConfig(Section):
    name: TaskName = "math"
    by_source: dict[Text, TaskName] = {}
    reward: Text | None = None
    reward_range: Annotated[list[float], Field(min_length=2, max_length=2)] = [0.0, 1.0]
    truncated_reward: float | None = None
    max_turns: PositiveInt = 5
    max_turn_tokens: PositiveInt | None = None
    max_observation_tokens: PositiveInt = 500
    max_context_tokens: PositiveInt | None = None
    compaction: Literal["drop_turns", "summary"] = "drop_turns"
    summary_request: Text = "Sum up what you have learnt and what is left to do. Only that and the task will be kept."
    workers: PositiveInt | None = None
    timeout_seconds: PositiveFloat = 30.0
    retries: Annotated[int, Field(ge=0, le=6)] = 2
    max_error_fraction: UnitInterval = 0.5
    corpus: Files = []
    retriever_url: Url | None = None
    top_k: PositiveInt = 3
    problems_dir: Text | None = None
    testlib: Text | None = None
    judge_url: Url | None = None
    python: Text = "/usr/bin/python3"
    python_cpu_seconds: PositiveFloat = 10.0
    python_memory_megabytes: PositiveInt = 1024

    @field_validator("reward_range")
    @classmethod
    def require_increasing(cls, bounds: list[float]) -> list[float]:
        if bounds[0] >= bounds[1]:
            raise ValueError("must be [lowest, highest]")
        return bounds

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name, *self.by_source.values()]))

    @property
    def may_take_turns(self) -> bool:
        return any(name not in _ONE_TURN_TASKS for name in self.names)


class RolloutConfig(Section):
    engine: Literal["vllm", "transformers"] | None = None
    placement: Literal["colocated", "separate"] = "colocated"
    prompts_per_step: PositiveInt = 32
    samples_per_prompt: PositiveInt = 16
    max_response_tokens: PositiveInt = 8192
    temperature: Temperature = 1.0
    dynamic_sampling: bool = False
    max_refills: NonNegativeInt = 9
    max_staleness_steps: NonNegativeInt = 0
    max_logprob_gap: PositiveFloat | None = None
    replicas: PositiveInt | None = None
    tensor_parallel: PositiveInt | Annotated[list[PositiveInt], Field(min_length=1)] = 1
    fp8: Literal["per_tensor", "per_channel", "per_block"] | None = None
    sync_bucket_megabytes: PositiveFloat = 256.0
    sync_via_files: bool = False
    vllm_args: list[str] = []

    @property
    def widths(self) -> list[int]:
        """The tensor parallel sizes in use: one for all replicas, or one for each."""
        return self.tensor_parallel if isinstance(self.tensor_parallel, list) else [self.tensor_parallel]


class AdvantageConfig(Section):
    estimator: Annotated[str, _one_of("gae", "vapo", "vtrace", *CRITIC_FREE_ESTIMATORS)] = "gae"
    gamma: UnitInterval = 1.0
    lambda_: UnitInterval = Field(1.0, alias="lambda")
    whiten: bool = True
    vapo_alpha: PositiveFloat = 0.05
    vtrace_caps: Annotated[list[PositiveFloat], Field(min_length=2, max_length=2)] = [1.0, 1.0]
    overlong_buffer_fraction: UnitInterval = 0.0
    overlong_penalty: PositiveFloat = 1.0


class UpdateConfig(Section):
    """What the actor and the critic both set."""

    lr: NonNegativeFloat
    lr_warmup_steps: NonNegativeInt = 20
    adam_beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    weight_decay: NonNegativeFloat = 0.01
    max_grad_norm: PositiveFloat = 1.0


class ActorConfig(UpdateConfig):
    loss: Annotated[str, _one_of("ppo", "abc", "sapo", "gspo", "unclipped", "flash_reinforce")] = "ppo"
    averaging: Literal["token_mean", "sequence_mean", "constant"] = "token_mean"
    lr: NonNegativeFloat = 1e-6
    mini_batches: PositiveInt = 1
    epochs: PositiveInt = 1
    filter_truncated: bool = True
    clip_low: UnitInterval = 0.2
    clip_high: NonNegativeFloat = 0.28
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    abc_bounds: Annotated[list[NonNegativeFloat], Field(min_length=4, max_length=4)] = [0.2, 0.2, 0.2, 0.2]
    sapo_temperatures: Annotated[list[PositiveFloat], Field(min_length=2, max_length=2)] = [1.0, 1.05]
    gate_divergence: PositiveFloat = 3e-3
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    kl_coef: NonNegativeFloat = 0.001
    kl_in_reward: bool = False
    entropy_coef: NonNegativeFloat = 0.0
    positive_example_coef: NonNegativeFloat = 0.0


class CriticConfig(UpdateConfig):
    loss: Annotated[str, _one_of("mse", *CATEGORICAL_LOSSES)] | None = "mse"  # None exactly if there is no critic
    lr: NonNegativeFloat = 2e-6
    mini_batches: PositiveInt = 4
    keep_groups_whole: bool = False
    filter_truncated: bool = False
    only_steps: NonNegativeInt = 30
    noise_normalize: bool = True
    spread: Literal["group", "predicted"] = "group"
    std_floor: PositiveFloat | None = None
    value_clip: PositiveFloat | None = 0.2
    bins: Annotated[int, Field(ge=2)] = 101
    sigma_bins: PositiveFloat = 0.75
    head_init_std: NonNegativeFloat = 0.02
    path: Text | None = None
    parallel: ParallelConfig | None = None


class EvalConfig(Section):
    every: NonNegativeInt = 5
    samples_per_prompt: PositiveInt = 32
    temperature: float = 1.0
    top_p: Share = 1.0

    @field_validator("temperature")
    @classmethod
    def require_greedy_or_in_range(cls, temperature: float) -> float:
        if temperature != 0 and not 0.01 <= temperature <= 2:
            raise ValueError("must be 0 (greedy) or between 0.01 and 2")
        return temperature


class Config(Section):
    run: RunConfig
    model: ModelConfig
    parallel: ParallelConfig
    data: DataConfig
    task: TaskConfig
    rollout: RolloutConfig
    advantage: AdvantageConfig
    actor: ActorConfig
    critic: CriticConfig
    eval: EvalConfig

    @model_validator(mode="after")
    def require_a_method_that_makes_sense(self) -> Self:
        settle_method(self)
        return self

    @model_validator(mode="after")
    def require_large_enough_batch(self) -> Self:
        prompts = self.rollout.prompts_per_step
        for name, update in self.updates.items():
            by_group = name == "critic" and self.critic.keep_groups_whole
            available, unit = (prompts, "groups") if by_group else (self.responses_per_step, "responses")
            if update.mini_batches > available:
                raise ValueError(
                    f"{name}.mini_batches is {update.mini_batches}, but a step has only {available} {unit}"
                )
        return self

    @model_validator(mode="after")
    def require_turns_of_known_size(self) -> Self:
        if self.task.max_context_tokens and not self.task.max_turn_tokens:
            raise ValueError("task.max_context_tokens needs task.max_turn_tokens, to tell when a turn may not fit")
        return self

    @model_validator(mode="after")
    def require_a_size_for_each_replica(self) -> Self:
        sizes, replicas = self.rollout.tensor_parallel, self.rollout.replicas
        if isinstance(sizes, list) and replicas not in (None, len(sizes)):
            raise ValueError(f"rollout.tensor_parallel lists {len(sizes)} replicas, but rollout.replicas is {replicas}")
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

    @property
    def layouts(self) -> dict[str, ParallelConfig]:
        """By their keys. All are layouts of the same ranks."""
        own = self.critic.parallel if self.critic.loss else None
        return {"parallel": self.parallel} | ({"critic.parallel": own} if own else {})

    @property
    def updates(self) -> dict[str, ActorConfig | CriticConfig]:
        """Of the models that the method trains."""
        return {"actor": self.actor, "critic": self.critic} if self.critic.loss else {"actor": self.actor}

    @property
    def critic_only_steps(self) -> int:
        return self.critic.only_steps if self.critic.loss else 0

    @property
    def responses_per_step(self) -> int:
        return self.rollout.prompts_per_step * self.rollout.samples_per_prompt

    @property
    def value_support(self) -> tuple[float, float]:
        """The returns that a categorical critic can be trained towards."""
        lowest, highest = self.task.reward_range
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
        samples = self.rollout.samples_per_prompt if self.critic.spread == "group" else _SAMPLES_A_PREDICTION_IS_WORTH
        return self.critic.std_floor or (highest - lowest) / (2 * math.sqrt(samples))

    @property
    def max_logprob_gap(self) -> float:
        usual = 0.3 if self.model.fp8 or self.rollout.fp8 else 1e-3 if self.model.dtype == "float32" else 0.1
        return self.rollout.max_logprob_gap or usual
