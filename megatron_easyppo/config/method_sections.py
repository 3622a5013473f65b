"""The keys of the algorithm, each with its line in the manual. The defaults are EasyPPO's."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
)

from megatron_easyppo.config.methods import CATEGORICAL_LOSSES, CRITIC_FREE_ESTIMATORS
from megatron_easyppo.config.sections import ParallelConfig
from megatron_easyppo.config.values import (
    Count,
    CountOrZero,
    Range,
    Section,
    SmallCount,
    Text,
    Texts,
    UnitInterval,
    one_of,
)


class AdvantageConfig(Section):
    """See [Methods to compare with](methods.md#advantages)."""

    estimator: Annotated[str, one_of("gae", "vapo", "vtrace", *CRITIC_FREE_ESTIMATORS)] = "gae"
    """The advantage estimator: `gae`, `vapo`, `vtrace`, `grpo`, `dr_grpo`, `batch_centered`, or [your own
    function](methods.md#your-own-function)."""
    gamma: UnitInterval = 1.0
    """The discount factor for each generated token, in GAE, VAPO and V-trace."""
    lambda_: UnitInterval = Field(1.0, alias="lambda")
    """The lambda of GAE and V-trace, which trades bias for variance. Under `vapo` it applies only to the critic's
    targets."""
    whiten: bool = True
    """Whether to normalise the advantages to a mean of 0 and a standard deviation of 1 over the batch."""
    vapo_alpha: PositiveFloat = 0.05
    """The alpha of VAPO's length-adaptive GAE. A response of `l` generated tokens gets a lambda of `1 - 1 / (alpha
    l)`."""
    vtrace_caps: Annotated[list[PositiveFloat], Field(min_length=2, max_length=2)] = [1.0, 1.0]
    """V-trace's two caps on the importance ratio: first for the weights (rho), then for the traces (c)."""
    overlong_buffer_fraction: UnitInterval = 0.0
    """The final share of `rollout.max_response_tokens` over which DAPO's overlong penalty grows from 0 to its full
    size. With 0, there is no penalty."""
    overlong_penalty: PositiveFloat = 1.0
    """The overlong penalty of an episode that reaches the length limit, observations included."""


class UpdateConfig(Section):
    """What the actor and the critic both set."""

    lr: NonNegativeFloat
    lr_warmup_steps: CountOrZero = 20
    """The number of steps over which the learning rate rises linearly from 0 to its peak. Only steps in which this
    model trains are counted. With 0, there is no warm-up."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The [learning rate schedule](runs.md#learning-rate-schedules) after the warm-up. `constant` stays at the peak,
    and `linear` and `cosine` decay to the floor at the end of the run."""
    lr_floor: UnitInterval = 0.0
    """The minimum learning rate, to which a schedule decays, as a fraction of the peak."""
    adam_beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The decay rate of AdamW's first moment."""
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """The decay rate of AdamW's second moment."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay. It applies to every parameter, norms and biases included."""
    max_grad_norm: PositiveFloat = 1.0
    """The norm to which each mini-batch's gradient is clipped."""
    lora_rank: Annotated[int, Field(ge=0, le=4096)] = 0
    """The rank of the [LoRA adapters](cheaper_training.md#lora) that train in place of this model's weights. With 0,
    the weights themselves train."""
    lora_alpha: PositiveFloat = 32.0
    """LoRA's scale: an adapter's output is multiplied by this number divided by the rank."""
    lora_target_modules: Annotated[Texts, Field(min_length=1)] = ["all-linear"]
    """The projections that get an adapter, by their names in transformers, as in `[q_proj, v_proj]`. `all-linear` means
    every projection of the attention layers, the MLPs and the experts."""


class ActorConfig(UpdateConfig):
    """See [The algorithm](algorithm.md) and [Methods to compare with](methods.md#policy-losses)."""

    loss: Annotated[str, one_of("ppo", "abc", "sapo", "gspo", "unclipped", "flash_reinforce")] = "ppo"
    """The policy loss: `ppo`, `abc`, `sapo`, `gspo`, `unclipped`, `flash_reinforce`, or [your own
    function](methods.md#your-own-function)."""
    averaging: Literal["token_mean", "sequence_mean", "constant"] = "token_mean"
    """The way the policy loss is averaged over a mini-batch. `token_mean` weights all tokens equally, `sequence_mean`
    weights all responses equally, and `constant` divides each response's sum by `rollout.max_response_tokens`. Under
    `gspo` the default is `sequence_mean`."""
    lr: NonNegativeFloat = 1e-6
    """The actor's peak learning rate."""
    mini_batches: Count = 1
    """The number of mini-batches that the actor splits a batch into. Each is one optimizer step in each epoch."""
    epochs: SmallCount = 1
    """The number of passes that the actor makes over each batch."""
    routing_replay: bool | None = None
    """Whether the actor's passes send each token to [the experts that the sampler chose](models.md#routing-replay), in
    a mixture of experts. Null means true, unless `rollout.vllm_args` keep vLLM from reporting its choices."""
    filter_truncated: bool = True
    """Whether to leave truncated responses out of the actor's loss."""
    clip_low: UnitInterval = 0.2
    """The lower clip range: the probability ratio is clipped at 1 minus this value. Under `gspo` the default is
    0.0003."""
    clip_high: NonNegativeFloat = 0.28
    """The upper clip range: the probability ratio is clipped at 1 plus this value. Under `gspo` the default is
    0.0004."""
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    """The cap that dual-clip PPO puts on the probability ratio where the advantage is negative. With null, there is no
    such cap."""
    abc_bounds: Annotated[list[NonNegativeFloat], Field(min_length=4, max_length=4)] = [0.2, 0.2, 0.2, 0.2]
    """ABC-GRPO's four clip ranges for the probability ratio: above and below 1 for positive advantages, then above and
    below 1 for the others."""
    sapo_temperatures: Annotated[list[PositiveFloat], Field(min_length=2, max_length=2)] = [1.0, 1.05]
    """The temperatures of SAPO's soft gate: first for positive advantages, then for the others."""
    gate_divergence: PositiveFloat = 3e-3
    """The threshold of FlashREINFORCE's gate. A response is left out of the loss if its mean divergence between the
    sampler and the trainer is larger."""
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """The largest weight in truncated importance sampling, which corrects for the difference between the sampler and
    the trainer. With null, there is no such correction. With [FP8](precision.md#fp8-rollouts) or a quantized sampler,
    the default is 2."""
    kl_coef: NonNegativeFloat = 0.001
    """The coefficient of the KL penalty against the reference model. With 0, no reference model is built."""
    kl_in_reward: bool = False
    """Whether to subtract the KL penalty from the reward instead of adding it to the loss."""
    entropy_coef: NonNegativeFloat = 0.0
    """The coefficient of the entropy bonus."""
    positive_example_coef: NonNegativeFloat = 0.0
    """The coefficient of VAPO's positive-example loss, which is the negative log-likelihood of the successful
    responses."""


class CriticConfig(UpdateConfig):
    """See [The algorithm](algorithm.md) and [Methods to compare with](methods.md)."""

    loss: Annotated[str, one_of("mse", *CATEGORICAL_LOSSES)] | None = "mse"  # None exactly if there is no critic
    """The value loss: `mse`, one of the categorical losses `hl_gauss`, `one_hot`, `two_hot` and `bernoulli`, or [your
    own function](methods.md#your-own-function). With null, there is no critic."""
    lr: NonNegativeFloat = 2e-6
    """The critic's peak learning rate."""
    mini_batches: Count = 4
    """The number of mini-batches that the critic splits a batch into. Each is one optimizer step in each epoch, with
    its own gradient clipping."""
    epochs: SmallCount = 1
    """The number of passes that the critic makes over each batch."""
    own_layers: CountOrZero | None = None
    """The number of top layers that the critic trains, over [frozen lower layers](cheaper_training.md#a-shared-trunk)
    that it shares with the reference model. With null, the whole critic trains."""
    freeze: Literal["attention"] | None = None
    """The part of the critic that keeps its starting weights. `attention` also covers linear attention."""
    keep_groups_whole: bool = False
    """Whether to keep all responses to a prompt in the same mini-batch of the critic."""
    filter_truncated: bool = False
    """Whether to leave truncated responses out of the critic's loss."""
    only_steps: CountOrZero = 30
    """The number of steps at the start of a run in which only the critic trains."""
    noise_normalize: bool = True
    """Whether to divide each prompt's value loss by the standard deviation of its rewards."""
    spread: Literal["group", "predicted"] = "group"
    """The source of the standard deviation for `critic.noise_normalize`. `group` measures it over the prompt's
    responses, and `predicted` [takes it from a categorical critic](episodes.md#one-sample-for-each-prompt)."""
    std_floor: PositiveFloat | None = None
    """The smallest standard deviation that `critic.noise_normalize` divides by. Null means the width of
    `task.reward_range` divided by twice the square root of the group's size, or by 8 if the standard deviation is
    predicted."""
    value_clip: PositiveFloat | None = 0.2
    """The distance that a value may move from its old prediction before the value loss is clipped. With null, it is not
    clipped. The default grows in proportion to a `task.reward_range` that is wider than 2."""
    bins: Annotated[SmallCount, Field(ge=2)] = 101
    """The number of bins of a categorical value head. Under `bernoulli` there are always two."""
    value_range: Range | None = None
    """The lowest and the highest return that the bins of a categorical value head cover. Null means
    `task.reward_range`, widened by the overlong penalty, and to include 0 if `advantage.gamma` is below 1."""
    sigma_bins: PositiveFloat = 0.75
    """The standard deviation of HL-Gauss's target distribution, measured in bins."""
    head_init_std: NonNegativeFloat = 0.02
    """The standard deviation of the value head's initial weights. With 0, the head first predicts exactly 0, or if it
    is categorical the middle of its range."""
    probe_every: CountOrZero = 0
    """The number of steps between [measurements of each prompt's gradient](collapse.md#the-gradient-noise-probe) in the
    critic. With 0, none are made."""
    inspect_every: CountOrZero = 10
    """The number of steps between the sample episodes whose [values and advantages](report.md#inside-the-critic) are
    saved for the report. The first and the last step have them too. With 0, none are saved."""
    path: Text | None = None
    """The [model that the critic starts from](scaling.md#a-critic-of-its-own). Null means `model.path`."""
    parallel: ParallelConfig | None = None
    """The critic's own parallel layout of the trainer's ranks, as in `critic.parallel.tensor=2`. With null, it has the
    actor's layout, `parallel`."""


class ReplayBufferConfig(Section):
    """See [A replay buffer](cheaper_training.md#a-replay-buffer)."""

    steps: CountOrZero = 0
    """The number of earlier steps whose episodes are kept for further updates. With 0, there is no replay buffer."""
    episodes_per_step: Annotated[int, Field(gt=0, le=2**20)] | None = None
    """The number of episodes that each step draws from the buffer. Null means as many as a step samples."""
    train_actor: bool = False
    """Whether the actor trains on the drawn episodes too. That needs an off-policy correction."""
    priority_exponent: UnitInterval = 0.6
    """The power of the critic's error to which an episode's chance of being drawn is proportional. With 0, all episodes
    are equally likely."""
    importance_exponent: UnitInterval = 0.4
    """How far the importance weights make up for the unequal chances, from 0 for not at all to 1 for fully."""
    max_megabytes: PositiveFloat = 1024.0
    """The most host memory that the buffer's episodes take in all, in megabytes. The data-parallel replicas each hold a
    share. Beyond it, the oldest are dropped, so raise it for a large batch."""
