"""The policy losses. Each takes one response's tensors, all [actions], and gives a loss for each action."""

from collections.abc import Callable

import torch
from torch import Tensor


def ratio_of(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    return (logprobs - other_logprobs).clamp(-20, 20).exp()


def ppo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None,
) -> Tensor:
    """PPO's clipped surrogate. The dual clip also caps the ratio where the advantage is negative."""
    ratio = ratio_of(logprobs, old_logprobs)
    gain = _pessimistic_gain(ratio, advantages, clip_low, clip_high)
    if dual_clip is not None:
        gain = torch.where(advantages < 0, torch.maximum(gain, dual_clip * advantages), gain)
    return -gain


def abc_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, abc_bounds: list[float]) -> Tensor:
    """Clips the ratio on both sides, so unlike PPO it also clips a ratio that has moved against its advantage."""
    ratio = ratio_of(logprobs, old_logprobs)
    e1, e2, e3, e4 = abc_bounds
    return -advantages * torch.where(advantages > 0, ratio.clamp(1 - e2, 1 + e1), ratio.clamp(1 - e4, 1 + e3))


def sapo_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, sapo_temperatures: list[float]) -> Tensor:
    """A smooth gate in place of the clip, with slope 1 at a ratio of 1."""
    positive, negative = sapo_temperatures
    temperature = torch.full_like(advantages, negative).masked_fill(advantages > 0, positive)
    return -advantages * 4 / temperature * torch.sigmoid(temperature * (ratio_of(logprobs, old_logprobs) - 1))


def gspo_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """Every action has the response's geometric mean ratio, and the gradient of its own log-prob."""
    log_ratio = (logprobs - old_logprobs).mean().detach() + (logprobs - logprobs.detach())
    return -_pessimistic_gain(log_ratio.clamp(max=10).exp(), advantages, clip_low, clip_high)


def unclipped_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> Tensor:
    return -advantages * ratio_of(logprobs, old_logprobs)


def flash_reinforce_loss(
    logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, gate_divergence: float
) -> Tensor:
    """REINFORCE with an importance ratio, on the responses on which the trainer and the sampler agree.

    They agree if the mean binary KL divergence between their probabilities of the sampled tokens is within the gate.
    """
    # In float64, as float32 has only a few values between 1 - 1e-6 and 1.
    p, q = (tensor.detach().double().exp().clamp(1e-6, 1 - 1e-6) for tensor in (logprobs, sampler_logprobs))
    divergence = q * (q / p).log() + (1 - q) * ((1 - q) / (1 - p)).log()
    admitted = divergence.mean() <= gate_divergence
    return -advantages * admitted * ratio_of(logprobs.detach(), sampler_logprobs) * logprobs


POLICY_LOSSES: dict[str, Callable[..., Tensor]] = {
    "ppo": ppo_loss,
    "abc": abc_loss,
    "sapo": sapo_loss,
    "gspo": gspo_loss,
    "unclipped": unclipped_loss,
    "flash_reinforce": flash_reinforce_loss,
}


def _pessimistic_gain(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimate of KL(policy || reference), bounded so that one token cannot swamp a batch."""
    log_ratio = (reference_logprobs - logprobs).clamp(-20, 20)
    return (log_ratio.expm1() - log_ratio).clamp(max=10)
