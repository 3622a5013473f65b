"""The keys of a job, whatever its algorithm, each with its default and its line in the manual."""

import math
import re
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, JsonValue, NonNegativeFloat, PositiveFloat, field_validator

from megatron_easyppo.config.values import (
    Count,
    CountOrZero,
    Section,
    Share,
    SmallCount,
    Temperature,
    Text,
    Texts,
)

Dtype = Literal["bfloat16", "float32"]
EngineName = Literal["vllm", "transformers"]
SignalName = Literal["reward", "truncation", "critic_gradient", "entropy", "sampler_gap"]


def _resolved[T](value: T | None) -> T:
    assert value is not None, "this setting is left to the hardware, and the config has not been resolved"
    return value


class RunConfig(Section):
    """These keys set where a run writes, how long it lasts, and when it saves. See [The run folder](runs.md)."""

    dir: Text = "runs/default"
    """The folder that the run writes to. If it already holds a checkpoint, the run resumes from there."""
    steps: Count = 300
    """The total number of training steps, critic-only steps included. Each step samples one batch and trains on it."""
    epochs: Annotated[float, Field(gt=0, le=10**6)] | None = None
    """The run's length in [epochs, or passes over the training data](runs.md#the-length-of-a-run), from which
    `run.steps` is then computed. If both keys are set, the one in the later config or override is used."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The random seed for the order of the prompts, for sampling, for the draws from a replay buffer, and for the
    initial weights of the value head and of LoRA adapters."""
    save_every: CountOrZero = 10
    """The number of steps between checkpoints. With 0, no periodic checkpoint is saved. The last step is always
    saved."""
    save_every_minutes: PositiveFloat | None = None
    """The number of minutes without a checkpoint after which one is saved at the end of the current step. It limits how
    much work is lost when a node fails. With null, only `run.save_every` decides when to save."""
    max_restarts: CountOrZero = 3
    """The most times in a row that a Slurm job [restarts](cluster.md#starting-again-after-a-fault) after a node or a
    process fails, without having saved a new checkpoint. With 0, such a failure ends the job."""
    keep_last: Count = 2
    """The number of recent checkpoints to keep. The best checkpoint, and any that [the collapse
    guard](collapse.md#what-is-kept) has pinned, are kept in addition."""
    keep_best: bool = True
    """Whether to also save and keep [the checkpoint with the best evaluation score](runs.md#the-best-checkpoint)."""
    export_every: CountOrZero = 0
    """The number of steps between [exports of the actor](runs.md#exports-during-a-run) as a Hugging Face folder. The
    last step is exported too. With 0, nothing is exported."""
    save_rollouts: bool = False
    """Whether to write every training episode to `rollouts/` in the run folder."""
    hang_timeout_seconds: Annotated[float, Field(ge=5, le=86_400)] = 1800.0
    """The time for which a collective operation (such as an all-reduce) or a vLLM server may [make no
    progress](cluster.md#failures) before the job fails, from 5 to 86400 seconds."""
    accept_changes: list[Text] = []
    """The config keys that you allow to change on a [resume](runs.md#resuming), as in `[task.reward]`. A resume
    normally refuses a change that would make the run a different experiment."""
    fork: Text | None = None
    """A checkpoint of another run that this run [starts from](collapse.md#fork), with its optimizer state and its
    position in the data. If you give a run folder, its latest checkpoint is used."""
    replay: Text | None = None
    """A run folder, or the folder of one of the collapse guard's alarms, whose saved batches are [trained on
    again](collapse.md#replay) instead of sampling new ones. This is unrelated to the replay buffer."""
    wandb_project: Text | None = None
    """The Weights & Biases project that [also receives the metrics](report.md#tensorboard-and-weights--biases). With
    null, Weights & Biases is not used."""


