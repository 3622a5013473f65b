"""The keys of a job, whatever its algorithm, each with its default and its line in the manual."""

import math
import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, JsonValue, PositiveFloat, field_validator, model_validator

from megatron_easyppo.config.values import (
    Count,
    CountOrZero,
    Range,
    Seconds,
    Section,
    Share,
    SmallCount,
    Temperature,
    Text,
    Texts,
    ToolEntries,
    UnitInterval,
    Url,
    one_of,
)

_USUAL_CALLS_AT_ONCE = 128
_LOOPBACK_URL = re.compile(r"://([^/\s]*@)?(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\])(?![\w.-])", re.IGNORECASE)
_ONE_TURN_TASKS = ("math", "frontiercs", "humaneval")
TaskName = Annotated[str, one_of(*_ONE_TURN_TASKS, "math_python", "search", "tools", own="CLASS")]
Dtype = Literal["bfloat16", "float32"]
EngineName = Literal["vllm", "transformers"]
SignalName = Literal["reward", "truncation", "critic_gradient", "entropy", "sampler_gap"]


def _resolved[T](value: T | None) -> T:
    assert value is not None, "this setting is left to the hardware, and the config has not been resolved"
    return value


class RunConfig(Section):
    """See [The run folder](runs.md)."""

    dir: Text = "runs/default"
    """The folder that the run writes to. If it already holds a checkpoint, the run resumes from there."""
    steps: Count = 300
    """The total number of training steps, critic-only steps included. Each step samples one batch and trains on it."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The random seed for the order of the prompts, for sampling, for the draws from a replay buffer, and for the
    initial weights of the value head and of LoRA adapters."""
    save_every: CountOrZero = 10
    """The number of steps between checkpoints. With 0, no periodic checkpoint is saved. The last step is always
    saved."""
    save_every_minutes: PositiveFloat | None = None
    """The time after which a checkpoint is saved at the end of a step, if none has been saved meanwhile, in minutes.
    It limits the work that a lost node can take with it. With null, only `run.save_every` decides."""
    max_restarts: CountOrZero = 3
    """The most times in a row that a Slurm job [starts again after a fault](cluster.md#failures) without having saved
    a new checkpoint. With 0, a fault ends the job."""
    keep_last: Count = 2
    """The number of recent checkpoints to keep, in addition to any that [the guard](collapse.md#what-is-kept) has
    pinned."""
    save_rollouts: bool = False
    """Whether to write every training episode to `rollouts/` in the run folder."""
    hang_timeout_seconds: Annotated[float, Field(ge=5, le=86_400)] = 1800.0
    """The time for which a collective or a vLLM server may [make no progress](cluster.md#failures) before the job
    fails, from 5 to 86400 seconds."""
    accept_changes: list[Text] = []
    """The keys that may differ from the checkpoint's although a [resume](runs.md#resuming) would normally refuse that,
    as in `[task.reward]`."""
    fork: Text | None = None
    """Another run's checkpoint to [start from](collapse.md#fork), with its optimizer state and its position in the
    data. A run folder stands for its latest checkpoint."""
    replay: Text | None = None
    """A run's or an alarm's folder whose saved batches are [trained on again](collapse.md#replay), instead of sampling
    new ones."""
    wandb_project: Text | None = None
    """The Weights & Biases project that [also receives the metrics](report.md#tensorboard-and-weights--biases). With
    null, Weights & Biases is not used."""


