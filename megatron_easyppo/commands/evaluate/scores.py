"""The results of one evaluation file: a line for each problem, and scores such as avg@k and pass@k."""

import math
from collections import Counter, defaultdict
from itertools import groupby
from statistics import NormalDist, fmean, pvariance
from typing import Any

from megatron_easyppo.data.prompts import Prompt, PromptFile
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.tasks.math.extraction import after_reasoning, final_answer
from megatron_easyppo.tasks.math.notation import normalised, spelling

_LONGEST_ANSWER = 500  # characters. A response with no recognisable answer votes with its end.
_Z = NormalDist().inv_cdf(0.975)


def problem_results(
    file: PromptFile, episodes: list[Episode], values: list[float | None] | None = None
) -> list[dict[str, Any]]:
    """Return each problem's responses and rewards. `values`, if given, has a critic's final value of each episode."""
    groups = (list(group) for _, group in groupby(episodes, lambda episode: episode.group))
    remaining = iter(values or ())
    return [
        {
            "prompt_id": prompt.id,
            "data_source": str(prompt.problem.data_source),
            "answer": prompt.problem.answer,
            "rewards": [None if episode.is_left_out else episode.reward for episode in group],
            "truncated": [episode.truncated for episode in group],
            "errors": [episode.error for episode in group],
            "responses": [episode.text for episode in group],
            "final_answers": [_final_answer(prompt, episode) for episode in group],
            **({"values": [next(remaining) for _ in group]} if values else {}),
        }
        for prompt, group in zip(file, groups, strict=True)
    ]


def _final_answer(prompt: Prompt, episode: Episode) -> str | None:
    """Return the episode's final answer, normalised so that equal answers are equal texts, or None."""
    if episode.truncated or episode.is_left_out:
        return None
    answer = final_answer(after_reasoning(prompt.problem.rendered_prompt, [episode.text]))
    return spelling(normalised(answer[-_LONGEST_ANSWER:])).casefold() or None


def summarise(results: list[dict[str, Any]], reward_range: list[float]) -> dict[str, Any]:
    """Compute avg@k, pass@k and the other scores. A failed episode, whose reward is None, counts in none of them."""
    lowest, highest = reward_range
    scored = [result for result in results if any(reward is not None for reward in result["rewards"])]

    def column(key: str) -> list[list[Any]]:
        pairs = (zip(result[key], result["rewards"], strict=True) for result in scored)
        return [[entry for entry, reward in problem if reward is not None] for problem in pairs]

    shares = [[(reward - lowest) / (highest - lowest) for reward in problem] for problem in column("rewards")]
    samples = len(results[0]["rewards"])
    summary: dict[str, Any] = {"problems": len(results)}
    if shares:
        summary[f"avg@{samples}"] = _mean_with_interval(list(map(fmean, shares)), samples)
        if samples > 1 and all(result.get("answer") is not None and "final_answers" in result for result in scored):
            summary[f"majority@{samples}"] = _mean_with_interval(
                list(map(majority_vote, column("final_answers"), shares)), 1
            )
        counts = sorted({samples, *(2**power for power in range(samples.bit_length()))})
        for k in counts[1:] if "values" in scored[0] else ():
            chosen = [best_of(k, values, own) for values, own in zip(column("values"), shares, strict=True)]
            summary[f"critic_best@{k}"] = _mean_with_interval(chosen, samples / k)
        for k in counts:
            # Where failures have left a problem fewer than k samples, it has only those tries.
            chances = [pass_at(min(k, len(own)), len(own), sum(share > 0.5 for share in own)) for own in shares]
            summary[f"pass@{k}"] = _mean_with_interval(chances, samples / k)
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


def best_of(k: int, values: list[float], shares: list[float]) -> float:
    """The mean reward of the sample with the highest value, over all sets of k samples."""
    k = min(k, len(values))
    ranked = sorted(range(len(values)), key=values.__getitem__)
    # The sample of a given rank is the highest in each set whose others all rank below it.
    return sum(
        shares[sample] * (math.comb(rank, k - 1) / math.comb(len(values), k)) for rank, sample in enumerate(ranked)
    )


def majority_vote(answers: list[str | None], shares: list[float]) -> float:
    """The mean reward of the samples with the most frequent answer, or with any of several that tie."""
    votes = Counter(filter(None, answers))
    most = max(votes.values(), default=0)
    return fmean(share for answer, share in zip(answers, shares, strict=True) if votes[answer] == most)  # type: ignore[index]


def _mean_with_interval(by_problem: list[float], trials_each: float) -> dict[str, Any]:
    """Return the mean and Wilson's 95% interval, with the effective sample size that the problems' variance implies.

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
