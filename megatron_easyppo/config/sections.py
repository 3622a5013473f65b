"""Every config key, with its default and its line in the manual. The algorithm's defaults are EasyPPO's."""

import difflib
import math
import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    PositiveFloat,
    field_validator,
    model_validator,
)

from megatron_easyppo.config.methods import CATEGORICAL_LOSSES, CRITIC_FREE_ESTIMATORS

Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Count = Annotated[int, Field(gt=0, le=10**9)]
CountOrZero = Annotated[int, Field(ge=0, le=10**9)]
# These limits are on what sizes a list in memory or starts processes, where a slip of the finger would fill a node.
SmallCount = Annotated[int, Field(gt=0, le=2**16)]
Seconds = Annotated[float, Field(gt=0, le=10**6)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]
# vLLM refuses temperatures above 2 and silently raises those below 0.01.
Temperature = Annotated[float, Field(ge=0.01, le=2)]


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


def _require_increasing(bounds: list[float]) -> list[float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("must be [lowest, highest]")
    return bounds


_ONE_TURN_TASKS = ("math", "frontiercs", "humaneval")
TaskName = Annotated[str, _one_of(*_ONE_TURN_TASKS, "math_python", "search", own="CLASS")]
Url = Annotated[str, AfterValidator(_require_http)]
Range = Annotated[list[float], Field(min_length=2, max_length=2), AfterValidator(_require_increasing)]
Dtype = Literal["bfloat16", "float32"]
EngineName = Literal["vllm", "transformers"]
SignalName = Literal["reward", "truncation", "critic_gradient", "entropy", "sampler_gap"]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )


def _resolved[T](value: T | None) -> T:
    assert value is not None, "this setting is left to the hardware, and the config has not been resolved"
    return value


class RunConfig(Section):
    """See [The run folder](runs.md)."""

    dir: Text = "runs/default"
    """The run folder. If it holds a checkpoint, the run resumes."""
    steps: Count = 300
    """Rollout steps in all, critic-only steps included."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the data order, sampling and the critic's head."""
    save_every: CountOrZero = 10
    """Steps between checkpoints; 0 for none on the way. The last step is always saved."""
    keep_last: Count = 2
    """Checkpoints kept, beside those that [the guard](collapse.md#what-is-kept) holds."""
    save_rollouts: bool = False
    """Write every training response to `rollouts/`."""
    hang_timeout_seconds: Annotated[float, Field(ge=5, le=86_400)] = 1800.0
    """How long a collective or a server may [make no progress](cluster.md#failures); from 5 to 86400."""
    accept_changes: list[Text] = []
    """The keys whose change a [resume](runs.md#resuming) would otherwise refuse, as in `[task.reward]`."""
    fork: Text | None = None
    """Another run's checkpoint, or its folder for the latest, to [start from](collapse.md#fork) with its optimizers and
    data order."""
    replay: Text | None = None
    """A run's or an alarm's folder, whose saved batches are [trained on again](collapse.md#replay) with no sampler."""
    wandb_project: Text | None = None
    """Also [log to Weights & Biases](report.md#tensorboard-and-weights--biases), in this project."""