class ModelConfig(Section):
    """These keys choose the starting model, its precision, and how training saves GPU memory. See [Models and
    conversion](models.md)."""

    path: Text
    """The model that the actor starts from. It can be a Hugging Face Hub name (`ORG/NAME`, or `ORG/NAME@REVISION` to
    pin a revision), a Hugging Face folder, a folder that `convert` wrote, or a checkpoint, whose actor is used."""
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
    """Whether to use activation recomputation (gradient checkpointing) in every layer. Only each layer's input is then
    kept, and its other activations are recomputed in the backward pass."""
    recompute_layers: CountOrZero | None = None
    """The number of layers in each pipeline stage whose [activations are
    recomputed](scaling.md#recomputation-and-offloading) in the backward pass. Null means all layers if
    `model.recompute_activations` is true, and otherwise none. The `plan` command suggests the smallest number with
    which the job fits in GPU memory."""
    offload_activations: bool = False
    """Whether to offload each layer's input to host (CPU) memory until the backward pass. Every layer is then
    recomputed, whatever `model.recompute_layers` says."""
    offload_optimizer: bool = False
    """Whether to keep the optimizer's state in host (CPU) memory even during an update, which saves GPU memory."""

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
    """These keys set the trainer's parallel layout. [Large models and long contexts](scaling.md) gives the sizes that a
    model allows."""

    tensor: SmallCount = 1
    """The tensor parallel size. Sequence parallelism is used with it."""
    pipeline: SmallCount = 1
    """The pipeline parallel size, which is the number of pipeline stages."""
    data: SmallCount | None = None
    """The data parallel size. Null means as many replicas as fit on the trainer's GPUs. On CPUs, null means the fewest
    replicas that use every node."""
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
        """The fewest ranks for this layout. Expert parallelism reuses a stage's tensor, context and data ranks."""
        return math.lcm(self.replica_ranks, self.expert * self.pipeline)


class DataConfig(Section):
    """These keys name the training and evaluation data, and say how its rows become prompts. See [Data](data.md)."""

    train: Texts = []
    """The training data: one or more files, folders, globs or hub data sets. The commands `train` and `verify` require
    it."""
    eval: Texts = []
    """The evaluation data: one or more files, folders, globs or hub data sets. Each file is scored separately. The
    command `eval` requires it."""
    weights: dict[Text, NonNegativeFloat] = {}
    """The [proportions in which training mixes its data](data.md#mixing-data), by file or by data source, as in `{math:
    3, code: 1}`. Without weights, every prompt is sampled equally often."""
    max_prompt_tokens: Count = 2048
    """The most tokens that a prompt may have. Longer prompts are left out, with a warning that counts them."""
    prompt_key: Text | None = None
    """The column that holds the prompt, if it has none of [the usual names](data.md). Use a dot to name a field inside
    a nested column."""
    prompt_template: Text | None = None
    """A template that builds the prompt from [several columns](data.md#joining-columns), as in
    `"{Body} {Question}"`."""
    answer_key: Text | None = None
    """The column that holds the reference answer, if it has none of the usual names."""
    source_key: Text | None = None
    """The column that holds each row's data source, if it has none of the usual names. The data source is a label by
    which tasks are chosen, data is mixed and scores are reported."""
    ignore_columns: Texts = []
    """The columns of [your data](data.md#columns) that the trainer should not interpret by itself. By default, a column
    such as `system` or `tools` is added to the prompt as its system message or its tools, and any other unused column
    that looks like part of the question causes a warning. Neither happens to a column that you name here."""
    apply_chat_template: bool = True
    """Whether to apply the model's chat template, if it has one."""
    template_args: dict[Text, JsonValue] = {}
    """The values of the chat template's variables, as in `{enable_thinking: false}`. They apply to prompts and to
    observations, such as a tool's output."""
    max_row_megabytes: PositiveFloat = 64.0
    """The largest size of one row of a data file, in megabytes. A larger row is refused."""


