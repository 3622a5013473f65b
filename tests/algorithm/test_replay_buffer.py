"""The replay buffer's draws against the paper's formulas, its updates against a plain loop, and its saved state."""

import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import reference, tiny
from support.batches import make_response, share_of, to_batch, uneven_responses
from support.parity import ALGORITHM
from support.ranks import build_models, config_from, layout, on_ranks, prepare_step, rank_count, train
from support.runs import SCHEDULE, assert_same_run
from support.updates import watch_updates

from megatron_easyppo.batch import Timeline
from megatron_easyppo.errors import UserError
from megatron_easyppo.losses.advantages import Targets, compute_targets
from megatron_easyppo.team import join_team

ERRORS = torch.tensor([0.0, 0.1, 0.2, 0.4, 0.8, 1.6, 0.3, 0.3])
BUFFER = {"replay_buffer.steps": 2}
FOR_BOTH = BUFFER | {"replay_buffer.train_actor": True, "actor.importance_cap": 2}


def filled(config, steps, batch=None):
    """Each step adds the same eight episodes, on which the critic has the `ERRORS`."""
    from megatron_easyppo.algorithm.replay_buffer import ReplayBuffer

    buffer, batch = ReplayBuffer(config), batch or to_batch(uneven_responses())
    zeros = torch.zeros(len(batch.rewards))
    targets = Targets(zeros, values=zeros, returns=-batch.for_each_action(ERRORS), critic_weights=zeros + 1)
    for step in steps:
        buffer.add(step, batch, batch.episode_mask(), targets)
    return buffer


def draw_many(_world, config):
    draw = filled(config, [1]).draw(2)
    return [entry.error for entry in draw.entries], draw.importance_weights


def test_chances_and_importance_weights_are_those_of_prioritised_experience_replay():
    errors, weights = on_ranks(1, draw_many, config_from(BUFFER | {"replay_buffer.episodes_per_step": 20_000}))
    priorities = {round(error, 4): (error + 0.001) ** 0.6 for error in ERRORS.tolist()}
    total = sum(priorities[round(error, 4)] for error in ERRORS.tolist())
    for error, count in Counter(round(error, 4) for error in errors).items():
        assert count / 20_000 == pytest.approx((1 + (error == 0.3)) * priorities[error] / total, abs=0.01)
    expected = torch.tensor([(8 * priorities[round(error, 4)] / total) ** -0.4 for error in errors])
    torch.testing.assert_close(weights, expected / expected.max())


def steps_kept(_world, config):
    buffer = filled(config, [1, 2, 3])
    draws = [buffer.draw(step) for step in (4, 5, 6)]
    return [draw and {entry.step for entry in draw.entries} for draw in draws], buffer.snapshot_bytes


def test_the_buffer_forgets_by_age_and_keeps_within_its_memory():
    assert on_ranks(1, steps_kept, config_from(BUFFER))[0] == [{2, 3}, {3}, None]
    steps, size = on_ranks(1, steps_kept, config_from(BUFFER | {"replay_buffer.max_megabytes": 0.04}))
    assert steps == [{3}, {3}, None] and 0.03 < size / 2**20 <= 0.04


def draws_around_a_save(_world, config, folder):
    timeline = Timeline(np.array([3, 4]), np.array([1, 0]), np.array([True, True]))
    buffer = filled(config, [1, 2], replace(to_batch(uneven_responses()), timelines={6: timeline}))
    buffer.snapshot()(folder)
    (restored := filled(config, [])).restore(folder, 2)
    return [own.draw(3).batch for own in (buffer, restored)]


def test_a_saved_buffer_keeps_the_timelines_of_agents(tmp_path):
    before, after = on_ranks(1, draws_around_a_save, config_from(BUFFER), tmp_path)
    assert before.timelines and str(after.timelines) == str(before.timelines)
    assert all(len(before.by_episode(before.rewards)[episode]) == 7 for episode in before.timelines)
    assert torch.equal(after.tokens, before.tokens) and torch.equal(after.final_actions, before.final_actions)


def drifted_responses():
    rng = random.Random(0)
    return [replace(r, sampler_logprobs=[rng.uniform(-6.2, -5) for _ in range(r.actions)]) for r in uneven_responses()]