class ModelConfig(Section):
    """See [Models and conversion](models.md)."""

    path: Text
    """The model that the actor starts from: a hub name (`ORG/NAME`, or `ORG/NAME@REVISION` to pin it), a Hugging Face
    folder, a converted folder, or a checkpoint, whose actor is used."""
    given_dtype: Dtype | None = Field(default=None, alias="dtype")
    """The precision in which the models compute, `bfloat16` or `float32`. Null means `bfloat16` on GPUs and `float32`
    on CPUs."""
    given_transformer_engine: bool | None = Field(default=None, alias="transformer_engine")
    """Whether to build the models from [Transformer Engine's layers](precision.md). Null means true on GPUs in
    `bfloat16`, if it is installed."""
    fp8: Literal["delayed", "tensorwise", "blockwise", "mxfp8"] | None = None
    """The [FP8 recipe](precision.md) for training: `delayed`, `tensorwise`, `blockwise` or `mxfp8`. With null, training
    does not use FP8."""
    given_offload: bool | None = Field(default=None, alias="offload")
    """Whether to [offload](rollouts.md#offloading) each model and its optimizer to host memory while it is not in use.
    Null means true when training and sampling are colocated on GPUs."""
    micro_batch_tokens: Count = 4096
    """The most tokens that are packed into one micro-batch. A longer sequence gets a micro-batch to itself. This
    changes memory use, not results."""
    recompute_activations: bool = False
    """Whether to keep only each layer's input, and recompute its other activations in the backward pass."""
    recompute_layers: CountOrZero | None = None
    """The number of layers in each pipeline stage whose [activations are
    recomputed](scaling.md#recomputation-and-offloading). Null means all or none, as `model.recompute_activations` says.
    `plan` suggests the fewest that fit."""
    offload_activations: bool = False
    """Whether to keep the layers' inputs in host memory until the backward pass. Every layer is then recomputed,
    whatever `model.recompute_layers` says."""
    offload_optimizer: bool = False
    """Whether to keep Adam's state in host memory even during an update."""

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
    """The tensor parallel size. Sequence parallelism is used with it."""
    pipeline: SmallCount = 1
    """The pipeline parallel size, which is the number of pipeline stages."""
    data: SmallCount | None = None
    """The data parallel size. Null means as many replicas as the trainer's GPUs hold, or on CPUs the fewest that use
    every node."""
    virtual_pipeline: SmallCount = 1
    """The number of interleaved (virtual) pipeline stages on each pipeline rank."""
    context: SmallCount = 1
    """The context parallel size, which is the number of ranks that each sequence is split over."""
    expert: SmallCount = 1
    """The expert parallel size, which is the number of ranks that a layer's experts are spread over."""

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
    """The training data: one or more files, folders, globs or hub data sets. The commands `train` and `verify` require
    it."""
    eval: Texts = []
    """The evaluation data: one or more files, folders, globs or hub data sets. Each file is scored separately. The
    command `eval` requires it."""
    max_prompt_tokens: Count = 2048
    """The most tokens that a prompt may have. Longer prompts are left out, with a warning that counts them."""
    prompt_key: Text | None = None
    """The column that holds the prompt, if it has none of the usual names. A dot reaches into a nested column."""
    prompt_template: Text | None = None
    """A template that builds the prompt from [several columns](data.md#joining-columns), as in `"{Body}
    {Question}"`."""
    answer_key: Text | None = None
    """The column that holds the reference answer, if it has none of the usual names."""
    source_key: Text | None = None
    """The column that holds the data source, if it has none of the usual names."""
    ignore_columns: Texts = []
    """The columns to leave out of the prompt without a warning, such as a `system` column that holds no system
    message."""
    apply_chat_template: bool = True
    """Whether to apply the model's chat template, if it has one."""
    template_args: dict[Text, JsonValue] = {}
    """The values of the chat template's variables, as in `{enable_thinking: false}`. They apply to prompts and to
    observations."""
    max_row_megabytes: PositiveFloat = 64.0
    """The largest size of one row of a data file, in megabytes. A larger row is refused."""