class RolloutConfig(Section):
    """These keys set the batch size, how responses are sampled, and how vLLM runs. See [Rollouts](rollouts.md)."""

    given_engine: EngineName | None = Field(default=None, alias="engine")
    """The inference engine that samples the responses, `vllm` or `transformers`. Null means `vllm` on GPUs and
    `transformers` on CPUs."""
    placement: Literal["colocated", "separate"] = "colocated"
    """Whether sampling shares the trainer's devices (`colocated`) or has devices of its own (`separate`)."""
    prompts_per_step: Count = 32
    """The number of prompts in each training step. The batch size in responses is this number times
    `rollout.samples_per_prompt`."""
    samples_per_prompt: SmallCount = 16
    """The number of responses that are sampled for each training prompt, which is the size of a group."""
    max_response_tokens: Count = 8192
    """The most tokens that a response may have, in training and in evaluation. In a multi-turn episode, all turns and
    observations (such as a tool's output) count together. A response that does not finish within this limit is
    truncated."""
    temperature: Temperature = 1.0
    """The sampling temperature in training, from 0.01 to 2. The trainer computes its log-probs at the same
    temperature."""
    dynamic_sampling: bool = False
    """Whether to use DAPO's [dynamic sampling](methods.md#advantages), which drops each prompt whose responses all earn
    the same reward and samples new prompts in its place."""
    max_refills: CountOrZero = 9
    """The most additional batches that dynamic sampling may sample in one step. If too few prompts remain after that,
    dropped ones fill the batch, with a warning."""
    max_staleness_steps: Annotated[int, Field(ge=0, le=1024)] = 0
    """The most steps by which [asynchronous rollouts](episodes.md#asynchronous-rollouts) may run ahead of training.
    With 0, training is on-policy: each batch is sampled from the latest weights. A value above 0 needs
    `rollout.placement=separate` and an off-policy correction, such as `actor.importance_cap`."""
    max_logprob_gap: PositiveFloat | None = None
    """The limit on the mean difference between the inference engine's and the trainer's log-probs of the sampled tokens
    (the metric `rollout/logprob_gap`). A larger difference stops the run. Null means 0.001 in `float32`, 0.1 in
    `bfloat16`, and 0.3 with FP8 or a quantized inference engine."""
    replicas: SmallCount | None = None
    """The number of vLLM servers. With null, the number [follows from `rollout.placement`](rollouts.md#placement) and
    the job's GPUs."""
    tensor_parallel: SmallCount | Annotated[list[SmallCount], Field(min_length=1)] = 1
    """The tensor parallel size of every vLLM server, or a list with one size for each server."""
    nodes_per_server: SmallCount | None = None
    """The number of nodes that each vLLM server [spans](rollouts.md#servers-for-large-models). Its tensor parallel
    ranks are divided equally among them. Null means the fewest nodes that have enough GPUs."""
    expert_parallel: bool = False
    """Whether each vLLM server gives its GPUs whole experts (expert parallelism), instead of a slice of every
    expert."""
    speculative_tokens: Annotated[int, Field(ge=0, le=16)] = 0
    """The number of tokens that the model's own multi-token prediction (MTP) head drafts at a time, for [speculative
    decoding](rollouts.md#speculative-decoding) in vLLM. With 0, nothing is drafted."""
    fp8: Literal["per_tensor", "per_channel", "per_block"] | None = None
    """The granularity of the scales with which vLLM [samples in FP8](precision.md#fp8-rollouts): `per_tensor`,
    `per_channel` or `per_block`. With null, vLLM samples in `model.dtype`."""
    sync_bucket_megabytes: PositiveFloat = 256.0
    """The size of the buckets in which weights are sent to vLLM, in megabytes. A larger tensor is sent on its own."""
    sync_via_files: bool = False
    """Whether to send weights to vLLM through files, for machines where CUDA IPC or NCCL does not work."""
    vllm_args: list[str] = []
    """Additional arguments for `vllm serve`, as in `["--max-num-seqs=64"]`. They override those that the trainer
    passes."""

    @field_validator("vllm_args")
    @classmethod
    def require_server_statistics(cls, arguments: list[str]) -> list[str]:
        # vLLM also accepts underscores in a flag, and any unambiguous abbreviation of it.
        if any(argument.replace("_", "-").startswith("--disable-log-s") for argument in arguments):
            raise ValueError(
                "must not contain --disable-log-stats, because the job needs vLLM's statistics to notice a server "
                "that hangs and to balance the servers' load"
            )
        return arguments

    @property
    def engine(self) -> EngineName:
        return _resolved(self.given_engine)

    @property
    def is_quantized(self) -> bool:
        """Whether vLLM rounds its weights or its cache, so that it samples from another policy than the trainer's."""
        asked = re.search(r"(?<!\S)(--quantization|-q|--kv.cache.dtype)[= ](?!auto|bfloat16)", " ".join(self.vllm_args))
        return bool(self.fp8 or asked)

    @property
    def can_report_routing(self) -> bool:
        """Whether vLLM can report its experts, which needs prefix caching and no pipeline or context parallelism."""
        sizes = r"(--(pipeline|(decode|prefill).context).parallel.size|-pp|-dcp|-pcp)[= ](?!1\b)"
        return not re.search(rf"(?<!\S)(--no.enable.prefix.caching|{sizes})", " ".join(self.vllm_args))

    @property
    def widths(self) -> list[int]:
        """The tensor parallel sizes in use: one for all replicas, or one for each."""
        return self.tensor_parallel if isinstance(self.tensor_parallel, list) else [self.tensor_parallel]