class ModelConfig(Section):
    """See [Models and conversion](models.md)."""

    path: Text
    """A hub name (`ORG/NAME`, or `ORG/NAME@REVISION` to pin it), a Hugging Face folder, a converted folder or a
    checkpoint, whose actor is used."""
    given_dtype: Dtype | None = Field(default=None, alias="dtype")
    """`bfloat16` or `float32`; null is `bfloat16` with a GPU and `float32` without."""
    given_transformer_engine: bool | None = Field(default=None, alias="transformer_engine")
    """Use [its layers](precision.md); null is true on a GPU in `bfloat16`, when it is installed."""
    fp8: Literal["delayed", "tensorwise", "blockwise", "mxfp8"] | None = None
    """`delayed`, `tensorwise`, `blockwise` or `mxfp8`."""
    given_offload: bool | None = Field(default=None, alias="offload")
    """Keep models and optimizers [in host memory](rollouts.md#offloading) between their turns; null is true when
    colocated on GPUs."""
    micro_batch_tokens: Count = 4096
    """Tokens packed into one pass. A longer sequence goes alone. Changes memory use, not results."""
    recompute_activations: bool = False
    """Keep only each layer's input, and recompute the rest in the backward pass."""
    recompute_layers: CountOrZero | None = None
    """Recompute only [this many layers](scaling.md#recomputation-and-offloading) of each pipeline stage; null follows
    `recompute_activations`. `plan` suggests the fewest that fit."""
    offload_activations: bool = False
    """Recompute every layer, whatever `recompute_layers` says, and keep the layers' inputs in host memory."""
    offload_optimizer: bool = False
    """Keep Adam's state in host memory even during an update."""

    @field_validator("given_dtype", mode="before")
    @classmethod
    def refuse_float16(cls, dtype: Any) -> Any:
        if dtype in ("float16", "fp16"):
            raise ValueError("float16 overflows without loss scaling; use bfloat16")
        return dtype

    @property
    def dtype(self) -> Dtype:
        return _resolved(self.given_dtype)

    @property
    def transformer_engine(self) -> bool:
        return _resolved(self.given_transformer_engine)

    @property
    def offload(self) -> bool:
        return _resolved(self.given_offload)

    def recomputed_layers(self, stage_layers: int) -> int:
        """How many of a pipeline stage's layers are recomputed, counted from its first."""
        if self.offload_activations:
            return stage_layers
        if self.recompute_layers is not None:
            return min(self.recompute_layers, stage_layers)
        return stage_layers if self.recompute_activations else 0


class ParallelConfig(Section):
    """[Large models and long contexts](scaling.md) gives the sizes that a model allows."""

    tensor: SmallCount = 1
    """Tensor parallel size, with sequence parallelism."""
    pipeline: SmallCount = 1
    """Pipeline stages."""
    data: SmallCount | None = None
    """Data parallel size; null is the GPUs left, or on CPUs the least that uses every node."""
    virtual_pipeline: SmallCount = 1
    """Interleaved stages on each pipeline rank."""
    context: SmallCount = 1
    """Ranks that share each sequence."""
    expert: SmallCount = 1
    """Ranks over which a layer's experts are spread."""

    @property
    def replica_ranks(self) -> int:
        return self.tensor * self.context * self.pipeline

    @property
    def fewest_ranks(self) -> int:
        """Experts are spread over the ranks that a stage has anyway, whether tensor, context or data parallel."""
        return math.lcm(self.replica_ranks, self.expert * self.pipeline)


class DataConfig(Section):
    """See [Data](data.md)."""

    train: Texts = []
    """One or more files, folders, globs or hub data sets. `train` and `verify` require it."""
    eval: Texts = []
    """The same. Each file is scored separately."""
    max_prompt_tokens: Count = 2048
    """Longer prompts are left out, with a warning that counts them."""
    prompt_key: Text | None = None
    """The column of the prompt, where the usual names do not apply. A dot reaches into a nested column."""
    prompt_template: Text | None = None
    """Builds the prompt from [several columns](data.md#joining-columns), as in `"{Body} {Question}"`."""
    answer_key: Text | None = None
    """The column that holds the reference answer, if it has none of the usual names."""
    source_key: Text | None = None
    """The column that holds the data source, if it has none of the usual names."""
    ignore_columns: Texts = []
    """Columns to leave out of the prompt with no warning, such as a `system` that is no system message."""
    apply_chat_template: bool = True
    """Use the model's template, if it has one."""
    template_args: dict[Text, JsonValue] = {}
    """Values for the chat template's variables, as in `{enable_thinking: false}`, for prompts and observations."""
    max_row_megabytes: PositiveFloat = 64.0
    """A larger row is refused."""


