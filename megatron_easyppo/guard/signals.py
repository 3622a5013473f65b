"""The signs of a collapse. Each compares the latest steps with the run's own earlier ones, and so fits any task."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from megatron_easyppo.config import Config
from megatron_easyppo.guard.history import History, chance_gap, earlier_levels, standard_error

# A movement begins at the step since which the signal has been, on average, this share of its threshold from normal.
_ONSET = 1 / 3


@dataclass(frozen=True)
class Reading:
    steps: np.ndarray  # the steps since the signal was last at its best
    departures: np.ndarray  # each step's distance from the normal level, in units of the threshold
    finding: str
    window: int

    @property
    def severity(self) -> float:
        return float(self.departures[-self.window :].mean())

    def onset(self) -> int | None:
        """Page's estimate of a change point. None if the latest steps are normal."""
        excess = (self.departures - _ONSET)[::-1].cumsum()
        return int(self.steps[-1 - excess.argmax()]) if excess.max() > 0 else None


def reward(history: History, config: Config) -> Reading | None:
    (steps, rewards), window = history.series("reward/mean"), config.guard.window_steps
    if len(rewards) < 2 * window:
        return None
    levels, (lowest, highest) = earlier_levels(rewards, window), config.task.reward_range
    since, best, noise = levels.argmax(), levels.max(), chance_gap(rewards, window)
    threshold = max((best - min(lowest, rewards.min())) / 4, noise, (highest - lowest) / 50)
    normal = best - noise / 6  # the best of many noisy levels is biased upwards
    finding = f"reward fell from {best:.3g} to {rewards[-1]:.3g}"
    return Reading(steps[since:], (normal - rewards[since:]) / threshold, finding, window)


def truncation(history: History, config: Config) -> Reading | None:
    """Measure the rise in truncation. Responses grow in healthy runs too, so it counts only if reward has not risen."""
    (steps, shares), window = history.series("response/truncated_fraction"), config.guard.window_steps
    finished_steps, finished = history.series("reward/finished_mean")
    # Only finished responses count, because a reward that pays for running into the limit is no real gain.
    earned = np.zeros(len(steps))
    earned[np.isin(steps, finished_steps)] = finished[np.isin(finished_steps, steps)] - config.task.reward_range[0]
    if len(shares) < 2 * window or not (as_good := _no_gain_since(earned * (1 - shares), window)).any():
        return None
    levels = np.where(as_good, earlier_levels(shares, window), np.inf)
    since, least = levels.argmin(), levels.min()
    finding = f"truncation rose from {least:.0%} to {shares[-1]:.0%}"

    then, now = finished[finished_steps >= steps[since]][:window], finished[finished_steps >= steps[-window]]
    if len(now) and len(then):
        holds = now.mean() >= then.mean() - 4 * standard_error(finished, window)
        change = f"held ({then.mean():.3g} to {now.mean():.3g})" if holds else f"fell to {now.mean():.3g}"
        finding += f", while the reward of finished responses {change}"
    # Over two windows: lengths often overshoot for a few steps, until the critic has learnt what the limit costs.
    threshold = max(0.3, chance_gap(shares, window))
    return Reading(steps[since:], (shares[since:] - least) / threshold, finding, 2 * window)


def critic_gradient(history: History, config: Config) -> Reading | None:
    (steps, norms), window = history.series("critic/grad_norm"), config.guard.window_steps
    if len(norms) < 2 * window:
        return None
    usual, recent = float(np.median(norms[:-window])), slice(-min(4 * window, len(norms) - window), None)
    # On a task that is solved the norm nears 0, and any failed response would be a spike.
    scale = max(usual, min(config.critic.max_grad_norm, 1) / 4)
    finding = f"the critic's gradient norm spiked to {norms[-window:].max():.3g}, from a usual {usual:.3g}"
    return Reading(steps[recent], (norms[recent] - usual) / (7 * scale), finding, window)


def entropy(history: History, config: Config) -> Reading | None:
    """Measure the fall in entropy.

    Entropy falls in healthy runs too, so a fall counts only if the reward has not risen, the task is not solved, and
    the entropy was not already low.
    """
    (steps, entropies), window = history.series("actor/entropy"), config.guard.window_steps
    reward_steps, rewards = history.series("reward/mean")
    steps, in_entropies, in_rewards = np.intersect1d(steps, reward_steps, assume_unique=True, return_indices=True)
    entropies, rewards = entropies[in_entropies], rewards[in_rewards]
    if len(entropies) <= window or not (as_good := _no_gain_since(rewards, window)).any():
        return None
    levels, (lowest, highest) = earlier_levels(entropies, window), config.task.reward_range
    since = np.where(as_good, levels, -1).argmax()
    is_solved = rewards[-window:].mean() > highest - (highest - lowest) / 10
    if is_solved or levels[since] <= levels.max() / 4:
        return None
    finding = f"entropy fell from {levels[since]:.3g} to {entropies[-1]:.3g} with no gain in reward"
    departures = np.log(levels[since] / entropies[since:].clip(1e-6)) / math.log(5)
    return Reading(steps[since:], departures, finding, window)


def sampler_gap(history: History, config: Config) -> Reading | None:
    name = "rollout/fresh_logprob_gap" if config.rollout.max_staleness_steps else "rollout/logprob_gap"
    (steps, gaps), window = history.series(name), config.guard.window_steps
    if len(gaps) < 2 * window or config.run.replay:
        return None
    usual = float(np.median(gaps[:-window][: 4 * window]))
    finding = f"the gap between the sampler's log-probs and the trainer's grew from {usual:.2g} to {gaps[-1]:.2g}"
    return Reading(steps, (gaps - usual) / max(2 * usual, config.max_logprob_gap / 10), finding, window)


SIGNALS: dict[str, Callable[[History, Config], Reading | None]] = {
    signal.__name__: signal for signal in (critic_gradient, sampler_gap, entropy, truncation, reward)
}  # causes come before effects, so that of two signals with the same onset the likely cause is named first


def _no_gain_since(rewards: np.ndarray, window: int) -> np.ndarray:
    """For each earlier level, whether reward has stayed under two standard errors above it."""
    levels = earlier_levels(rewards, window)
    best_since = np.maximum.accumulate(np.append(levels, rewards[-window:].mean())[::-1])[:0:-1]
    return best_since - levels <= 2 * standard_error(rewards, window) + 1e-9
