"""A batch that is divided among teams of ranks trains towards what the whole batch would."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.batches import from_all_teams, share_of, to_batch, uneven_responses
from support.ranks import config_from, layout, on_ranks

from megatron_easyppo.batch import Timeline, split_into_mini_batches
from megatron_easyppo.episodes.dealing import Dealer
from megatron_easyppo.episodes.episode import Episode, Segment
from megatron_easyppo.episodes.rows import EpisodeRow
from megatron_easyppo.losses.advantages import compute_targets
from megatron_easyppo.losses.diagnostics import advantage_metrics, critic_metrics
from megatron_easyppo.team import join_team, teams_of

# Its result depends on the order of the whole batch's actions and trajectories.
OWN_ESTIMATOR = """
def estimate(rewards, values, trajectory_rewards, trajectory_lengths):
    return (rewards - values + trajectory_rewards).cumsum(0) / trajectory_lengths.repeat_interleave(trajectory_lengths)
"""


@pytest.mark.parametrize(
    ("ranks", "settings", "teams"),
    [
        (4, layout(tensor=2, pipeline=2), [[0, 1, 2, 3]]),
        (4, layout(data=4), [[0], [1], [2], [3]]),
        (8, layout(pipeline=2, context=2, data=2), [[0, 1, 4, 5], [2, 3, 6, 7]]),
        (4, layout(data=4, expert=2), [[0], [1], [2], [3]]),
        (8, layout(tensor=2, data=4) | {"critic.parallel.pipeline": 2}, [[0, 1, 4, 5], [2, 3, 6, 7]]),
        (6, layout(tensor=2, data=3) | {"critic.parallel.pipeline": 2}, [[0, 1, 2, 3, 4, 5]]),
    ],
)
def test_a_team_is_made_of_whole_replicas_of_both_models(ranks, settings, teams):
    assert teams_of(config_from(settings), ranks) == teams


def targets_and_metrics(world, configs):
    timeline = Timeline(np.array([3, 4]), np.array([1, 0]), np.array([True, True]))
    whole = replace(to_batch(uneven_responses()), timelines={6: timeline})
    values, penalties, drift = torch.randn(3, len(whole.rewards), generator=torch.Generator().manual_seed(0)) / 4
    share = share_of(whole, join_team(configs[0], dist.group.WORLD, world.device))
    assert world.on_all(lambda: len(share.held_episodes)) == [3, 5, 0]

    def compute(batch, config):
        own = whole.for_each_action(torch.isin(torch.arange(8), batch.held_episodes))
        given = values[own] if config.critic.loss else None
        targets = compute_targets(batch, given, config, penalties[own], drift[own].exp(), torch.linspace(0.1, 0.8, 8))
        metrics = advantage_metrics(batch, targets, config)
        names = ["advantages"]
        if config.critic.loss:
            metrics |= critic_metrics(batch, batch.episode_mask(without_truncated=True), targets, config)
            names += ["returns", "critic_weights"]
        return {name: from_all_teams(batch, getattr(targets, name)) for name in names}, metrics

    for config in configs:
        (found, found_metrics), (expected, expected_metrics) = compute(share, config), compute(whole, config)
        torch.testing.assert_close(found, expected)
        assert found_metrics == pytest.approx(expected_metrics, rel=1e-6)


def test_every_method_has_the_targets_and_metrics_of_the_whole_batch(tmp_path):
    (tmp_path / "own.py").write_text(OWN_ESTIMATOR)
    methods = [{"overlay": name} for name in ("easyppo", "vapo", "impala", "grpo", "dapo", "easyppo_hl_gauss")]
    methods += [{"advantage.estimator": f"{tmp_path}/own.py:estimate", "advantage.gamma": 0.9}]
    on_ranks(3, targets_and_metrics, [config_from(layout(data=3) | method) for method in methods])


def random_rows(count, prompt_tokens=0):
    segment = Segment(np.arange(2), np.array([False, True]), np.zeros(1), np.zeros(1), np.zeros(1, int))
    row = EpisodeRow.of(Episode("", 0, [segment], False, ""))
    lengths = np.random.default_rng(0).lognormal(7.5, 0.8, count).clip(max=8192).astype(int).tolist()
    return [
        replace(row, number=n, group=n // 16, segment_lengths=[prompt_tokens + length], truncated=length == 8192)
        for n, length in enumerate(lengths)
    ]


def test_the_teams_are_balanced_in_every_mini_batch_of_both_models():
    config, rows = config_from({"actor.mini_batches": 2, "critic.mini_batches": 4}), random_rows(2048)
    teams = Dealer(config, 64, pair_cost=0).deal(rows)
    lengths = np.array([row.segment_lengths[0] for row in rows])
    groups, truncated = torch.arange(2048) // 16, torch.tensor([row.truncated for row in rows])
    for selected, count in [(~truncated, 2), (torch.ones_like(truncated), 4)]:
        for mini_batch in split_into_mini_batches(groups, selected, count, False):
            loads = np.bincount(teams, lengths * mini_batch.numpy())
            assert loads.max() < 1.1 * loads.mean()


def test_an_episode_that_was_dealt_early_keeps_its_team():
    dealer, rows = Dealer(config_from({}), 8, pair_cost=0), random_rows(256)
    early = np.concatenate([dealer.deal_early(rows[start : start + 50]) for start in (0, 50)])
    teams = dealer.deal(rows)
    loads = np.bincount(teams, [row.segment_lengths[0] for row in rows])
    assert (teams[:100] == early).all() and loads.max() < 1.1 * loads.mean()


def test_responses_to_a_long_prompt_go_together_where_the_prompt_is_computed_once():
    rows = [replace(row, prompt_tokens=4000) for row in random_rows(256, prompt_tokens=4000)]
    config = config_from({"model.micro_batch_tokens": 2**15})
    together = Dealer(config, 4, pair_cost=0, shares_prompts=True).deal(rows)
    apart = Dealer(config, 4, pair_cost=0, shares_prompts=False).deal(rows)
    assert (together[1:] == together[:-1]).mean() > 0.7
    assert (apart[1:] == apart[:-1]).mean() < 0.4