class TaskConfig(Section):
    """See [Tasks](tasks.md)."""

    name: TaskName = "math"
    """`math`, `math_python`, `frontiercs`, `humaneval`, `search` or `FILE.py:CLASS`."""
    by_source: dict[Text, TaskName] = {}
    """Other tasks for some data sources, as in `{nq: search}`."""
    args: dict[Text, JsonValue] = {}
    """Settings of your own, which your task reads as `self.args`."""
    reward: Text | None = None
    """`FILE.py:FUNCTION`, used instead of the tasks' own rewards."""
    reward_model: Text | None = None
    """A Hugging Face sequence classifier with one output, or the URL of a server that runs one. Its score replaces the
    tasks' own rewards."""
    math_rule: Literal["equivalent", "dapo"] = "equivalent"
    """How [the math tasks](math.md) judge an answer: `equivalent` compares it with the reference by value, and
    `dapo` compares the text after the last "Answer:", as the EasyPPO paper's runs do."""
    reward_range: Range = [0.0, 1.0]
    """The lowest and highest reward of an episode. It sets the built-in tasks' scale, the default `critic.std_floor`,
    a critic's bins and what counts as a success, so a reward outside it stops the run."""
    max_identical_rewards: Count | None = 1000
    """A run saves and stops once it has sampled this many responses, if
    [all had the same reward](tasks.md#rewards-that-teach-nothing); null for never."""
    truncated_reward: float | None = None
    """A fixed reward for truncated responses, in place of their turns' rewards too; null scores them like any other."""
    failure_reward: float | None = None
    """The reward of an episode whose reward or tool failed. With null, such an episode is left out of training."""
    max_turns: Count = 5
    """Of the model, in one episode."""
    max_turn_tokens: Count | None = None
    """A limit for each turn of a task that takes several."""
    max_observation_tokens: Count = 500
    """A longer observation is shortened."""
    max_context_tokens: Count | None = None
    """A longer episode is [compacted](episodes.md#longer-than-the-context); null for never. It needs
    `task.max_turn_tokens`."""
    compaction: Literal["drop_turns", "summary"] = "drop_turns"
    """`drop_turns` or `summary`."""
    summary_request: Text = "Sum up what you have learnt and what is left to do. Only that and the task will be kept."
    """Follows the observation that fills the context."""
    workers: Annotated[int, Field(gt=0, le=1024)] | None = None
    """Processes for tools and rewards; null is one for each core, up to 16."""
    concurrency: SmallCount = 128
    """How many calls to rewards and tools may be under way at once, however few the workers are."""
    timeout_seconds: Seconds = 30.0
    """Time allowed for one reward or one call of a tool."""
    retries: Annotated[int, Field(ge=0, le=6)] = 2
    """After an outage or a worker's death; up to 6."""
    max_error_fraction: UnitInterval = 0.5
    """The run stops when more of a batch fails."""
    corpus: Texts = []
    """Files of passages to search."""
    retriever_url: Url | None = None
    """A Search-R1 retrieval server, used instead of the corpus."""
    top_k: SmallCount = 3
    """Passages for each query."""
    problems_dir: Text | None = None
    """The folder of the Frontier-CS problems' folders."""
    testlib: Text | None = None
    """The path of `testlib.h`; null looks in the problem's folder, beside `task.problems_dir`, and in `judge/include`
    there."""
    judge_url: Url | None = None
    """A Frontier-CS judge server, used instead of the folders."""
    python: Text = "/usr/bin/python3"
    """The interpreter in the sandbox."""
    python_cpu_seconds: Seconds = 10.0
    """For each Python process there."""
    python_memory_megabytes: Count = 1024
    """Its address space."""

    @model_validator(mode="after")
    def require_one_source_of_rewards(self) -> Self:
        if self.reward and self.reward_model:
            raise ValueError("task.reward and task.reward_model both replace the tasks' rewards: set one to null")
        return self

    @model_validator(mode="after")
    def require_failure_reward_in_range(self) -> Self:
        if self.failure_reward is not None and not self.is_in_range(self.failure_reward):
            raise ValueError(
                f"task.failure_reward ({self.failure_reward:g}) lies outside task.reward_range {self.reward_range}: "
                "change one of them"
            )
        return self

    @property
    def replaces_the_tasks_rewards(self) -> bool:
        return bool(self.reward or self.reward_model)

    @property
    def reward_model_url(self) -> str | None:
        return self.reward_model if (self.reward_model or "").startswith(("http://", "https://")) else None

    @property
    def local_reward_model(self) -> str | None:
        """The name or folder of the reward model, if the job itself runs it."""
        return None if self.reward_model_url else self.reward_model

    def is_in_range(self, reward: float) -> bool:
        """A sum of several rewards may pass a bound by its rounding, in single precision too."""
        if self.reward_model:  # whose scores have no bounds
            return math.isfinite(reward)
        lowest, highest = self.reward_range
        slack = 1e-6 * max(abs(lowest), abs(highest))
        return lowest - slack <= reward <= highest + slack

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name, *self.by_source.values()]))

    @property
    def may_take_turns(self) -> bool:
        return any(name not in _ONE_TURN_TASKS for name in self.names)


