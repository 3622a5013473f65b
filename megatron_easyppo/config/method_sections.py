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
    """These keys set how rewards become advantages. See [Methods to compare with](methods.md#advantages)."""

    estimator: Annotated[str, one_of("gae", "vapo", "vtrace", *CRITIC_FREE_ESTIMATORS)] = "gae"
    """The advantage estimator: `gae`, `vapo`, `vtrace`, `grpo`, `dr_grpo`, `batch_centered`, or [your own
    function](methods.md#your-own-function)."""
    gamma: UnitInterval = 1.0
    """The discount factor, which GAE, VAPO and V-trace apply once for each generated token."""
    lambda_: UnitInterval = Field(1.0, alias="lambda")
    """The lambda of GAE and V-trace, which trades bias for variance. Under `vapo` it applies only to the critic's
    targets."""
    whiten: bool = True
    """Whether to normalise the advantages to a mean of 0 and a standard deviation of 1 over the batch."""
    vapo_alpha: PositiveFloat = 0.05
    """The alpha of VAPO's length-adaptive GAE. A response of `l` generated tokens gets a lambda of
    `1 - 1 / (alpha * l)`, or 0 if that is negative."""
    vtrace_caps: Annotated[list[PositiveFloat], Field(min_length=2, max_length=2)] = [1.0, 1.0]
    """The two values at which V-trace truncates a token's importance ratio, which is its probability under the current
    actor divided by its probability when it was sampled. The first caps the importance weights (rho), and the second
    the trace coefficients (c)."""
    overlong_buffer_fraction: UnitInterval = 0.0
    """The length of DAPO's overlong buffer, as a fraction of `rollout.max_response_tokens`. Over this last part of the
    length limit, a penalty on the reward grows linearly from 0 to `advantage.overlong_penalty`. With 0, there is no
    length penalty."""
    overlong_penalty: PositiveFloat = 1.0
    """The amount that DAPO's overlong penalty subtracts from the reward of an episode that reaches the length limit,
    observations included. It applies only if `advantage.overlong_buffer_fraction` is above 0."""


class UpdateConfig(Section):
    """What the actor and the critic both set."""

    lr: NonNegativeFloat
    lr_warmup_steps: CountOrZero = 20
    """The number of training steps over which the learning rate rises linearly from 0 to its peak. The actor and the
    critic each count only the steps in which they are updated, so the actor's warm-up begins after `critic.only_steps`.
    With 0, there is no warm-up."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The [learning rate schedule](runs.md#learning-rate-schedules) after the warm-up. `constant` stays at the peak
    learning rate. `linear` and `cosine` decay to the minimum that `lr_floor` sets, by the end of the run."""
    lr_floor: UnitInterval = 0.0
    """The minimum learning rate, to which a `linear` or `cosine` schedule decays, as a fraction of the peak learning
    rate."""
    adam_beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The decay rate of AdamW's first moment."""
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """The decay rate of AdamW's second moment."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay. It applies to every parameter, norms and biases included."""
    max_grad_norm: PositiveFloat = 1.0
    """The threshold for gradient clipping. Each mini-batch's gradient is clipped to this norm."""
    lora_rank: Annotated[int, Field(ge=0, le=4096)] = 0
    """The rank of the [LoRA adapters](cheaper_training.md#lora) that are trained while this model's weights stay
    frozen. With 0, LoRA is off and the weights themselves are trained."""
    lora_alpha: PositiveFloat = 32.0
    """LoRA's alpha. An adapter's output is multiplied by this number divided by `lora_rank`."""
    lora_target_modules: Annotated[Texts, Field(min_length=1)] = ["all-linear"]
    """The linear layers that get a LoRA adapter, by their names in transformers, as in `[q_proj, v_proj]`. `all-linear`
    means every projection of the attention layers, the MLPs and the experts."""


