"""The metrics of a set of episodes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from megatron_easyppo.episodes.rows import EpisodeRow


def training_metrics(episodes: list[EpisodeRow]) -> dict[str, float]:
    return {
        "reward/errors": sum(episode.error is not None for episode in episodes),
        "response/truncated_fraction": fmean(episode.truncated for episode in episodes),
        "response/mean_tokens": fmean(episode.action_count for episode in episodes),
        **_size_and_diversity(episodes),
        **_extending_calls(episodes),
        **_reward_metrics([episode for episode in episodes if not episode.is_left_out]),
        **{
            f"source/{source}/{name}": value
            for source, own in _by_source(episodes).items()
            for name, value in (_outcomes(own) | {"prompt_fraction": len(own) / len(episodes)}).items()
        },
    }


def evaluation_metrics(name: str, episodes: list[EpisodeRow], reward_range: list[float]) -> dict[str, float]:
    parts = {name: episodes} | {f"{name}/{source}": own for source, own in _by_source(episodes).items()}
    return {
        f"eval/{part}/{figure}": value
        for part, own in parts.items()
        for figure, value in (_outcomes(own) | _standard_error(own, reward_range)).items()
    }


def _by_source(episodes: list[EpisodeRow]) -> dict[str, list[EpisodeRow]]:
    found = defaultdict(list)
    for episode in episodes:
        if episode.source:
            found[episode.source].append(episode)
    return found


def _outcomes(episodes: list[EpisodeRow]) -> dict[str, float]:
    rewards = [episode.reward for episode in episodes if not episode.is_left_out]
    return {
        **({"reward": fmean(rewards)} if rewards else {}),
        "errors": sum(episode.error is not None for episode in episodes),
        "truncated_fraction": fmean(episode.truncated for episode in episodes),
        "mean_tokens": fmean(episode.action_count for episode in episodes),
    }


def _standard_error(episodes: list[EpisodeRow], reward_range: list[float]) -> dict[str, float]:
    """The standard error of the mean reward, if these same problems were sampled again.

    With one sample of each problem, it is an upper bound.
    """
    groups = defaultdict(list)
    for episode in episodes:
        if not episode.is_left_out:
            groups[episode.group].append(episode.reward)
    if not (rewards := [reward for own in groups.values() for reward in own]):
        return {}
    variances = [np.var(own, ddof=1) for own in groups.values() if len(own) > 1] or [np.var(rewards)]
    # A few equal rewards do not show that there is no noise, so one more of the greatest variance is imagined.
    imagined = (reward_range[1] - reward_range[0]) ** 2 / 4 / len(rewards)
    return {"standard_error": math.sqrt((fmean(variances) + imagined) / len(rewards))}


def staleness_metrics(episodes: list[EpisodeRow], loaded_versions: Sequence[int]) -> dict[str, float]:
    """Statistics over all actions of how many updates the actor has had since the weights that sampled each."""
    if not (pairs := [pair for episode in episodes for pair in episode.actions_by_version.items()]):
        return {}
    versions, counts = np.transpose(pairs)
    by_age = np.flip(np.bincount(np.searchsorted(loaded_versions, versions), counts, len(loaded_versions)))
    return {
        "rollout/mean_staleness": float(np.average(np.arange(len(by_age)), weights=by_age)),
        "rollout/max_staleness": int(by_age.nonzero()[0].max()),
        "rollout/mixed_weights_fraction": fmean(len(episode.actions_by_version) > 1 for episode in episodes),
    }


def _size_and_diversity(episodes: list[EpisodeRow]) -> dict[str, float]:
    lengths = [episode.action_count for episode in episodes]
    calls = [call for episode in episodes for call in episode.call_hashes]
    return {
        "response/mean_turns": fmean(episode.turns for episode in episodes),
        "response/max_turns": max(episode.turns for episode in episodes),
        "response/mean_segments": fmean(len(episode.segment_lengths) for episode in episodes),
        "response/std_tokens": float(np.std(lengths)),
        "response/max_tokens": max(lengths),
        "response/distinct_fraction": len({episode.text_hash for episode in episodes}) / len(episodes),
    } | ({"response/distinct_calls_fraction": len(set(calls)) / len(calls)} if calls else {})


def _extending_calls(episodes: list[EpisodeRow]) -> dict[str, float]:
    """The share of the calls to the model that extended a segment, where any episode has more than one call."""
    if max(episode.turns for episode in episodes) < 2:
        return {}
    openings = sum(episode.trajectory_count for episode in episodes)
    return {"response/extending_calls_fraction": 1 - openings / sum(episode.turns for episode in episodes)}


def _reward_metrics(scored: list[EpisodeRow]) -> dict[str, float]:
    if not (rewards := [episode.reward for episode in scored]):
        return {}
    metrics = {"reward/mean": fmean(rewards), "reward/min": min(rewards), "reward/max": max(rewards)}
    if finished := [episode.reward for episode in scored if not episode.truncated]:
        metrics["reward/finished_mean"] = fmean(finished)
    extras = defaultdict(list)
    for episode in scored:
        for name, value in episode.extras.items():
            extras[name].append(value)
    return metrics | {f"reward/extra/{name}": fmean(values) for name, values in extras.items()}
