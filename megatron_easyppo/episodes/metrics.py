"""The metrics of a set of episodes."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from megatron_easyppo.episodes.episode import Episode


def training_metrics(episodes: list[Episode]) -> dict[str, float]:
    return {
        "reward/errors": sum(episode.error is not None for episode in episodes),
        "response/truncated_fraction": fmean(episode.truncated for episode in episodes),
        "response/mean_tokens": fmean(episode.action_count for episode in episodes),
        **_coverage(episodes),
        **_extension(episodes),
        **_reward_metrics([episode for episode in episodes if not episode.is_left_out]),
    }


def evaluation_metrics(name: str, episodes: list[Episode]) -> dict[str, float]:
    metrics = training_metrics(episodes)
    names = {"reward": "reward/mean", "errors": "reward/errors", "truncated_fraction": "response/truncated_fraction"}
    return {f"eval/{name}/{own}": metrics[general] for own, general in names.items() if general in metrics}


def staleness_metrics(episodes: list[Episode], loaded_versions: Sequence[int]) -> dict[str, float]:
    """Over actions: how many updates the actor has had since the weights that chose each."""
    if not (segments := [segment.weight_versions for episode in episodes for segment in episode.segments]):
        return {}
    counts = sum(np.bincount(np.searchsorted(loaded_versions, own), minlength=len(loaded_versions)) for own in segments)
    by_age = np.flip(counts)
    return {
        "rollout/mean_staleness": float(np.average(np.arange(len(by_age)), weights=by_age)),
        "rollout/max_staleness": int(by_age.nonzero()[0].max()),
        "rollout/mixed_weights_fraction": fmean(map(_has_mixed_weights, episodes)),
    }


def _has_mixed_weights(episode: Episode) -> bool:
    return len({version for segment in episode.segments for version in segment.weight_versions[[0, -1]]}) > 1


def _coverage(episodes: list[Episode]) -> dict[str, float]:
    lengths, calls = [episode.action_count for episode in episodes], [c for episode in episodes for c in episode.calls]
    return {
        "response/mean_turns": fmean(episode.turns for episode in episodes),
        "response/max_turns": max(episode.turns for episode in episodes),
        "response/mean_segments": fmean(len(episode.segments) for episode in episodes),
        "response/std_tokens": float(np.std(lengths)),
        "response/max_tokens": max(lengths),
        "response/distinct_fraction": len({episode.text for episode in episodes}) / len(episodes),
    } | ({"response/distinct_calls_fraction": len(set(calls)) / len(calls)} if calls else {})


def _extension(episodes: list[Episode]) -> dict[str, float]:
    """The share of the calls to the model that extended a segment, where any episode has more than one call."""
    if max(episode.turns for episode in episodes) < 2:
        return {}
    openings = sum(episode.trajectory_count for episode in episodes)
    return {"response/extending_calls_fraction": 1 - openings / sum(episode.turns for episode in episodes)}


def _reward_metrics(scored: list[Episode]) -> dict[str, float]:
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
