"""Each model's whole loss on a mini-batch, in one term for each segment.

Denominators come from the whole mini-batch and a formula sees one segment at a time, so no layout can change the sum.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_easyppo.batch import Batch
from megatron_easyppo.config import Config
from megatron_easyppo.losses.advantages import Targets, estimator
from megatron_easyppo.losses.critic import CRITIC_LOSSES
from megatron_easyppo.losses.diagnostics import count_quadrants
from megatron_easyppo.losses.formula import Formula
from megatron_easyppo.losses.policy import POLICY_LOSSES, kl_estimate, ratio_of

Terms = dict[str, Tensor]  # to be added up over segments; "loss" is the one that is differentiated
Objective = Callable[[Tensor, int], Terms]  # of a head's outputs for a segment's actions, and that segment's index

_POLICY_INPUTS = ("logprobs", "old_logprobs", "sampler_logprobs", "advantages", "entropy")


@dataclass(frozen=True)
class PolicyTargets:
    """The policy loss's fixed inputs. Each is [actions], on the device."""

    advantages: Tensor
    sampler_logprobs: Tensor
    old_logprobs: Tensor | None  # None where the update's own pass is the old policy's
    reference_logprobs: Tensor | None  # for a KL term in the loss


def add_up(terms: Iterable[Terms]) -> Terms:
    """Sum each term over the entries, without gradients, and in float64, which keeps counts exact."""
    parts = defaultdict(list)
    for entry in terms:
        for name, value in entry.items():
            parts[name].append(value.detach())
    return {name: torch.stack(values).sum(0, dtype=torch.float64) for name, values in parts.items()}


def policy_loss(config: Config) -> Formula:
    return Formula("actor.loss", config.actor.loss, POLICY_LOSSES, _POLICY_INPUTS, vars(config.actor))


def critic_loss(config: Config) -> Formula:
    inputs = ("logits", "centers", "returns") if config.value_bins else ("values", "old_values", "returns")
    return Formula("critic.loss", str(config.critic.loss), CRITIC_LOSSES, inputs, vars(config.critic))


def check_formulas(config: Config) -> None:
    """Load the estimator and the losses before any GPU is taken.

    The losses are also called on a small example, as their first real call may be hours away.
    """
    if config.advantage.estimator != "vtrace":  # which is no formula, as it also makes the critic's targets
        estimator(config)
    given = -torch.linspace(1, 2, 5)
    trained = given.clone().requires_grad_()
    if config.critic.loss and not config.value_bins:
        formula = critic_loss(config)
        formula.require_gradient(formula({"actions": 5}, values=trained, old_values=given, returns=-given), "values")
    formula = policy_loss(config)
    example = dict.fromkeys(_POLICY_INPUTS, given) | {"logprobs": trained}
    failure, success = (formula({"actions": 5}, **example | {"advantages": sign * given}) for sign in (1, -1))
    formula.require_gradient(failure + success, "logprobs")


def policy_objective(config: Config, batch: Batch, mini_batch: Tensor, targets: PolicyTargets) -> Objective:
    actor = config.actor
    formula = policy_loss(config)
    lengths = batch.episode_action_counts.double()
    denominators = {
        "token_mean": lengths[mini_batch].sum().expand_as(lengths),
        "sequence_mean": lengths * mini_batch.sum(),
        "constant": torch.full_like(lengths, config.rollout.max_response_tokens) * mini_batch.sum(),
    }[actor.averaging][batch.segment_episodes].tolist()
    examples = mini_batch & batch.successes(config.task.reward_range)
    imitation = (actor.positive_example_coef / lengths[examples].sum()).where(examples, 0)
    imitation_weights = imitation[batch.segment_episodes].tolist()

    def terms(outputs: Tensor, segment: int) -> Terms:
        span = batch.segment_spans[segment]
        logprobs, entropy = outputs.unbind(-1)
        advantages = targets.advantages[span]
        sampler = targets.sampler_logprobs[span]
        old = logprobs.detach() if targets.old_logprobs is None else targets.old_logprobs[span]
        inputs = dict(zip(_POLICY_INPUTS, (logprobs, old, sampler, advantages, entropy), strict=True))
        losses = formula({"actions": len(logprobs)}, **inputs) + 0 * logprobs  # a gate may return plain zeros
        # Whatever the formula is, it has clipped an action if that has an advantage but no gradient.
        (slopes,) = torch.autograd.grad(losses.sum(), logprobs, retain_graph=True)
        sums = count_quadrants(logprobs.detach() - old, advantages, clipped=(slopes == 0) & (advantages != 0))

        if actor.importance_cap:
            losses = losses * ratio_of(old, sampler).clamp(max=actor.importance_cap)
        sums |= {"entropy": entropy.sum(), "logprob_gap": (old - sampler).abs().sum()}
        loss = losses.sum() - actor.entropy_coef * sums["entropy"]
        if targets.reference_logprobs is not None:
            sums["kl"] = kl_estimate(logprobs, targets.reference_logprobs[span]).sum()
            loss = loss + actor.kl_coef * sums["kl"]
        return sums | {"loss": loss / denominators[segment] - imitation_weights[segment] * logprobs.sum()}

    return terms


def critic_objective(config: Config, batch: Batch, mini_batch: Tensor, targets: Targets) -> Objective:
    """The critic's loss on a mini-batch. The prompt weights scale the losses but not the denominator."""
    formula = critic_loss(config)
    centers = targets.returns.new_tensor(config.value_bins)
    action_count = int(batch.episode_action_counts[mini_batch].sum())

    def terms(outputs: Tensor, segment: int) -> Terms:
        span = batch.segment_spans[segment]
        inputs = {"logits": outputs, "centers": centers, "values": outputs[:, 0], "old_values": targets.values[span]}
        losses = formula({"actions": len(outputs)}, returns=targets.returns[span], **inputs)
        formula.require_gradient(losses, "values")
        return {"loss": (targets.critic_weights[span] * losses).sum() / action_count}

    return terms
