"""avg@k, pass@k and their intervals, against counting and simulation."""

from itertools import combinations
from statistics import fmean

import numpy as np
import pytest

from megatron_easyppo.commands.evaluate.scores import summarise


def summary(rewards, reward_range=(0, 1), sources="a"):
    results = [
        {"rewards": list(row), "truncated": [False] * len(row), "errors": [], "data_source": sources[n % len(sources)]}
        for n, row in enumerate(rewards)
    ]
    return summarise(results, reward_range)


def test_pass_at_k_is_the_share_of_subsets_with_a_success():
    rewards = [[1 if sample < count else -1 for sample in range(6)] for count in (0, 1, 2, 6)]
    scores = summary(rewards, (-1, 1), sources="ab")
    for k in (1, 2, 4, 6):
        assert scores[f"pass@{k}"]["mean"] == pytest.approx(
            fmean(1 in s for row in rewards for s in combinations(row, k))
        )
    assert scores["avg@6"]["mean"] == pytest.approx(9 / 24)
    assert [part["avg@6"]["mean"] for part in scores["by_source"].values()] == pytest.approx([2 / 12, 7 / 12])


@pytest.mark.parametrize(("right", "problems", "interval"), [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611))])
def test_with_one_sample_the_interval_is_wilsons(right, problems, interval):
    """The figures are from Newcombe (1998)."""
    assert summary([[n < right] for n in range(problems)])["avg@1"]["interval"] == pytest.approx(interval, abs=1e-4)


@pytest.mark.parametrize(("a", "b"), [(0.3, 0.3), (0.3, 2), (20, 20)])
def test_the_interval_covers_the_true_score(a, b):
    random = np.random.default_rng(0)
    trials = [(random.random((30, 16)) < random.beta(a, b, (30, 1))).tolist() for _ in range(400)]
    intervals = [summary(rewards)["avg@16"]["interval"] for rewards in trials]
    assert 0.92 <= fmean(low <= a / (a + b) <= high for low, high in intervals) <= 0.98


def test_a_reward_outside_its_range_stays_inside_its_interval():
    estimate = summary([[3], [5], [-1]])["avg@1"]
    assert estimate["interval"][0] < estimate["mean"] == pytest.approx(7 / 3) and estimate["interval"][1] > 7 / 3


def test_the_critics_choice_and_the_majority_vote_are_those_of_counting():
    random = np.random.default_rng(0)
    answers = [["4", "5", "5", None, None, None], ["1", "1", "2", "2", "3", "1"], ["7", "8", None, None, "8", "7"]]
    results = [
        {"answer": right, "final_answers": own, "rewards": [float(given == right) for given in own]}
        | {"values": random.random(6).tolist(), "truncated": [False] * 6, "errors": [], "data_source": "a"}
        for right, own in zip("417", answers, strict=True)
    ]
    scores = summarise(results, (0, 1))
    assert scores["majority@6"]["mean"] == pytest.approx((0 + 1 + 0.5) / 3)
    for k in (2, 4, 6):
        subsets = [own for r in results for own in combinations(zip(r["values"], r["rewards"], strict=True), k)]
        mean, (low, high) = scores[f"critic_best@{k}"].values()
        assert mean == pytest.approx(fmean(max(subset)[1] for subset in subsets)) and low <= mean <= high
