"""The pure maths against plain float64 loops and the paper's own numbers."""

import random

import pytest
import torch
from support import formulas
from support.batches import make_response, to_batch, uneven_responses
from support.ranks import config_from

from megatron_easyppo.losses.advantages import Targets, compute_targets, group_stds, noise_weights, whiten
from megatron_easyppo.losses.critic import clipped_value_loss
from megatron_easyppo.losses.diagnostics import critic_metrics
from megatron_easyppo.losses.estimators import gae
from megatron_easyppo.losses.policy import kl_estimate, ppo_loss


def normal(*shape, seed):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def assert_same_value_and_gradient(vectorised, looped, inputs):
    torch.testing.assert_close(vectorised, looped)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), inputs)[0] for loss in (vectorised, looped)))


@pytest.mark.parametrize(("gamma", "lambda_"), [(1, 1), (0.99, 0.95), (0.5, 0), (0, 1)])
def test_gae_matches_the_recursion(gamma, lambda_):
    lengths = [*range(1, 18), 1000]
    rewards, values = normal(2, sum(lengths), seed=0)
    episodes = zip(rewards.split(lengths), values.split(lengths), strict=True)
    expected = [a for reward, value in episodes for a in formulas.gae(reward.tolist(), value.tolist(), gamma, lambda_)]
    assert gae(rewards, values, lengths, gamma, lambda_).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("poison", [1e30, torch.nan])
def test_an_episode_never_reads_its_neighbours(poison):
    rewards, values = normal(2, 12, seed=1)
    clean = gae(rewards, values, [4, 3, 5], 0.9, 0.8)
    for tensor in (rewards, values):
        tensor[:4] = tensor[7:] = poison
    assert torch.equal(gae(rewards, values, [4, 3, 5], 0.9, 0.8)[4:7], clean[4:7])


@pytest.mark.parametrize("shape", [[[2, 1, 9, 5]], [[2, 3, 1, 2, 4, 1]], [[2, 6, 7]], [[2, 2], [5, 4, 3]]])
def test_observations_and_segment_edges_are_not_time_steps(shape):
    config = config_from({"advantage.gamma": 0.9, "advantage.lambda": 0.8, "advantage.whiten": False})
    values = normal(6, seed=2).float()
    batch = to_batch([make_response(random.Random(0), 0, 1.0, False, *shape)])
    expected = formulas.gae([0, 0, 0, 0, 0, 1], values.tolist(), 0.9, 0.8)
    assert compute_targets(batch, values, config).advantages.tolist() == pytest.approx(expected, abs=1e-6)


def test_whitening_ignores_what_is_not_counted():
    advantages = torch.tensor([1.0, torch.nan, 3.0, 1e30, 5.0])
    counted = torch.tensor([True, False, True, False, True])
    assert whiten(advantages, counted)[counted].tolist() == pytest.approx([-1, 0, 1])
    assert whiten(torch.tensor([4.0]), torch.tensor([True])).tolist() == [0]


def test_truncated_responses_count_in_whitening_unless_both_models_drop_them():
    batch = to_batch(uneven_responses())
    values, finished = normal(len(batch.rewards), seed=3).float(), batch.for_each_action(~batch.truncated)
    actor_only = compute_targets(batch, values, config_from({})).advantages
    joint = compute_targets(batch, values, config_from({"critic.filter_truncated": True})).advantages
    assert abs(actor_only.mean()) < 1e-6 < 1e-2 < abs(actor_only[finished].mean())
    assert abs(joint[finished].mean()) < 1e-6


def test_noise_weights_of_groups_with_0_1_and_8_successes_in_16():
    rewards = torch.tensor([1.0 if sample < successes else -1.0 for successes in (0, 1, 8) for sample in range(16)])
    groups = torch.arange(3).repeat_interleave(16)
    weights = noise_weights(group_stds(rewards, groups), groups, std_floor=0.25)
    expected = torch.tensor([1.698372, 0.877035, 0.424593]).repeat_interleave(16)
    torch.testing.assert_close(weights, expected)


def test_a_fully_filtered_batch_has_finite_targets():
    batch = to_batch([make_response(random.Random(0), 0, 1.0, True, [2, 3])] * 2)
    targets = compute_targets(batch, torch.zeros(6), config_from({"critic.filter_truncated": True}))
    assert all(tensor.isfinite().all() for tensor in vars(targets).values())


@pytest.mark.parametrize("dual_clip", [3.0, None])
def test_ppo_loss_in_every_quadrant(dual_clip):
    logprobs, old, advantages = normal(3, 400, seed=4)
    logprobs = logprobs.clone().requires_grad_()
    terms = zip((logprobs - old).exp(), advantages, strict=True)
    looped = torch.stack([-formulas.ppo_objective(r, a, 0.2, 0.28, dual_clip) for r, a in terms])
    assert_same_value_and_gradient(ppo_loss(logprobs, old, advantages, 0.2, 0.28, dual_clip), looped, logprobs)


@pytest.mark.parametrize("clip", [0.2, None])
def test_value_loss(clip):
    values, old, returns = normal(3, 400, seed=5) * 0.3
    values = values.clone().requires_grad_()
    looped = torch.stack([formulas.value_error(*terms, clip) for terms in zip(values, old, returns, strict=True)])
    assert_same_value_and_gradient(clipped_value_loss(values, old, returns, clip), looped, values)


def test_the_kl_estimate_averages_to_the_divergence_and_is_bounded():
    policy, base = (normal(2, 50, seed=6) * 0.3).log_softmax(-1)
    torch.testing.assert_close((policy.exp() * kl_estimate(policy, base)).sum(), (policy.exp() * (policy - base)).sum())
    assert kl_estimate(torch.tensor([-1000.0, 0.0]), torch.tensor([0.0, -1000.0])).tolist() == [10, 10]


def judged(values, returns):
    """Episodes of one action each."""
    batch = to_batch([make_response(random.Random(0), 0, reward, False, [1, 1]) for reward in returns.tolist()])
    return critic_metrics(batch, batch.episode_mask(), Targets(None, None, values, returns, None), config_from({}))


def test_explained_variance():
    returns = torch.tensor([0.0, 1.0, 2.0, 3.0])
    pairs = [(returns + 5, returns), (returns / 2, returns), (returns, torch.ones(4))]
    assert [judged(*pair)["critic/explained_variance"] for pair in pairs] == pytest.approx([1, 0.75, 0])


def test_calibration_error_weighs_each_bins_gap_by_its_size():
    predictions, outcomes = torch.tensor([0.01, 0.09, 0.52, 0.56, 0.54, 1.0]), torch.tensor([0.0, 1, 0, 0, 1, 1])
    error = judged(predictions, outcomes)["critic/calibration_error"]
    assert error == pytest.approx(2 / 6 * 0.45 + 3 / 6 * (0.54 - 1 / 3))