class TaskConfig(Section):
    """See [Tasks](tasks.md)."""

    name: TaskName = "math"
    """The task that presents the problems and scores the episodes: `math`, `math_python`, `frontiercs`, `humaneval`,
    `search`, `tools`, or your own as `FILE.py:CLASS`."""
    by_source: dict[Text, TaskName] = {}
    """The tasks that replace `task.name` for particular data sources, as in `{nq: search}`."""
    args: dict[Text, JsonValue] = {}
    """A mapping of your own settings, which your task reads as `self.args`. Entries named like an API key or a password
    are [never saved](#keys-and-passwords)."""
    tools: ToolEntries = []
    """The [tools](tools.md) that the `tools` task offers the model: `python`, `search`, your own functions as
    `FILE.py:FUNCTION`, and MCP servers as a URL, as `mcp:COMMAND` or in a JSON file."""
    reward: Text | None = None
    """Your own reward function, as `FILE.py:FUNCTION`. It replaces the tasks' own rewards."""
    reward_model: Text | None = None
    """The reward model: a Hugging Face sequence classifier with one output, or the URL of a server that runs one. Its
    score replaces the tasks' own rewards. It cannot be combined with `task.reward`."""
    math_rule: Literal["equivalent", "dapo"] = "equivalent"
    """The rule by which [the math tasks](math.md) judge an answer. `equivalent` compares it with the reference by
    value. `dapo` compares the text after the last "Answer:", as the EasyPPO paper's runs do."""
    reward_range: Range = [0.0, 1.0]
    """The lowest and the highest reward of an episode. They set the scale of the built-in tasks' rewards, the default
    `critic.std_floor`, a categorical critic's bins and what counts as a success, so a reward outside the range stops
    the run. With `task.reward_model`, whose scores are unbounded, any finite reward is accepted."""
    max_identical_rewards: Count | None = 1000
    """The number of responses after which a run saves and stops if [all of them have had the same
    reward](tasks.md#rewards-that-teach-nothing). Null turns this check off."""
    truncated_reward: float | None = None
    """The fixed reward of a truncated episode, which also replaces the rewards of its turns. With null, a truncated
    episode is scored like any other."""
    failure_reward: float | None = None
    """The fixed reward of an episode whose reward or tool failed. It must be a reward that `task.reward_range` allows.
    With null, failed episodes are left out of training."""
    max_turns: Count = 5
    """The most turns that the model may take in one episode. An agent's own calls are limited by `task.max_calls`
    instead."""
    max_calls: Count = 200
    """The most requests that [an agent](agents.md#limits) may make of the model in one episode, those of its sub-agents
    included. An episode that makes more is truncated."""
    max_episode_seconds: Seconds = 3600.0
    """The time limit of [an agent's](agents.md#limits) episode, in seconds, without the time in which it waits for the
    model. An episode that takes longer is truncated."""
    max_turn_tokens: Count | None = None
    """The most tokens that the model may generate in one turn of a multi-turn task. With null, only
    `rollout.max_response_tokens` limits a turn."""
    max_observation_tokens: Count = 500
    """The most tokens that one observation, such as a tool's output, may have. A longer one is shortened."""
    max_context_tokens: Count | None = None
    """The most tokens that an episode's context may hold before it is [compacted](episodes.md#longer-than-the-context).
    That needs `task.max_turn_tokens`. With null, the context is never compacted. An agent is told that its context is
    full instead."""
    compaction: Literal["drop_turns", "summary"] = "drop_turns"
    """The way a full context is compacted. `drop_turns` drops the oldest turns, and `summary` replaces the turns with a
    summary that the model writes."""
    summary_request: Text = "Sum up what you have learnt and what is left to do. Only that and the task will be kept."
    """The text that asks the model for a summary under `task.compaction=summary`. It follows the observation that fills
    the context."""
    workers: Annotated[int, Field(gt=0, le=1024)] | None = None
    """The number of episode workers on each node, and also of the calls to a reward or a tool that may compute there at
    once. Null means one for each core, up to 16."""
    concurrency: SmallCount | None = None
    """The most calls to rewards and tools that may be under way at once in the whole job, however few the workers are.
    It is also the most episodes of [agents](agents.md#processes) that are open at once. Null means 128 on each node."""
    nodes: SmallCount | None = None
    """The most nodes that [play episodes and run rewards and tools](tasks.md#on-several-nodes), counted from the head
    node. Null means all of them, or only the head node for a task with a server that other nodes cannot share."""
    timeout_seconds: Seconds = 30.0
    """The time limit for one call to a reward or a tool, in seconds."""
    retries: Annotated[int, Field(ge=0, le=6)] = 2
    """The number of times, up to 6, that a call to a reward or a tool is retried after a rate limit, an outage or a
    crashed process. The delay grows with each retry."""
    max_error_fraction: UnitInterval = 0.5
    """The largest share of a batch's episodes whose reward or tool may fail. If more fail, the run stops."""
    corpus: Texts = []
    """The files of passages that the `search` task searches."""
    retriever_url: Url | None = None
    """The URL of a Search-R1 retrieval server, which the `search` task uses instead of `task.corpus`."""
    top_k: SmallCount = 3
    """The number of passages that the `search` task retrieves for each query."""
    problems_dir: Text | None = None
    """The folder that holds a folder for each Frontier-CS problem."""
    testlib: Text | None = None
    """The path of `testlib.h`, which Frontier-CS checkers include. With null, it is looked for in the problem's folder,
    beside `task.problems_dir`, and in `judge/include` there."""
    judge_url: Url | None = None
    """The URL of a Frontier-CS judge server, which is used instead of `task.problems_dir`."""
    python: Text = "/usr/bin/python3"
    """The Python interpreter that runs the model's code in the sandbox."""
    python_cpu_seconds: Seconds = 10.0
    """The CPU time limit of each Python process in the sandbox, in seconds."""
    python_memory_megabytes: Count = 1024
    """The address space limit of each Python process in the sandbox, in megabytes."""

    @model_validator(mode="after")
    def require_one_source_of_rewards(self) -> Self:
        if self.reward and self.reward_model:
            raise ValueError("task.reward and task.reward_model both replace the tasks' rewards: set one to null")
        return self

    @model_validator(mode="after")
    def require_tools_with_their_task(self) -> Self:
        if "tools" in self.names and not self.tools:
            raise ValueError("the tools task needs task.tools, as in task.tools=[python]")
        if self.tools and "tools" not in self.names:
            raise ValueError("task.tools would have no effect, as only the tools task offers them: set task.name=tools")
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
    def calls_at_once(self) -> int:
        """On one node."""
        return self.concurrency or _USUAL_CALLS_AT_ONCE

    def divided_among(self, nodes: int) -> list[Self]:
        """The settings of each node that plays episodes, whose limits add up to `concurrency`."""
        nodes = min(nodes, self.nodes or (1 if self._has_a_server_for_one_node else nodes), self.concurrency or nodes)
        limits = [self.concurrency and len(range(node, self.concurrency, nodes)) for node in range(nodes)]
        return [self.model_copy(update={"concurrency": limit}) for limit in limits]

    @property
    def _has_a_server_for_one_node(self) -> bool:
        """Frontier-CS's and Search-R1's must get one request at a time, and no other node reaches one on loopback."""
        return bool(
            self.judge_url
            or self.retriever_url
            or _LOOPBACK_URL.search(str([self.reward_model, self.tools, self.args]))
        )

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
    """The inference engine that samples the responses, `vllm` or `transformers`. Null means `vllm` on GPUs and
    `transformers` on CPUs."""
    placement: Literal["colocated", "separate"] = "colocated"
    """Whether sampling shares the trainer's devices (`colocated`) or has devices of its own (`separate`)."""
    prompts_per_step: Count = 32
    """The number of prompts in each step's batch."""
    samples_per_prompt: SmallCount = 16
    """The number of responses that are sampled for each training prompt, which is the size of a group."""
    max_response_tokens: Count = 8192
    """The most tokens that a response may have, observations included, in training and in evaluation. A response that
    does not finish within them is truncated."""
    temperature: Temperature = 1.0
    """The sampling temperature in training, from 0.01 to 2. The trainer computes its log-probs at the same
    temperature."""
    dynamic_sampling: bool = False
    """Whether to [replace groups](methods.md#advantages) whose rewards are all equal with groups for new prompts, as
    DAPO does."""
    max_refills: CountOrZero = 9
    """The most additional batches that dynamic sampling may sample in one step."""
    max_staleness_steps: Annotated[int, Field(ge=0, le=1024)] = 0
    """The most steps by which [asynchronous rollouts](episodes.md#asynchronous-rollouts) may run ahead of training.
    With 0, each batch is sampled from the latest weights."""
    max_logprob_gap: PositiveFloat | None = None
    """The largest mean difference between the sampler's and the trainer's log-probs (`rollout/logprob_gap`). A larger
    one stops the run. Null means 0.001 in `float32`, 0.1 in `bfloat16`, and 0.3 with FP8 or a quantized sampler."""
    replicas: SmallCount | None = None
    """The number of vLLM servers. With null, it [follows from the placement](rollouts.md#placement)."""
    tensor_parallel: SmallCount | Annotated[list[SmallCount], Field(min_length=1)] = 1
    """The tensor parallel size of every vLLM server, or a list with one size for each server."""
    nodes_per_server: SmallCount | None = None
    """The number of nodes that each vLLM server [spans](rollouts.md#servers-for-large-models), with an equal share of
    its tensor parallel ranks on each. Null means the fewest that have enough GPUs."""
    expert_parallel: bool = False
    """Whether each vLLM server gives its GPUs whole experts (expert parallelism), instead of a slice of every
    expert."""
    speculative_tokens: Annotated[int, Field(ge=0, le=16)] = 0
    """The number of tokens that the model's own multi-token prediction (MTP) head drafts at a time, for [speculative
    decoding](rollouts.md#speculative-decoding) in vLLM. With 0, nothing is drafted."""
    fp8: Literal["per_tensor", "per_channel", "per_block"] | None = None
    """The scaling with which vLLM [samples in FP8](precision.md#fp8-rollouts): `per_tensor`, `per_channel` or
    `per_block`. With null, it samples in `model.dtype`."""
    sync_bucket_megabytes: PositiveFloat = 256.0
    """The size of the buckets in which weights are sent to vLLM, in megabytes. A larger tensor is sent on its own."""
    sync_via_files: bool = False
    """Whether to send weights to vLLM through files, for machines where CUDA IPC or NCCL does not work."""
    vllm_args: list[str] = []
    """Additional arguments for `vllm serve`, as in `["--max-num-seqs=64"]`. They override those that the trainer
    passes."""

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


