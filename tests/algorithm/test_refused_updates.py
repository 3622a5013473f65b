"""An update that is refused leaves the models as they were, so the step before it can still be saved."""

from dataclasses import replace

import pytest
import torch
from support import reference, tiny
from support.batches import to_batch, uneven_responses
from support.ranks import build_models, config_from, layout, on_ranks, prepare_step, rank_count, unit_advantages

from megatron_easyppo.errors import RunError
from megatron_easyppo.weights.storage import MegatronWeights

FAST = {"actor.lr": 1e-3, "critic.lr": 1e-3, "actor.lr_warmup_steps": 0, "critic.lr_warmup_steps": 0}


def gaps_seen_in_an_update(world, folder, config):
    actor, _ = build_models(world, folder, config)
    batch = to_batch(uneven_responses())
    seen = []

    def check(gap):
        seen.append((gap, actor.optimizer.adam_steps))

    metrics = actor.update(batch, batch.episode_mask(without_truncated=True), unit_advantages(batch), check)
    return world.on_all(lambda: seen), metrics["rollout/logprob_gap"]


@pytest.mark.parametrize("settings", [{}, {"actor.mini_batches": 2, "actor.epochs": 2}])
def test_every_rank_checks_the_samplers_gap_once_before_any_optimizer_step(model, settings):
    (first, second), logged = on_ranks(2, gaps_seen_in_an_update, model, config_from(FAST | layout(data=2) | settings))
    policy = reference.load_policy(model)
    finished = [response for response in uneven_responses() if not response.truncated]
    logprobs = torch.cat([reference.logprobs_and_entropy(policy, response, tiny.TOKENS)[0] for response in finished])
    gap = pytest.approx(logprobs.abs().mean().item(), abs=1e-4)  # the sampler's log-probs are all 0
    assert first == second == [(gap, 0)]
    assert logged == gap


def saved_state(world, optimizer, folder):
    """What a checkpoint holds, the weights that passes use, and how much of those is in the device's memory."""
    folder.mkdir(exist_ok=True)
    resident = sum(shard.parameter.untyped_storage().nbytes() for shard in optimizer.network.shards)
    optimizer.snapshot()(folder)
    world.wait_for_all()
    stored = MegatronWeights(folder)
    prefixes = ("", "optimizer.state.exp_avg.", "optimizer.state.exp_avg_sq.")
    keys = [prefix + shard.key for shard in optimizer.network.shards for prefix in prefixes]
    return {
        "stored": {key: stored.read(key) for key in keys},
        "weights": {name: tensor.clone() for name, tensor in optimizer.network.weights()},
        "counters": optimizer.counters,
        "resident": resident,
    }


def refuse_the_gap(gap):
    raise RunError("the gap is refused")


def refuse_updates(world, folder, config, scratch):
    actor, critic = build_models(world, folder, config)
    batch = to_batch(uneven_responses())
    episodes = batch.episode_mask()
    prepared = prepare_step(actor, critic, batch)
    nans = torch.full_like(batch.rewards, torch.nan)
    poisoned = replace(prepared, targets=replace(prepared.targets, advantages=nans, returns=nans))
    for model in (actor, critic):
        name = model.optimizer.name
        model.update(batch, episodes, prepared)  # so that Adam has moments
        before = saved_state(world, model.optimizer, scratch / f"{name}_before")
        if model is actor:
            with pytest.raises(RunError, match="the gap is refused"):
                actor.update(batch, episodes, prepared, refuse_the_gap)
        with pytest.raises(RunError, match=f"the {name}'s gradient norm is nan"):
            model.update(batch, episodes, poisoned)
        after = saved_state(world, model.optimizer, scratch / f"{name}_after")
        torch.testing.assert_close(after, before, atol=0, rtol=0)
        assert model.update(batch, episodes, prepared)[f"{name}/grad_norm"] > 0
    return actor.optimizer.counters, critic.optimizer.counters


@pytest.mark.parametrize(
    "settings",
    [
        {"model.offload": False},
        {"model.offload": True},
        {"model.offload": True, "model.dtype": "bfloat16"} | layout(data=2),
        {"model.offload": False, "model.offload_optimizer": True, "model.dtype": "bfloat16"},
    ],
)
def test_a_checkpoint_after_a_refused_update_is_the_one_before_it(model, settings, tmp_path):
    config = config_from(FAST | settings)
    counters = on_ranks(rank_count(config), refuse_updates, model, config, tmp_path)
    assert counters == ({"updates": 2, "adam_steps": 2}, {"updates": 2, "adam_steps": 8})