class RolloutConfig(Section):
    """See [Rollouts](rollouts.md)."""

    given_engine: EngineName | None = Field(default=None, alias="engine")
    """`vllm` or `transformers`; null is `vllm` with a GPU and `transformers` without."""
    placement: Literal["colocated", "separate"] = "colocated"
    """`colocated` or `separate`."""
    prompts_per_step: Count = 32
    """Prompts in a batch."""
    samples_per_prompt: SmallCount = 16
    """Responses to each prompt."""
    max_response_tokens: Count = 8192
    """The length limit, observations included, in training and in evaluation."""
    temperature: Temperature = 1.0
    """From 0.01 to 2. The trainer's log-probs use it too."""
    dynamic_sampling: bool = False
    """[Replace groups](methods.md#advantages) whose rewards are all equal."""
    max_refills: CountOrZero = 9
    """Further batches that a step may sample for that."""
    max_staleness_steps: Annotated[int, Field(ge=0, le=1024)] = 0
    """How many steps [sampling may run ahead](episodes.md#sampling-ahead) of training."""
    max_logprob_gap: PositiveFloat | None = None
    """A larger `rollout/logprob_gap` stops the run; null is 0.001 in `float32`, 0.1 in `bfloat16` and 0.3 with FP8."""
    replicas: SmallCount | None = None
    """vLLM servers; null [follows the placement](rollouts.md#placement)."""
    tensor_parallel: SmallCount | Annotated[list[SmallCount], Field(min_length=1)] = 1
    """Devices for each server, or a list with one size for each server."""
    fp8: Literal["per_tensor", "per_channel", "per_block"] | None = None
    """`per_tensor`, `per_channel` or `per_block`: [sample in FP8](precision.md#fp8-rollouts)."""
    sync_bucket_megabytes: PositiveFloat = 256.0
    """Weights sent to vLLM at a time. A larger tensor goes alone."""
    sync_via_files: bool = False
    """Hand weights over in files, where CUDA IPC or NCCL does not work."""
    vllm_args: list[str] = []
    """Further arguments for `vllm serve`, as in `["--max-num-seqs=64"]`. They override ours."""

    @property
    def engine(self) -> EngineName:
        return _resolved(self.given_engine)

    @property
    def is_quantized(self) -> bool:
        """Whether vLLM rounds its weights or its cache, so that it samples from another policy than the trainer's."""
        asked = re.search(r"(?<!\S)(--quantization|-q|--kv.cache.dtype)[= ](?!auto|bfloat16)", " ".join(self.vllm_args))
        return bool(self.fp8 or asked)

    @property
    def widths(self) -> list[int]:
        """The tensor parallel sizes in use: one for all replicas, or one for each."""
        return self.tensor_parallel if isinstance(self.tensor_parallel, list) else [self.tensor_parallel]