def a_step_and_its_replay(world, folder, config):
    from megatron_easyppo.algorithm.replay_buffer import ReplayBuffer
    from megatron_easyppo.algorithm.replayed_updates import update_actor_again, update_critic_again

    actor, critic = build_models(world, folder, config)
    team = join_team(config, actor.network.groups.intra_dist_opt, world.device)
    updates, batch = {"actor": [], "critic": []}, share_of(to_batch(drifted_responses()), team)
    buffer = ReplayBuffer(config, team)
    for model in (actor, critic):
        watch_updates(model.optimizer, updates[model.optimizer.name].append)
    prepared = prepare_step(actor, critic, batch)
    actor.update(batch, batch.episode_mask(without_truncated=True), prepared)
    critic.update(batch, batch.episode_mask(), prepared)
    buffer.add(1, batch, batch.episode_mask(), prepared.targets)
    draw = buffer.draw(2)
    update_actor_again(actor, critic, draw)
    update_critic_again(actor, critic, draw, 2)
    drawn = [list(map(id, buffer._entries)).index(id(entry)) for entry in draw.entries]
    counts = [model.optimizer.updates for model in (actor, critic)]
    return updates, drawn, draw.importance_weights.tolist(), [entry.error for entry in draw.entries], counts


@pytest.mark.parametrize(
    "settings",
    [
        FOR_BOTH | layout(data=2) | {"critic.own_layers": 1},
        BUFFER | {"advantage.estimator": "vtrace", "replay_buffer.train_actor": True},
    ],
    ids=["importance_cap", "vtrace"],
)
def test_replayed_updates_are_those_of_a_plain_loop(model, settings):
    config = config_from(ALGORITHM | settings | {"replay_buffer.episodes_per_step": 10})
    updates, drawn, weights, errors, counts = on_ranks(rank_count(config), a_step_and_its_replay, model, config)
    trainer, responses = reference.Trainer(model, config, tiny.TOKENS, updates), drifted_responses()
    first_rows = trainer.rows(responses)
    trainer.step(responses)
    replayed = [replace(responses[index], group=number) for number, index in enumerate(drawn)]

    rows = trainer.rows(replayed)
    for row, weight in zip(rows, weights, strict=True):
        row.advantages = [weight * advantage for advantage in row.advantages]
    trainer.update_actor(rows)
    rows = trainer.rows(replayed)
    for row, weight, index in zip(rows, weights, drawn, strict=True):
        row.weight = weight * first_rows[index].weight
        drift = np.subtract(row.old, row.response.sampler_logprobs)
        for t in range(len(drift)) if config.advantage.estimator != "vtrace" else ():
            row.returns[t] = row.values[t] + min(1, math.exp(drift[t:].sum())) * (row.returns[t] - row.values[t])
    trainer.update_critic(rows)
    trainer.assert_same_updates()
    assert errors == pytest.approx([np.abs(np.subtract(row.returns, row.values)).mean() for row in rows], abs=1e-4)
    assert counts == [1, 1]  # the warm-up counts rollout steps


def test_rounding_in_the_logprobs_leaves_a_long_response_most_of_its_reward():
    """A gap of 0.01 is usual in bf16. V-trace's targets would average 0.03 here."""
    generator, actions, config = torch.Generator().manual_seed(0), 8192, config_from({})
    batch = to_batch([make_response(random.Random(0), group, 1.0, False, [1, actions]) for group in range(16)])
    ratios = (0.0125 * torch.randn(16 * actions, generator=generator)).exp()
    assert compute_targets(batch, torch.zeros(16 * actions), config, ratios=ratios).returns.mean() > 0.6


def test_a_resumed_run_repeats_an_unbroken_one_and_another_reward_empties_the_buffer(settings, tmp_path):
    settings |= FOR_BOTH | SCHEDULE
    rows = train(settings | {"run.dir": tmp_path / "unbroken"})[1:]
    assert [row["replay_buffer/episodes"] for row in rows] == [8, 16, 16, 16, 16]
    assert all(1 <= row["replay_buffer/mean_age"] <= 2 and "replay_buffer/actor_loss" in row for row in rows[1:])
    train(settings | {"run.steps": 2})
    train(settings)
    assert_same_run(settings["run.dir"], tmp_path / "unbroken")

    fork = {"run.dir": tmp_path / "fork", "run.fork": settings["run.dir"], "run.steps": 6, "task.truncated_reward": 0.0}
    last = train(settings | fork)[-1]
    assert last["replay_buffer/episodes"] == 8 and "replay_buffer/critic_loss" not in last


def test_a_buffer_that_one_number_of_replicas_has_saved_serves_another(settings, tmp_path):
    settings |= FOR_BOTH | SCHEDULE | {"run.steps": 4}
    train(settings | {"run.dir": tmp_path / "unbroken"})
    for steps, replicas in {2: 3, 3: 2, 4: 3}.items():
        train(settings | {"run.steps": steps} | layout(data=replicas))
    assert_same_run(settings["run.dir"], tmp_path / "unbroken", tolerance=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"overlay": "grpo"}, "has no critic"),
        ({"replay_buffer.train_actor": True}, "needs an off-policy correction"),
        (FOR_BOTH | {"advantage.estimator": "mine.py:estimate"}, "without their groups"),
    ],
)
def test_a_method_that_cannot_reuse_episodes_is_refused(change, message):
    with pytest.raises(UserError, match=message):
        config_from(BUFFER | change)
