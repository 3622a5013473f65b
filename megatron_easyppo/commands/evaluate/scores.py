"""An evaluation file's episodes as the figures that papers report, and as a line for each problem."""

import math
from collections import defaultdict
from itertools import groupby
from statistics import NormalDist, fmean, pvariance
from typing import Any

from megatron_easyppo.data.prompts import PromptFile
from megatron_easyppo.episodes.episode import Episode

_Z = NormalDist().inv_cdf(0.975)


def problem_results(file: PromptFile, episodes: list[Episode]) -> list[dict[str, Any]]:
    groups = (list(group) for _, group in groupby(episodes, lambda episode: episode.group))
    return [
        {
            "prompt_id": prompt.id,
            "data_source": str(prompt.problem.data_source),
            "answer": prompt.problem.answer,
            "rewards": [None if episode.is_left_out else episode.reward for episode in group],
            "truncated": [episode.truncated for episode in group],
            "errors": [episode.error for episode in group],
            "responses": [episode.text for episode in group],
        }
        for prompt, group in zip(file, groups, strict=True)
    ]


def summarise(results: list[dict[str, Any]], reward_range: list[float]) -> dict[str, Any]:
    """A reward of None, from an episode that failed, is in no figure."""
    lowest, highest = reward_range
    rewards = ([reward for reward in result["rewards"] if reward is not None] for result in results)
    shares = [[(reward - lowest) / (highest - lowest) for reward in problem] for problem in rewards if problem]
    samples = len(results[0]["rewards"])
    summary: dict[str, Any] = {"problems": len(results)}
    if shares:
        summary[f"avg@{samples}"] = _estimate(list(map(fmean, shares)), samples)
        for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
            # Where failures have left a problem fewer than k samples, it has only those tries.
            chances = [pass_at(min(k, len(own)), len(own), sum(share > 0.5 for share in own)) for own in shares]
            summary[f"pass@{k}"] = _estimate(chances, samples / k)
    summary["truncated_fraction"] = fmean(cut for result in results for cut in result["truncated"])
    summary["errors"] = sum(error is not None for result in results for error in result["errors"])

    sources = defaultdict(list)
    for result in results:
        sources[result["data_source"]].append(result)
    if len(sources) > 1:
        summary["by_source"] = {name: summarise(own, reward_range) for name, own in sorted(sources.items())}
    return summary


def pass_at(k: int, samples: int, successes: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a success (Chen et al., 2021)."""
    return 1 - math.comb(samples - successes, k) / math.comb(samples, k)


def _estimate(by_problem: list[float], trials_each: float) -> dict[str, Any]:
    """Wilson's 95% interval, for as many coin flips as would have the variance that the problems show.

    Samples of one problem are not independent, and a normal interval would have no width at a score of 0.
    """
    low, high = min(0, *by_problem), max(1, *by_problem)  # a user's reward may leave its range
    values = [(value - low) / (high - low) for value in by_problem]
    mean, variance = fmean(values), pvariance(values)
    flips = len(values) * (min(trials_each, mean * (1 - mean) / variance) if variance else 1)
    centre = (flips * mean + _Z**2 / 2) / (flips + _Z**2)
    margin = _Z * math.sqrt(flips * mean * (1 - mean) + _Z**2 / 4) / (flips + _Z**2)
    ends = (max(0.0, min(mean, centre - margin)), min(1.0, max(mean, centre + margin)))
    return {"mean": fmean(by_problem), "interval": [low + end * (high - low) for end in ends]}
