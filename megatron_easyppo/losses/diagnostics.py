"""The metrics that the methods' papers argue from. None of them reaches a gradient."""

import numpy as np
import torch
from torch import Tensor

from megatron_easyppo.batch import Batch
from megatron_easyppo.config import Config
from megatron_easyppo.losses.advantages import Targets, group_spreads, overlong_penalties

# The advantage's sign, and the way that the ratio has moved from 1.
_QUADRANTS = ("positive_up", "positive_down", "negative_up", "negative_down")
# Less is rounding, which depends on the layout.
_LEAST_MOVE = 1e-4
_CALIBRATION_BINS = 10


def count_quadrants(log_ratios: Tensor, advantages: Tensor, clipped: Tensor) -> dict[str, Tensor]:
    """Counts that add up over segments. An action on an axis is in no quadrant."""
    signs = torch.stack([advantages > 0, advantages < 0])
    moves = torch.stack([log_ratios > _LEAST_MOVE, log_ratios < -_LEAST_MOVE])
    members = (signs[:, None] & moves).flatten(0, 1)  # [quadrants, actions]
    return {"clips": clipped.sum(), "quadrant_tokens": members.sum(1), "quadrant_clips": (members & clipped).sum(1)}


def quadrant_metrics(counts: dict[str, Tensor]) -> dict[str, float]:
    return {
        f"actor/{kind}/{quadrant}": float(count / counts[kind].sum())
        for kind in ("quadrant_tokens", "quadrant_clips")
        if counts[kind].any()
        for quadrant, count in zip(_QUADRANTS, counts[kind], strict=True)
    }


def advantage_metrics(batch: Batch, targets: Targets, config: Config) -> dict[str, float]:
    succeeded, sums, metrics = (
        batch.successes(config.task.reward_range),
        batch.sum_by_episode(targets.raw_advantages),
        {},
    )
    for outcome, episodes in {"success": succeeded, "failure": ~succeeded}.items():
        if episodes.any():
            mean = sums[episodes].double().sum() / batch.episode_action_counts[episodes].sum()
            metrics[f"advantage/{outcome}_mean"] = float(mean)
    if len(metrics) == 2 and metrics["advantage/success_mean"] > 0:
        metrics["advantage/asymmetry"] = abs(metrics["advantage/failure_mean"]) / metrics["advantage/success_mean"]
    if config.advantage.overlong_buffer_fraction:
        metrics["reward/overlong_penalty"] = float(overlong_penalties(batch, config).mean())
    return metrics


def critic_metrics(batch: Batch, episodes: Tensor, targets: Targets, config: Config) -> dict[str, float]:
    """Of the values before the update, on the episodes that the critic trains on."""
    lowest, highest = config.task.reward_range
    (start, end), rounding = config.value_support, 1e-5 * (highest - lowest)
    outcomes = ((batch.episode_rewards - lowest) / (highest - lowest)).clamp(0, 1).tolist()
    all_values, all_returns = batch.by_episode(targets.values), batch.by_episode(targets.returns)
    moments, gaps, squared_gaps, outside = np.zeros((2, 2)), np.zeros(_CALIBRATION_BINS), 0.0, 0
    for episode in episodes.nonzero()[:, 0].tolist():
        values, returns = all_values[episode].numpy(), all_returns[episode].numpy().astype(float)
        moments += [(series.sum(), np.square(series).sum()) for series in (returns - values, returns)]
        predictions = ((values - lowest) / (highest - lowest)).clip(0, 1)
        bins = np.minimum((predictions * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
        gaps += np.bincount(bins, predictions - outcomes[episode], _CALIBRATION_BINS)
        squared_gaps += float(np.square(predictions - outcomes[episode]).sum())
        outside += int(np.count_nonzero((returns < start - rounding) | (returns > end + rounding)))

    actions = int(batch.episode_action_counts[episodes].sum())
    unexplained, variance = moments[:, 1] / actions - (moments[:, 0] / actions) ** 2
    metrics = {
        # 1 for a perfect critic, 0 for a constant one, and 0 when the returns have no variance to explain.
        "critic/explained_variance": float(1 - unexplained / variance) if variance > 1e-10 else 0.0,
        "critic/brier_score": squared_gaps / actions,
        # The gap between mean forecast and mean outcome in equal bins of the forecast, weighted by the bins' sizes.
        "critic/calibration_error": float(np.abs(gaps).sum() / actions),
    }
    if config.value_bins:
        metrics |= {"critic/targets_outside_support": outside} | _spread_metrics(batch, targets.predicted_stds)
    return metrics


def _spread_metrics(batch: Batch, predicted: Tensor) -> dict[str, float]:
    """How well the critic foresees the spread of each prompt's rewards, where there are groups to tell."""
    metrics = {"critic/predicted_spread": float(predicted.mean())} if len(predicted) else {}
    if metrics and len(batch.groups.unique()) < len(batch.groups):
        both = torch.stack([predicted, group_spreads(batch.episode_rewards, batch.groups)]).double()
        metrics["critic/spread_error"] = float(both.diff(dim=0).abs().mean())
    return metrics