class EvalConfig(Section):
    """See [Evaluation](evaluation.md)."""

    every: CountOrZero = 5
    """The number of steps between evaluations. The model is also evaluated before the first step. With 0, a run never
    evaluates."""
    samples_per_prompt: SmallCount = 32
    """The number of responses that are sampled for each evaluation prompt."""
    temperature: float = 1.0
    """The sampling temperature in evaluation, from 0.01 to 2. With 0, decoding is greedy."""
    top_p: Share = 1.0
    """The top-p (nucleus) threshold for sampling in evaluation. The EasyPPO paper's AIME evaluation uses 0.7."""

    @field_validator("temperature")
    @classmethod
    def require_greedy_or_in_range(cls, temperature: float) -> float:
        if temperature != 0 and not 0.01 <= temperature <= 2:
            raise ValueError("must be 0 (greedy) or between 0.01 and 2")
        return temperature


class GuardConfig(Section):
    """See [When a run collapses](collapse.md)."""

    action: Literal["warn", "stop", "ignore"] = "warn"
    """The guard's response to signs of a collapse. `warn` raises an alarm and goes on, `stop` also stops the run, and
    `ignore` turns the guard off."""
    signals: list[SignalName] = list(get_args(SignalName))
    """The [signals](collapse.md#the-guard) that the guard watches for a collapse."""
    window_steps: Annotated[SmallCount, Field(ge=2)] = 5
    """The number of steps over which the guard averages each signal."""
    tolerance: PositiveFloat = 1.0
    """The factor by which the guard multiplies every alarm threshold. A larger one gives fewer alarms."""