class EvalConfig(Section):
    """These keys control evaluation on `data.eval`, both during training and in the `eval` command. See
    [Evaluation](evaluation.md)."""

    every: CountOrZero = 5
    """The number of steps between evaluations. The model is also evaluated before the first step and after the last.
    With 0, a run never evaluates."""
    samples_per_prompt: SmallCount = 32
    """The number of responses that are sampled for each evaluation prompt."""
    temperature: float = 1.0
    """The sampling temperature in evaluation, from 0.01 to 2. With 0, decoding is greedy."""
    top_p: Share = 1.0
    """The top-p (nucleus) threshold for sampling in evaluation. The EasyPPO paper's AIME evaluation uses 0.7."""
    critic: Text | None = None
    """The critic that the `eval` command uses for [best-of-n sampling](evaluation.md#choosing-among-responses), in
    which it picks one of each problem's responses. It can be a run folder, a checkpoint or an exported critic. Training
    does not use this key."""

    @field_validator("temperature")
    @classmethod
    def require_greedy_or_in_range(cls, temperature: float) -> float:
        if temperature != 0 and not 0.01 <= temperature <= 2:
            raise ValueError("must be 0 (greedy) or between 0.01 and 2")
        return temperature


class GuardConfig(Section):
    """The guard watches a run's metrics for signs that training is collapsing, and keeps a checkpoint from before the
    collapse. See [When a run collapses](collapse.md)."""

    action: Literal["warn", "stop", "ignore"] = "warn"
    """What the guard does when it sees signs of a collapse. `warn` raises an alarm and lets training continue, `stop`
    also saves and stops the run, and `ignore` turns the guard off."""
    signals: list[SignalName] = list(get_args(SignalName))
    """The [signals](collapse.md#the-guard) that the guard watches: a falling reward (`reward`), a rising share of
    truncated responses (`truncation`), a spike in the critic's gradient norm (`critic_gradient`), a falling entropy
    (`entropy`), and a growing difference between the inference engine's and the trainer's log-probs (`sampler_gap`)."""
    window_steps: Annotated[SmallCount, Field(ge=2)] = 5
    """The number of steps over which the guard averages each signal."""
    tolerance: PositiveFloat = 1.0
    """The factor by which the guard scales how far a signal must move to raise an alarm. A larger factor gives fewer
    alarms."""