class AdvantageConfig(Section):
    """See [Methods to compare with](methods.md#advantages)."""

    estimator: Annotated[str, _one_of("gae", "vapo", "vtrace", *CRITIC_FREE_ESTIMATORS)] = "gae"
    """`gae`, `vapo`, `vtrace`, `grpo`, `dr_grpo`, `batch_centered`, or [your own](methods.md#your-own-function)."""
    gamma: UnitInterval = 1.0
    """GAE's discount."""
    lambda_: UnitInterval = Field(1.0, alias="lambda")
    """GAE's trace decay."""
    whiten: bool = True
    """Standardise advantages over the batch."""
    vapo_alpha: PositiveFloat = 0.05
    """VAPO's horizon, as a share of the response."""
    vtrace_caps: Annotated[list[PositiveFloat], Field(min_length=2, max_length=2)] = [1.0, 1.0]
    """V-trace's largest weight, and its largest trace."""
    overlong_buffer_fraction: UnitInterval = 0.0
    """The last share of `rollout.max_response_tokens`, in which DAPO's overlong penalty grows; 0 for no penalty."""
    overlong_penalty: PositiveFloat = 1.0
    """The overlong penalty of an episode that reaches the length limit, observations included."""


class UpdateConfig(Section):
    """What the actor and the critic both set."""

    lr: NonNegativeFloat
    lr_warmup_steps: CountOrZero = 20
    """In which the model trains; 0 is the full rate at once."""
    adam_beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """AdamW's first-moment decay."""
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """AdamW's second-moment decay."""
    weight_decay: NonNegativeFloat = 0.01
    """Applies to every weight, norms and biases included."""
    max_grad_norm: PositiveFloat = 1.0
    """Each mini-batch's gradient is clipped to this norm."""


class ActorConfig(UpdateConfig):
    """See [The algorithm](algorithm.md) and [Methods to compare with](methods.md#policy-losses)."""

    loss: Annotated[str, _one_of("ppo", "abc", "sapo", "gspo", "unclipped", "flash_reinforce")] = "ppo"
    """`ppo`, `abc`, `sapo`, `gspo`, `unclipped`, `flash_reinforce`, or your own."""
    averaging: Literal["token_mean", "sequence_mean", "constant"] = "token_mean"
    """How the tokens' losses are averaged: `token_mean`, `sequence_mean` (the default under `gspo`) or `constant`."""
    lr: NonNegativeFloat = 1e-6
    """Constant after the warm-up."""
    mini_batches: Count = 1
    """Optimizer steps in each epoch."""
    epochs: SmallCount = 1
    """Passes over each batch."""
    filter_truncated: bool = True
    """Drop truncated responses from the actor's update."""
    clip_low: UnitInterval = 0.2
    """The probability ratio is clipped at 1 minus this. Under `gspo` the default is 0.0003."""
    clip_high: NonNegativeFloat = 0.28
    """The probability ratio is clipped at 1 plus this. Under `gspo` the default is 0.0004."""
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    """The cap on the ratio where the advantage is negative; null for none."""
    abc_bounds: Annotated[list[NonNegativeFloat], Field(min_length=4, max_length=4)] = [0.2, 0.2, 0.2, 0.2]
    """ABC-GRPO's room above and below 1: for positive advantages, then for the others."""
    sapo_temperatures: Annotated[list[PositiveFloat], Field(min_length=2, max_length=2)] = [1.0, 1.05]
    """For positive advantages, and for the others."""
    gate_divergence: PositiveFloat = 3e-3
    """FlashREINFORCE leaves out a response that is further than this from the sampler."""
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """The largest weight in truncated importance sampling; null for no such weights. With
    [FP8](precision.md#fp8-rollouts) the default is 2."""
    kl_coef: NonNegativeFloat = 0.001
    """Weight of the KL term. At 0 no reference model is built."""
    kl_in_reward: bool = False
    """Put the KL term in the reward instead of the loss."""
    entropy_coef: NonNegativeFloat = 0.0
    """Weight of the entropy bonus."""
    positive_example_coef: NonNegativeFloat = 0.0
    """Weight of VAPO's log-likelihood of the successes."""


