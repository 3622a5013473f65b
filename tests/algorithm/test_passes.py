"""No pass runs that the mathematics does not need, and none waits for the device."""

import warnings
from collections import Counter

import pytest
import torch
from support.batches import to_batch, uneven_responses
from support.ranks import build_models, config_from, layout, on_ranks

from megatron_easyppo.losses.advantages import compute_targets


def count_passes(actor, critic):
    """The episodes that go through each network."""
    passes = Counter()
    for name, network in {"actor": actor.network, "reference": actor.reference, "critic": critic.network}.items():

        def counted(batch, episodes, finish, name=name, run=network._run):
            passes[name, "update" if torch.is_grad_enabled() else "forward"] += int(episodes.sum())
            run(batch, episodes, finish)

        network._run = counted
    return passes


def passes_of_two_steps(world, folder, config):
    actor, critic = build_models(world, folder, config)
    batch, passes, steps = to_batch(uneven_responses()), count_passes(actor, critic), []
    for _ in range(2):
        targets = compute_targets(batch, critic.predict_values(batch)[0], config, actor.kl_penalties(batch)[0])
        actor.update(batch, batch.episode_mask(without_truncated=True), targets.advantages)
        steps.append([passes.pop((name, "forward"), 0) for name in ("actor", "reference")])
    return steps, passes["actor", "update"]


@pytest.mark.parametrize(
    ("settings", "forward_passes"),
    [
        ({}, [[0, 6], [0, 6]]),
        ({"actor.mini_batches": 2}, [[6, 6], [6, 6]]),
        ({"actor.mini_batches": 2, "actor.kl_in_reward": True}, [[6, 0], [8, 8]]),
    ],
)
def test_old_and_reference_logprobs_are_computed_only_where_they_are_used(model, settings, forward_passes):
    """Of the eight episodes, two are truncated."""
    assert on_ranks(1, passes_of_two_steps, model, config_from(settings)) == (forward_passes, 12)


def look_ahead(world, folder, config):
    actor, critic = build_models(world, folder, config)
    responses = uneven_responses()
    batch, passes = to_batch(responses), count_passes(actor, critic)
    plain = critic.predict_values(batch)[0]
    passes.clear()
    for part in (responses[5:7], responses[1:4]):
        critic.look_ahead(to_batch(part))
        actor.look_ahead(to_batch(part), will_train=True)
    torch.testing.assert_close(critic.predict_values(batch)[0], plain)
    actor.update(batch, batch.episode_mask(without_truncated=True), torch.ones_like(plain))
    assert (passes["critic", "forward"], passes["reference", "forward"]) == (8, 6)

    critic.look_ahead(batch)
    critic.update(batch, batch.episode_mask(), compute_targets(batch, plain, config))
    assert (critic.predict_values(batch)[0] != plain).all()


def test_results_that_were_computed_early_are_used_once_and_die_with_their_weights(model):
    on_ranks(2, look_ahead, model, config_from(layout(data=2) | {"critic.lr": 1e-2, "critic.lr_warmup_steps": 0}))


def waits_in_an_update(world, folder, config):
    actor, _ = build_models(world, folder, config)
    batch = to_batch(uneven_responses())
    for mode in ("default", "warn"):
        torch.cuda.set_sync_debug_mode(mode)
        with warnings.catch_warnings(record=True, action="always") as caught:
            actor.update(batch, batch.episode_mask(), torch.ones(len(batch.rewards)))
    return sum("synchroniz" in str(warning.message) for warning in caught)


@pytest.mark.gpu
def test_the_host_waits_no_more_often_with_more_micro_batches(model):
    configs = [config_from({"model.dtype": "bfloat16", "model.micro_batch_tokens": size}) for size in (1, 4096)]
    many, one = (on_ranks(1, waits_in_an_update, model, config, gpus=True) for config in configs)
    assert many == one > 0


def flash_against_a_loop(world):
    from megatron_easyppo.trainer.attention import PackedSequences, flash_attention

    on_gpu, lengths = world.device.type == "cuda", [5, 300, 1, 64]
    device = world.device if on_gpu else torch.device("meta")
    heads = [torch.randn(370, n, 64, device=device, dtype=torch.bfloat16, requires_grad=True) for n in (8, 2, 2)]
    ours = flash_attention(*heads, pack=PackedSequences.of(lengths, device), scale=0.1)
    pieces = []
    for query, key, value in zip(*(tensor.float().split(lengths) for tensor in heads), strict=True):
        scores = 0.1 * torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(4, 1))
        weights = (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1)
        pieces.append(torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(4, 1)))
    both = [(out.float(), *torch.autograd.grad(out.square().sum(), heads)) for out in (ours, torch.cat(pieces))]
    assert [tensor.shape for tensor in both[0]] == [tensor.shape for tensor in both[1]]
    if on_gpu:
        torch.testing.assert_close(*both, atol=0.15, rtol=0.05)


@pytest.mark.parametrize("gpus", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_one_flash_call_attends_within_each_sequence(gpus):
    """Without a GPU this checks the kernel's arguments and shapes, on tensors with no values."""
    on_ranks(1, flash_against_a_loop, gpus=gpus)
