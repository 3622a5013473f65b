"""From scored episodes to what the updates train towards. Every rank calls these, with the same arguments."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

from torch import Tensor

from megatron_easyppo.algorithm.actor import Actor
from megatron_easyppo.algorithm.critic import Critic
from megatron_easyppo.algorithm.records import (
    Precomputed,
    PreparedStep,
    SegmentOutputs,
    by_digest,
    forward_unless_known,
)
from megatron_easyppo.batch import Batch
from megatron_easyppo.losses.advantages import compute_targets
from megatron_easyppo.losses.diagnostics import advantage_metrics
from megatron_easyppo.losses.policy import kl_estimate, ratio_of
from megatron_easyppo.trainer.network import Network


def precompute(actor: Actor, critic: Critic | None, part: Batch, actor_will_train: bool) -> Precomputed:
    """Run the forward passes that these finished episodes will need, while the rest of their batch is being sampled.

    The result only saves time: whatever it lacks is computed when it is needed.
    """

    def outputs(network: Network | None, in_targets: bool, in_update: bool = False) -> SegmentOutputs:
        if not network or not (in_targets or (in_update and actor_will_train)):
            return {}
        episodes = part.episode_mask(without_truncated=actor.config.actor.filter_truncated and not in_targets)
        return by_digest(part, episodes, network.forward(part, episodes))

    return Precomputed(
        critic=outputs(critic.network if critic else None, in_targets=True),
        reference=outputs(actor.reference, in_targets=_has_kl_penalty(actor), in_update=actor.has_kl_loss),
        actor=outputs(actor.network, in_targets=_targets_need_logprobs(actor), in_update=actor.takes_several_steps),
    )


def prepare_step(
    actor: Actor, critic: Critic | None, batch: Batch, early: Sequence[Precomputed] = (), is_replayed: bool = False
) -> tuple[PreparedStep, dict[str, float]]:
    """The advantages and the critic's targets, with their metrics. `early` must be from the models' present weights.

    If the batch `is_replayed`, the critic's targets are corrected for the policy's drift since it was sampled.
    """
    config = actor.config
    episodes = batch.episode_mask()
    known = reduce(or_, early, Precomputed())
    metrics = {"actor/kl": 0.0} if actor.reference and config.actor.kl_in_reward else {}

    kl_penalties: Tensor | None = None
    ratios: Tensor | None = None
    if is_replayed or _targets_need_logprobs(actor):
        outputs = forward_unless_known(actor.network, batch, episodes, known.actor)
        known = replace(known, actor=by_digest(batch, episodes, outputs))  # the update's old log-probs
        logprobs = outputs[:, 0]
        if is_replayed or config.advantage.estimator == "vtrace":
            ratios = ratio_of(logprobs, batch.sampler_logprobs)  # not 1 even with equal weights
        if actor.reference and _has_kl_penalty(actor):
            reference = forward_unless_known(actor.reference, batch, episodes, known.reference)[:, 0]
            kl_penalties = config.actor.kl_coef * (logprobs - reference)
            metrics["actor/kl"] = batch.mean_over_actions(kl_estimate(logprobs, reference), episodes)

    values, predicted_stds = critic.predict_values(batch, known.critic) if critic else (None, None)
    for_actor = not is_replayed or config.replay_buffer.train_actor
    targets = compute_targets(batch, values, config, kl_penalties, ratios, predicted_stds, for_actor)
    return PreparedStep(targets, known), metrics | advantage_metrics(batch, targets, config)


def _has_kl_penalty(actor: Actor) -> bool:
    """Whether the rewards get a KL penalty.

    Until its first optimizer step the actor equals its reference, so the penalty is 0 and needs no pass.
    """
    return actor.reference is not None and actor.config.actor.kl_in_reward and actor.optimizer.adam_steps > 0


def _targets_need_logprobs(actor: Actor) -> bool:
    return _has_kl_penalty(actor) or actor.config.advantage.estimator == "vtrace"