class ActorConfig(UpdateConfig):
    """These keys set the optimizer and the loss of the actor, which is the policy. See [The algorithm](algorithm.md)
    and [Methods to compare with](methods.md#policy-losses)."""

    loss: Annotated[str, one_of("ppo", "abc", "sapo", "gspo", "unclipped", "flash_reinforce")] = "ppo"
    """The policy loss: `ppo`, `abc`, `sapo`, `gspo`, `unclipped`, `flash_reinforce`, or [your own
    function](methods.md#your-own-function)."""
    averaging: Literal["token_mean", "sequence_mean", "constant"] = "token_mean"
    """How the policy loss is aggregated over a mini-batch. `token_mean` weights all tokens equally, `sequence_mean`
    weights all responses equally, and `constant` divides each response's summed loss by `rollout.max_response_tokens`.
    With `actor.loss=gspo` the default is `sequence_mean`."""
    lr: NonNegativeFloat = 1e-6
    """The actor's peak learning rate."""
    mini_batches: Count = 1
    """The number of mini-batches that the actor splits a batch into. The actor takes one optimizer step on each
    mini-batch in each PPO epoch."""
    epochs: SmallCount = 1
    """The number of PPO epochs, which are the passes that the actor makes over each batch."""
    routing_replay: bool | None = None
    """Whether the trainer routes each token of a mixture-of-experts actor to [the experts that the inference engine
    chose](models.md#routing-replay) when it sampled that token. Null means true, unless `rollout.vllm_args` keep vLLM
    from reporting its choices."""
    filter_truncated: bool = True
    """Whether to leave truncated responses, which reached the length limit before they finished, out of the actor's
    loss."""
    clip_low: UnitInterval = 0.2
    """PPO's lower clip range (epsilon): the probability ratio is clipped at 1 minus this value. With `actor.loss=gspo`
    the default is 0.0003."""
    clip_high: NonNegativeFloat = 0.28
    """PPO's upper clip range (epsilon): the probability ratio is clipped at 1 plus this value. With `actor.loss=gspo`
    the default is 0.0004."""
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    """The cap that dual-clip PPO puts on the probability ratio where the advantage is negative. With null, there is no
    such cap."""
    abc_bounds: Annotated[list[NonNegativeFloat], Field(min_length=4, max_length=4)] = [0.2, 0.2, 0.2, 0.2]
    """The four clip ranges of ABC-GRPO (`actor.loss=abc`). The first two say how far the probability ratio may go above
    and below 1 where the advantage is positive, and the last two say the same for all other tokens."""
    sapo_temperatures: Annotated[list[PositiveFloat], Field(min_length=2, max_length=2)] = [1.0, 1.05]
    """The two temperatures of the sigmoid gate that replaces clipping in SAPO (`actor.loss=sapo`). The first is for
    tokens with a positive advantage, and the second for all other tokens."""
    gate_divergence: PositiveFloat = 3e-3
    """The threshold of FlashREINFORCE's gate (`actor.loss=flash_reinforce`). A response is left out of the policy loss
    if the mean [divergence](methods.md#policy-losses) between the inference engine's and the trainer's probabilities of
    its tokens exceeds this value."""
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """The largest weight in truncated importance sampling, which corrects for the difference between the inference
    engine's and the trainer's token probabilities. With null, there is no such correction. With
    [FP8](precision.md#fp8-rollouts) or a quantized inference engine, the default is 2."""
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
    """These keys set the optimizer, the loss and the architecture of the critic, which is the value model. See [The
    algorithm](algorithm.md) and [Methods to compare with](methods.md)."""

    loss: Annotated[str, one_of("mse", *CATEGORICAL_LOSSES)] | None = "mse"  # None exactly if there is no critic
    """The value loss: `mse`, one of the categorical losses `hl_gauss`, `one_hot`, `two_hot` and `bernoulli`, or [your
    own function](methods.md#your-own-function). With null, there is no critic."""
    lr: NonNegativeFloat = 2e-6
    """The critic's peak learning rate."""
    mini_batches: Count = 4
    """The number of mini-batches that the critic splits a batch into. The critic takes one optimizer step on each
    mini-batch in each epoch, and clips each step's gradient separately."""
    epochs: SmallCount = 1
    """The number of epochs, which are the passes that the critic makes over each batch."""
    own_layers: CountOrZero | None = None
    """The number of top layers that the critic trains. Its embedding and [its lower
    layers](cheaper_training.md#a-shared-trunk) are frozen, and it shares them with the reference model if there is one.
    The key also works with `actor.kl_coef=0`, when there is no reference model. With null, this key freezes nothing."""
    freeze: Literal["attention"] | None = None
    """The part of the critic that is frozen. The only choice is `attention`, which includes linear attention. With
    null, this key freezes nothing."""
    keep_groups_whole: bool = False
    """Whether to keep all responses to a prompt in the same mini-batch of the critic."""
    filter_truncated: bool = False
    """Whether to leave truncated responses out of the critic's loss."""
    only_steps: CountOrZero = 30
    """The length of the critic warm-up, which is the number of steps at the start of a run in which only the critic
    trains."""
    noise_normalize: bool = True
    """Whether to use EasyPPO's noise normalisation, which divides each prompt's value loss by the standard deviation of
    that prompt's rewards, so that noisy prompts do not dominate the critic's gradient."""
    spread: Literal["group", "predicted"] = "group"
    """Where `critic.noise_normalize` gets each prompt's standard deviation from. `group` measures it over the rewards
    of the prompt's responses. `predicted` [takes it from a categorical critic's predicted
    distribution](episodes.md#one-sample-for-each-prompt), which also works with one response for each prompt."""
    std_floor: PositiveFloat | None = None
    """The lower limit for the standard deviation of a prompt's rewards, by which `critic.noise_normalize` divides that
    prompt's value loss. Without it, a prompt whose responses all got the same reward would have an infinite weight.
    Null means `W / (2 sqrt(n))`, where `W` is the width of `task.reward_range` and `n` is the number of responses to
    the prompt. With `critic.spread=predicted`, null means `W / 8`."""
    value_clip: PositiveFloat | None = 0.2
    """The clip range of the value loss, which is how far a value may move from its prediction before the update. With
    null, the value loss is not clipped. If `task.reward_range` is wider than 2, the default is multiplied by half of
    its width."""
    bins: Annotated[SmallCount, Field(ge=2)] = 101
    """The number of bins of a categorical value head. With `critic.loss=bernoulli` there are always two."""
    value_range: Range | None = None
    """The lowest and the highest return that a categorical value head must represent. Its bins cover this range and,
    except with `bernoulli`, a further tenth of it on each side. Null means `task.reward_range`, extended downwards by
    any overlong penalty, and extended to include 0 if `advantage.gamma` is below 1."""
    sigma_bins: PositiveFloat = 0.75
    """The standard deviation of HL-Gauss's target distribution, measured in bins."""
    head_init_std: NonNegativeFloat = 0.02
    """The standard deviation of the value head's initial weights. With 0, a scalar head starts by predicting exactly 0,
    and a categorical head by predicting the middle of its range."""
    probe_every: CountOrZero = 0
    """The number of steps between runs of [the gradient-noise probe](collapse.md#the-gradient-noise-probe), which
    measures how much each prompt contributes to the critic's gradient. With 0, the probe is off."""
    inspect_every: CountOrZero = 10
    """The number of steps between saves of a few episodes with [each token's value and
    advantage](report.md#inside-the-critic), which the report shows. They are also saved at the first and the last step.
    With 0, none are saved."""
    path: Text | None = None
    """The [model that the critic starts from](scaling.md#a-critic-of-its-own). Null means `model.path`."""
    parallel: ParallelConfig | None = None
    """A separate parallel layout for the critic, on the same GPUs as the actor. It takes the keys of the `parallel`
    section, as in `critic.parallel.tensor=2`. With null, the critic has the actor's layout."""


