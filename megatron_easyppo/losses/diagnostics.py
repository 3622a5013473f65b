"""The metrics that the methods' papers argue from. None of them reaches a gradient."""

import numpy as np
import torch
from torch import Tensor

from megatron_easyppo.batch import Batch
from megatron_easyppo.config import Config
from megatron_easyppo.losses.advantages import Targets, group_stds, overlong_penalties

# The advantage's sign, and the way that the ratio has moved from 1.
_QUADRANTS = ("positive_up", "positive_down", "negative_up", "negative_down")
# A smaller log-ratio is only rounding, which depends on the layout.
_LEAST_MOVE = 1e-4
_CALIBRATION_BINS = 10
_POSITIONS = np.arange(0, 101, 10)  # in per cent of a response


def count_quadrants(log_ratios: Tensor, advantages: Tensor, clipped: Tensor) -> dict[str, Tensor]:
    """Count the actions, and the clipped ones, by the sign of the advantage and the direction of the ratio's move.

    The counts add up over segments. An action with no advantage, or whose ratio has not moved, is in no quadrant.
    """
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
    succeeded = batch.successes(config.task.reward_range)
    sums = batch.sum_by_episode(targets.raw_advantages)
    metrics = {}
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
    """The quality of the critic's values before the update, on the episodes that the critic trains on."""
    lowest, highest = config.task.reward_range
    start, end = config.value_support
    rounding = 1e-5 * (highest - lowest)
    outcomes = ((batch.episode_rewards - lowest) / (highest - lowest)).clamp(0, 1).tolist()
    all_values = batch.by_episode(targets.values)
    all_returns = batch.by_episode(targets.returns)
    moments = np.zeros((2, 2))  # the sum and the sum of squares, of the errors and of the returns
    gaps = np.zeros(_CALIBRATION_BINS)
    squared_gaps = 0.0
    outside = 0
    for episode in batch.held(episodes).tolist():
        values = all_values[episode].numpy()
        returns = all_returns[episode].numpy().astype(float)
        moments += [(series.sum(), np.square(series).sum()) for series in (returns - values, returns)]
        predictions = ((values - lowest) / (highest - lowest)).clip(0, 1)
        bins = np.minimum((predictions * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
        gaps += np.bincount(bins, predictions - outcomes[episode], _CALIBRATION_BINS)
        squared_gaps += float(np.square(predictions - outcomes[episode]).sum())
        outside += int(np.count_nonzero((returns < start - rounding) | (returns > end + rounding)))

    sums = batch.total(torch.tensor([*moments.ravel(), *gaps, squared_gaps, outside], dtype=torch.float64)).numpy()
    moments, gaps, squared_gaps, outside = sums[:4].reshape(2, 2), sums[4:-2], float(sums[-2]), int(sums[-1])
    actions = int(batch.episode_action_counts[episodes].sum())
    unexplained, variance = moments[:, 1] / actions - (moments[:, 0] / actions) ** 2
    metrics = {
        # 1 for a perfect critic, 0 for a constant one, and 0 when the returns have no variance to explain.
        "critic/explained_variance": float(1 - unexplained / variance) if variance > 1e-10 else 0.0,
        "critic/brier_score": squared_gaps / actions,
        # The gap between mean prediction and mean outcome in equal bins of the prediction, weighted by their sizes.
        "critic/calibration_error": float(np.abs(gaps).sum() / actions),
    }
    metrics |= _outcome_errors(batch, episodes, targets)
    if config.value_bins:
        metrics |= {"critic/targets_outside_support": outside} | _predicted_std_metrics(batch, targets.predicted_stds)
    return metrics


def _outcome_errors(batch: Batch, episodes: Tensor, targets: Targets) -> dict[str, float]:
    """The mean squared error with which an episode's reward is predicted at each point of its response.

    The critic's prediction is its value plus the rewards so far. It is set against the mean reward of the group's
    other episodes, which is what a method without a critic knows, and against that of the batch.
    """
    outcomes = batch.episode_rewards.double()
    values, rewards = batch.by_episode(targets.values), batch.by_episode(batch.rewards)
    errors = np.zeros(len(_POSITIONS))
    for episode in batch.held(episodes).tolist():
        value, reward = values[episode].numpy(), rewards[episode].numpy().astype(float)
        if timeline := batch.timelines.get(episode):
            in_time = timeline.turn_numbers.repeat(timeline.turn_lengths).argsort(kind="stable")
            value, reward = value[in_time], reward[in_time]
        places = _POSITIONS * (len(value) - 1) // 100
        errors += np.square(value[places] + (reward.cumsum() - reward)[places] - float(outcomes[episode]))
    means = batch.total(torch.from_numpy(errors)) / episodes.sum()
    found = {f"at_{position:03}": float(error) for position, error in zip(_POSITIONS, means, strict=True)}
    found["batch_mean"] = float(outcomes[episodes].var(correction=0))
    if (has_others := episodes & (batch.group_sizes > 1)).any():
        others = (batch.groups.bincount(outcomes)[batch.groups] - outcomes) / (batch.group_sizes - 1)
        found["group_mean"] = float((others - outcomes)[has_others].square().mean())
    return {f"critic/outcome_error/{name}": error for name, error in found.items()}


def _predicted_std_metrics(batch: Batch, predicted: Tensor) -> dict[str, float]:
    """How well the critic predicts the standard deviation of each prompt's rewards, where a group can measure it."""
    if not len(predicted):
        return {}
    metrics = {"critic/predicted_spread": float(predicted.mean())}
    if (measurable := batch.group_sizes > 1).any():
        errors = predicted.double() - group_stds(batch.episode_rewards, batch.groups)
        metrics["critic/spread_error"] = float(errors[measurable].abs().mean())
    return metrics
