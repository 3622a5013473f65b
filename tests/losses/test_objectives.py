"""Every loss and estimator against a float64 loop, in value and gradient, on seeded random batches."""

import math
import random
from dataclasses import replace
from itertools import product
from statistics import fmean

import pytest
import torch
from support import formulas
from support.batches import make_response, survivors, to_batch
from support.ranks import OVERLAYS, config_from

from megatron_easyppo.losses.advantages import compute_targets
from megatron_easyppo.losses.critic import CRITIC_LOSSES, expected_values
from megatron_easyppo.losses.diagnostics import advantage_metrics, critic_metrics, quadrant_metrics
from megatron_easyppo.losses.estimators import ESTIMATORS
from megatron_easyppo.losses.objectives import PolicyTargets, add_up, critic_objective, policy_objective
from megatron_easyppo.losses.policy import POLICY_LOSSES

LIMIT = 40
COMMON = {"rollout.max_response_tokens": LIMIT, "task.reward_range": [-1, 2]}
EXACT = {"atol": 1e-9, "rtol": 1e-9}


def random_rows(rng, paid_early=False):
    """Always with a one-token response, gaps in a mask, two segments, the length limit and a group of equal rewards."""
    shapes = [[[2, 1]], [[1, 3, 2, 1, 4, 2, 1]], [[2, 3], [1, 2]], [[1, LIMIT]]]
    shapes += [[[1, rng.randint(1, LIMIT)]] for _ in range(8)]
    rng.shuffle(shapes)
    rows = []
    for index, shape in enumerate(shapes):
        reward = 0.7 if index < 3 else rng.choice([-1, 2, rng.uniform(-2, 3)])
        response = make_response(rng, index // 3, reward, index % 4 == 3, *shape)
        response.turn_rewards = {rng.randrange(response.actions): rng.gauss(0, 1)} if paid_early else {}
        old, drift = [-rng.expovariate(1) for _ in range(response.actions)], rng.choice([0.01, 1])
        response.sampler_logprobs = [min(0, logprob + rng.gauss(0, drift)) for logprob in old]
        reference, values = ([x + rng.gauss(0, 0.7) for x in start] for start in (old, [0.5] * len(old)))
        rows.append(formulas.Row(response, old, reference, values))
    return rows


def flat(rows, field):
    return torch.tensor([number for row in rows for number in getattr(row, field)], dtype=torch.float64)


def batch_of(rows):
    return to_batch([row.response for row in rows], torch.float64)


def total(objective, batch, selected, outputs):
    segments = batch.segments(selected)
    return [objective(outputs[batch.segment_spans[segment]], segment) for segment in segments]


def assert_same(terms, expected, outputs):
    loss = sum(term["loss"] for term in terms)
    torch.testing.assert_close(loss, expected, **EXACT)
    torch.testing.assert_close(*(torch.autograd.grad(value, outputs)[0] for value in (loss, expected)), **EXACT)


def chosen(items, selected):
    return [item for item, is_in in zip(items, selected, strict=True) if is_in]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_estimators(estimator):
    for rng in map(random.Random, range(30)):
        settings = {
            "advantage.estimator": estimator,
            "advantage.vapo_alpha": rng.choice([0.05, 0.3]),
            "advantage.overlong_buffer_fraction": rng.choice([0, 0.2, 1]),
            "advantage.overlong_penalty": rng.uniform(0.5, 2),
            "actor.kl_in_reward": rng.random() < 0.5,
            "actor.kl_coef": 0.1,
            "actor.filter_truncated": rng.random() < 0.5,
        }
        if has_critic := estimator in ("gae", "vapo"):
            settings |= {f"advantage.{name}": rng.choice([1, rng.random()]) for name in ("gamma", "lambda")}
            switches = ("advantage.whiten", "critic.filter_truncated", "critic.noise_normalize")
            settings |= {name: rng.random() < 0.5 for name in switches}
        config, rows = config_from(COMMON | settings), random_rows(rng, paid_early=True)
        penalties = 0.1 * config.actor.kl_in_reward * (flat(rows, "old") - flat(rows, "reference"))
        targets = compute_targets(batch_of(rows), flat(rows, "values") if has_critic else None, config, penalties)
        formulas.fill_targets(config, rows)
        for field in ("advantages", "raw_advantages", "returns")[: 2 + has_critic]:
            torch.testing.assert_close(getattr(targets, field), flat(rows, field), **EXACT)
        weights = [row.weight for row in rows for _ in row.old if has_critic]
        assert targets.critic_weights.tolist() == pytest.approx(weights, abs=1e-9)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_targets_and_their_metrics_on_what_failures_leave(overlay):
    config = config_from(COMMON | {"overlay": overlay})
    for rng in map(random.Random, range(30)):
        whole = random_rows(rng, paid_early=True)
        indices = sorted(rng.sample(range(len(whole)), rng.randint(3, 10)))
        responses = survivors([row.response for row in whole], indices)
        rows = [replace(whole[index], response=response) for index, response in zip(indices, responses, strict=True)]
        batch = batch_of(rows)
        values = flat(rows, "values") if config.critic.loss else None
        ratios = (flat(rows, "old") - batch.sampler_logprobs).exp() if config.advantage.estimator == "vtrace" else None
        targets = compute_targets(batch, values, config, ratios=ratios)
        formulas.fill_targets(config, rows)
        torch.testing.assert_close(targets.advantages, flat(rows, "advantages"), **EXACT)
        metrics = advantage_metrics(batch, targets, config)
        if config.critic.loss:
            torch.testing.assert_close(targets.returns, flat(rows, "returns"), **EXACT)
            assert targets.critic_weights.tolist() == pytest.approx([row.weight for row in rows for _ in row.old])
            metrics |= critic_metrics(batch, batch.episode_mask(), targets, config)
        assert all(map(math.isfinite, metrics.values()))


def one_action_each(groups):
    rng = random.Random(0)
    return to_batch([make_response(rng, n, reward, False, [1, 1]) for n, own in enumerate(groups) for reward in own])


@pytest.mark.parametrize(("estimator", "advantage"), [("grpo", 0.5**0.5), ("dr_grpo", 0.5)])
def test_an_episode_alone_in_its_group_has_no_advantage(estimator, advantage):
    targets = compute_targets(one_action_each([[1.0], [1.0, 0.0]]), None, config_from({"overlay": estimator}))
    assert targets.advantages.tolist() == pytest.approx([0, advantage, -advantage], rel=1e-5)


@pytest.mark.parametrize("samples_per_prompt", [16, 64])
@pytest.mark.parametrize(
    ("std_floor", "weights"), [("null", [1, 12 / 7, 6 / 7, 3 / 7]), (0.25, [1, 12 / 10, 12 / 10, 6 / 10])]
)
def test_a_lone_episode_has_the_mean_weight_and_a_small_group_a_higher_floor(std_floor, weights, samples_per_prompt):
    """The default floors for 16 and for 4 rewards from 0 to 1 are 1/8 and 1/4. The last group's deviation is 1/2."""
    batch = one_action_each([[1.0], [1.0] * 16, [1.0] * 4, [1.0, 0.0]])
    config = config_from({"critic.std_floor": std_floor, "rollout.samples_per_prompt": samples_per_prompt})
    found = compute_targets(batch, torch.zeros(23), config).critic_weights
    assert found.tolist() == pytest.approx([weights[group] for group in batch.groups])


def test_a_predicted_standard_deviation_weighs_a_lone_episode_but_is_not_judged_by_it():
    config = config_from({"overlay": "easyppo_hl_gauss", "critic.spread": "predicted"})
    batch = one_action_each([[1.0], [1.0, 0.0]])
    targets = compute_targets(batch, torch.zeros(3), config, predicted_stds=torch.tensor([0.2, 0.4, 0.4]))
    assert targets.critic_weights.tolist() == pytest.approx([4 / 3, 2 / 3, 2 / 3])
    assert critic_metrics(batch, batch.episode_mask(), targets, config)["critic/spread_error"] == pytest.approx(0.1)


def test_vtrace_matches_the_papers_recursion():
    for rng in map(random.Random, range(30)):
        settings = {f"advantage.{name}": rng.choice([1, rng.random()]) for name in ("gamma", "lambda")}
        settings |= {"overlay": "impala", "advantage.vtrace_caps": rng.choice([[1, 1], [2.5, 0.7]])}
        config, rows = config_from(COMMON | settings), random_rows(rng, paid_early=True)
        batch = batch_of(rows)
        ratios = (flat(rows, "old") - batch.sampler_logprobs).exp()
        targets = compute_targets(batch, flat(rows, "values"), config, ratios=ratios)
        formulas.fill_targets(config, rows)
        torch.testing.assert_close(
            [targets.advantages, targets.returns], [flat(rows, "advantages"), flat(rows, "returns")], **EXACT
        )


@pytest.mark.parametrize("lambda_", [0, 0.6, 1])
def test_on_policy_vtrace_has_gaes_returns_and_at_lambda_1_its_advantages(lambda_):
    rows, settings = random_rows(random.Random(0)), {"advantage.gamma": 0.9, "advantage.lambda": lambda_}
    batch, values = batch_of(rows), flat(rows, "values")
    vtrace, gae = (
        compute_targets(batch, values, config_from(settings | {"overlay": name}), ratios=torch.ones_like(values))
        for name in ("impala", "a2c")
    )
    torch.testing.assert_close(vtrace.returns, gae.returns, **EXACT)
    assert torch.allclose(vtrace.advantages, gae.advantages) == (lambda_ == 1)


@pytest.mark.parametrize("overlay", ["easyppo", "vapo", "impala", "grpo"])
def test_cutting_episodes_into_segments_changes_no_target(overlay):
    rng, rewards = random.Random(0), [0.3, 1.0, 0.0, 0.6]
    cuts = [[[2, 3], [5, 1, 2, 2], [1, 3]], [[2, 9]], [[2, 1]] * 9, [[4, 8], [4, 1]]]
    whole, cut = (
        [make_response(rng, n // 2, rewards[n], False, *shape) for n, shape in enumerate(shapes)]
        for shapes in ([[[2, 9]]] * 4, cuts)
    )
    for response in whole + cut:
        response.turn_rewards = {2: 0.25, 5: -0.5}
    decay = {} if overlay == "grpo" else {"advantage.gamma": 0.9, "advantage.lambda": 0.7}
    config, (values, ratios) = config_from({"overlay": overlay} | decay), 2 * torch.rand(2, 36)
    both = [compute_targets(to_batch(r), values if decay else None, config, ratios=ratios) for r in (whole, cut)]
    torch.testing.assert_close(*map(vars, both), atol=0, rtol=0)


@pytest.mark.parametrize("estimator", ["grpo", "dr_grpo"])
def test_equal_float32_rewards_have_no_advantage_at_all(estimator):
    rng = random.Random(0)
    batch = to_batch([make_response(rng, index // 7, 0.1 * (1 + index // 7), False, [1, 2]) for index in range(70)])
    assert not compute_targets(batch, None, config_from({"advantage.estimator": estimator})).advantages.any()


@pytest.mark.parametrize("averaging", ["token_mean", "sequence_mean", "constant"])
@pytest.mark.parametrize("loss", POLICY_LOSSES)
def test_policy_losses(loss, averaging):
    clips = actions = 0
    for seed, estimator in product(range(5), ["gae", "grpo"]):
        rng = random.Random(f"{seed}{estimator}")
        settings = {
            "advantage.estimator": estimator,
            "actor.loss": loss,
            "actor.averaging": averaging,
            "actor.clip_low": rng.uniform(0, 0.3),
            "actor.clip_high": rng.uniform(0, 0.3),
            "actor.dual_clip": rng.choice(["null", 1.5]) if loss == "ppo" else "null",
            "actor.abc_bounds": [round(rng.uniform(0.1, 0.6), 3) for _ in range(4)],
            "actor.sapo_temperatures": [rng.uniform(0.5, 2) for _ in range(2)],
            "actor.importance_cap": "null" if loss == "flash_reinforce" else rng.choice(["null", 2]),
            **{f"actor.{term}_coef": rng.choice([0, 0.3]) for term in ("kl", "entropy", "positive_example")},
        }
        config, rows = config_from(COMMON | settings), random_rows(rng)
        formulas.fill_targets(config, rows)
        batch, selected = batch_of(rows), torch.tensor([rng.random() < 0.8 for _ in rows])
        steps = [(row, rng.choice([0.01, 0.5])) for row in rows]
        outputs = [[old + rng.gauss(0, step), rng.random()] for row, step in steps for old in row.old]
        outputs = torch.tensor(outputs, dtype=torch.float64, requires_grad=True)

        reference = flat(rows, "reference") if config.actor.kl_coef else None
        targets = PolicyTargets(flat(rows, "advantages"), batch.sampler_logprobs, flat(rows, "old"), reference)
        terms = total(policy_objective(config, batch, selected, targets), batch, selected, outputs)
        by_row = [part.unbind(-1) for part in outputs.split(batch.episode_action_counts.tolist())]
        assert_same(
            terms, formulas.actor_terms(config, chosen(rows, selected), chosen(by_row, selected))["loss"], outputs
        )
        clips, actions = clips + add_up(terms)["clips"], actions + batch.for_each_action(selected).sum()
    assert clips == 0 if loss in ("sapo", "unclipped") else 0.02 < clips / actions < 0.9


@pytest.mark.parametrize("noise_normalize", [False, True])
@pytest.mark.parametrize("loss", CRITIC_LOSSES)
def test_critic_losses(loss, noise_normalize):
    for seed in range(8):
        rng = random.Random(seed)
        settings = {
            "critic.loss": loss,
            "critic.noise_normalize": noise_normalize,
            "critic.filter_truncated": seed % 2 == 1,
            "critic.bins": rng.choice([2, 11, 101]),
            "critic.sigma_bins": rng.choice([0.1, 0.75, 2]),
            "advantage.lambda": rng.choice([1, 0.7]),
        }
        config, rows = config_from(COMMON | settings), random_rows(rng)
        formulas.fill_targets(config, rows)
        batch, width = batch_of(rows), len(formulas.centers(config) or [0])
        selected, generator = batch.episode_mask(config.critic.filter_truncated), torch.Generator().manual_seed(seed)
        outputs = torch.randn(len(batch.rewards), width, dtype=torch.float64, generator=generator, requires_grad=True)

        objective = critic_objective(config, batch, selected, compute_targets(batch, flat(rows, "values"), config))
        by_row = outputs.split(batch.episode_action_counts.tolist())
        expected = formulas.critic_terms(config, chosen(rows, selected), chosen(by_row, selected))["loss"]
        assert_same(total(objective, batch, selected, outputs), expected, outputs)
        if width > 1:
            decoded = expected_values(outputs[:9], outputs.new_tensor(config.value_bins))
            assert decoded.tolist() == pytest.approx([formulas.decode(config, output) for output in outputs[:9]])


def test_hl_gauss_has_its_papers_bins():
    config = config_from({"overlay": "hl_gauss"})
    first, second, *_ = config.value_bins
    assert (len(config.value_bins), second - first) == (101, pytest.approx(0.011881, abs=1e-6))
    assert config.value_support == pytest.approx((-0.1, 1.1))


@pytest.mark.parametrize(
    ("loss", "clips", "shares"), [("ppo", 3, [1 / 3, 0, 1 / 3, 1 / 3]), ("abc", 5, [1 / 5, 1 / 5, 2 / 5, 1 / 5])]
)
def test_tokens_and_clips_by_quadrant(loss, clips, shares):
    pairs = [(1, 1.1), (1, 1.5), (1, 0.5), (-1, 1.1), (-1, 1.5), (-1, 4), (-1, 0.5), (-1, 0.9), (0, 4), (1, 1)]
    advantages, ratios = torch.tensor(pairs).T
    batch, zeros = to_batch([make_response(random.Random(0), 0, 0.0, False, [1, 10])]), torch.zeros(10)
    targets = PolicyTargets(advantages, zeros, zeros, None)
    objective = policy_objective(config_from({"actor.loss": loss}), batch, batch.episode_mask(), targets)
    counts = objective(torch.stack([ratios.log(), zeros], -1).requires_grad_(), 0)
    names = ["positive_up", "positive_down", "negative_up", "negative_down"]
    metrics = quadrant_metrics(counts)
    assert [metrics[f"actor/quadrant_tokens/{name}"] for name in names] == [2 / 8, 1 / 8, 3 / 8, 2 / 8]
    assert [metrics[f"actor/quadrant_clips/{name}"] for name in names] == pytest.approx(shares)
    assert counts["clips"] == clips


def test_calibration_symmetry_and_targets_outside_the_support():
    config, rows = config_from(COMMON | {"critic.loss": "hl_gauss"}), random_rows(random.Random(1))
    rows[4].response.reward, rows[7].response.reward, rows[8].response.reward = 2.31, 2.29, -1.31
    batch = batch_of(rows)
    targets = compute_targets(batch, flat(rows, "values"), config)
    metrics = critic_metrics(batch, batch.episode_mask(), targets, config) | advantage_metrics(batch, targets, config)

    pairs = [(value, row.response.reward) for row in rows for value in row.values]
    scaled = [[formulas.clip((number + 1) / 3, 0, 1) for number in pair] for pair in pairs]
    bins = [[v - y for v, y in scaled if min(int(10 * v), 9) == index] for index in range(10)]
    successes, failures = (fmean(y - v for v, y in pairs if (y > 0.5) == won) for won in (True, False))
    expected = {
        "critic/brier_score": fmean((v - y) ** 2 for v, y in scaled),
        "critic/calibration_error": sum(len(gaps) / len(pairs) * abs(fmean(gaps)) for gaps in bins if gaps),
        "critic/targets_outside_support": sum(not -1.3 <= y <= 2.3 for _, y in pairs),
        "advantage/success_mean": successes,
        "advantage/failure_mean": failures,
        "advantage/asymmetry": abs(failures) / successes,
    }
    assert all(expected.values()) and {name: metrics[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("loss", ["hl_gauss", "bernoulli"])
@pytest.mark.parametrize("setting", [{"advantage.overlong_buffer_fraction": 0.5}, {"advantage.gamma": 0.9}])
def test_a_penalty_or_a_discount_puts_no_target_outside_the_support(loss, setting):
    config = config_from(
        {"critic.loss": loss, "task.reward_range": [1, 2], "rollout.max_response_tokens": 50} | setting
    )
    batch = to_batch([make_response(random.Random(0), 0, reward, False, [1, 50]) for reward in (1.0, 2.0)])
    targets = compute_targets(batch, torch.ones(100), config)
    assert targets.returns.min() < 0.01
    assert critic_metrics(batch, batch.episode_mask(), targets, config)["critic/targets_outside_support"] == 0


def test_rounding_puts_no_target_outside_a_bernoulli_critics_support():
    config, rng = config_from({"critic.loss": "bernoulli", "task.reward_range": [0.1, 0.7]}), random.Random(0)
    batch = to_batch([make_response(rng, 0, reward, False, [1, 500]) for reward in (0.1, 0.7)])
    targets = compute_targets(batch, torch.linspace(0, 1, 1000), config)
    assert critic_metrics(batch, batch.episode_mask(), targets, config)["critic/targets_outside_support"] == 0
