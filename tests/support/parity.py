"""A few updates on real ranks, with their gradients before clipping, against the one-process reference."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from megatron_easyppo.losses.advantages import compute_targets
from support import reference, tiny
from support.batches import to_batch
from support.ranks import build_models


def whole_gradient(optimizer):
    """Under HF names. Each data-parallel rank holds the reduced gradient of its own span only."""
    network, saved = optimizer.network, []
    for shard in network.shards:
        gradient = torch.zeros_like(shard.parameter.main_grad)
        if share := optimizer.shares.get(shard.parameter):
            gradient.view(-1)[share.span] = shard.parameter.main_grad.view(-1)[share.span]
        dist.all_reduce(gradient, group=optimizer.replicas(shard))
        saved.append(shard.parameter.detach().clone())
        shard.parameter.detach().copy_(gradient)
    whole = {name: tensor.float().cpu() for name, tensor in network.weights()}
    for shard, weights in zip(network.shards, saved, strict=True):
        shard.parameter.detach().copy_(weights)
    return whole


def record_gradients(optimizer):
    gradients, step = [], optimizer.step

    def record_and_step(loss):
        gradients.append(whole_gradient(optimizer))
        return step(loss)

    optimizer.step = record_and_step
    return gradients


def run_steps(world, folder, config, batches):
    actor, critic = build_models(world, folder, config)
    gradients = {model.optimizer.name: record_gradients(model.optimizer) for model in (actor, critic) if model}
    outputs, metrics = [], []
    for batch in map(to_batch, batches):
        logprobs, entropy = actor.network.forward(batch, batch.episodes()).unbind(-1)
        values, spreads = critic.forecast(batch) if critic else (None, None)
        penalties, ratios = actor.kl_penalties(batch)[0], actor.importance_ratios(batch)
        targets = compute_targets(batch, values, config, penalties, ratios, spreads)
        outputs.append({"logprobs": logprobs, "entropy": entropy, "values": targets.values})
        for_actor, for_critic = (batch.episodes(part.filter_truncated) for part in (config.actor, config.critic))
        # What belongs to a filtered response must never be read.
        advantages = targets.advantages.masked_fill(~batch.for_each_action(for_actor), torch.nan)
        metrics.append(actor.update(batch, for_actor, advantages))
        if critic:
            returns = targets.returns.masked_fill(~batch.for_each_action(for_critic), torch.nan)
            metrics[-1] |= critic.update(batch, for_critic, replace(targets, returns=returns))
    return outputs, metrics, gradients


def assert_matches_reference(result, folder, config, batches, tolerance=1e-4):
    (outputs, metrics, gradients), trainer = result, reference.Trainer(folder, config, tiny.TOKENS)
    for responses, output, report in zip(batches, outputs, metrics, strict=True):
        torch.testing.assert_close(output, trainer.outputs(responses), atol=tolerance, rtol=0)
        expected = trainer.step(responses)
        assert {name: report[name] for name in expected} == pytest.approx(expected, abs=tolerance, rel=tolerance)
    torch.testing.assert_close(gradients, trainer.gradients, atol=tolerance, rtol=0)