class CriticConfig(UpdateConfig):
    """See [The algorithm](algorithm.md) and [Methods to compare with](methods.md)."""

    loss: Annotated[str, _one_of("mse", *CATEGORICAL_LOSSES)] | None = "mse"  # None exactly if there is no critic
    """`mse`, `hl_gauss`, `one_hot`, `two_hot`, `bernoulli`, or your own; null for no critic."""
    lr: NonNegativeFloat = 2e-6
    """Constant after the warm-up."""
    mini_batches: Count = 4
    """Optimizer steps for each batch, each clipped on its own."""
    keep_groups_whole: bool = False
    """Deal whole groups to the mini-batches instead of single responses."""
    filter_truncated: bool = False
    """Drop truncated responses from the critic's update."""
    only_steps: CountOrZero = 30
    """Steps at the start in which only the critic trains."""
    noise_normalize: bool = True
    """Divide each prompt's loss by the spread of its rewards."""
    spread: Literal["group", "predicted"] = "group"
    """`group` measures that spread; `predicted`
    [takes it from a categorical critic](episodes.md#one-sample-for-each-prompt)."""
    std_floor: PositiveFloat | None = None
    """Its floor; null is the reward range over 2 sqrt(samples per prompt), or over 8 if it is predicted."""
    value_clip: PositiveFloat | None = 0.2
    """How far a value may move within one batch before its loss is clipped; null for no clip. The default grows in
    proportion to a `task.reward_range` that is wider than 2."""
    bins: Annotated[SmallCount, Field(ge=2)] = 101
    """The number of bins of a categorical head."""
    value_range: Range | None = None
    """The lowest and highest return that a categorical head's bins cover. Null is `task.reward_range`, widened by the
    overlong penalty, and to 0 if `advantage.gamma` is below 1."""
    sigma_bins: PositiveFloat = 0.75
    """The standard deviation of HL-Gauss's target."""
    head_init_std: NonNegativeFloat = 0.02
    """Of the value head's first weights. At 0 the head predicts exactly 0, or if categorical the middle of the reward
    range."""
    probe_every: CountOrZero = 0
    """Steps between [probes of each prompt's gradient](collapse.md#the-gradient-noise-probe); 0 for none."""
    path: Text | None = None
    """The [model that the critic starts from](scaling.md#a-critic-of-its-own); null is `model.path`."""
    parallel: ParallelConfig | None = None
    """Its own layout of the same ranks, as in `critic.parallel.tensor=2`; null is `parallel`."""


class EvalConfig(Section):
    """See [Evaluation](evaluation.md)."""

    every: CountOrZero = 5
    """Evaluate before training and after every this many steps; 0 turns it off."""
    samples_per_prompt: SmallCount = 32
    """Responses to each evaluation prompt."""
    temperature: float = 1.0
    """0 is greedy."""
    top_p: Share = 1.0
    """The paper's AIME evaluation uses 0.7."""

    @field_validator("temperature")
    @classmethod
    def require_greedy_or_in_range(cls, temperature: float) -> float:
        if temperature != 0 and not 0.01 <= temperature <= 2:
            raise ValueError("must be 0 (greedy) or between 0.01 and 2")
        return temperature


class GuardConfig(Section):
    """See [When a run collapses](collapse.md)."""

    action: Literal["warn", "stop", "ignore"] = "warn"
    """On an alarm, `warn` or `stop`; `ignore` keeps no watch."""
    signals: list[SignalName] = list(get_args(SignalName))
    """What is watched."""
    window_steps: Annotated[SmallCount, Field(ge=2)] = 5
    """Each signal is a mean over this many steps."""
    tolerance: PositiveFloat = 1.0
    """Multiplies every threshold."""