class ReplayBufferConfig(Section):
    """A replay buffer keeps the episodes of recent steps, so that the critic, and optionally the actor, can train on
    them again with prioritised experience replay. See [A replay buffer](cheaper_training.md#a-replay-buffer)."""

    steps: CountOrZero = 0
    """The number of earlier steps whose episodes are kept for further updates. With 0, there is no replay buffer."""
    episodes_per_step: Annotated[int, Field(gt=0, le=2**20)] | None = None
    """The number of episodes that each step draws from the replay buffer. Null means as many as a step samples, which
    is `rollout.prompts_per_step` times `rollout.samples_per_prompt`."""
    train_actor: bool = False
    """Whether the actor, and not only the critic, trains on the episodes drawn from the replay buffer. This needs an
    off-policy correction: `actor.importance_cap`, `advantage.estimator=vtrace` or `actor.loss=flash_reinforce`."""
    priority_exponent: UnitInterval = 0.6
    """The priority exponent (alpha) of prioritised experience replay. An episode is drawn with a probability that is
    proportional to the critic's error on it, raised to this power. With 0, all episodes are equally likely."""
    importance_exponent: UnitInterval = 0.4
    """The exponent (beta) of the importance weights in prioritised experience replay, which correct for drawing some
    episodes more often than others. With 0 there is no correction, and with 1 the correction is complete."""
    max_megabytes: PositiveFloat = 1024.0
    """The most host (CPU) memory that the replay buffer may take, in megabytes, summed over all data parallel replicas.
    Beyond this limit the oldest episodes are dropped, so raise it for a large batch."""
