"""No pass runs that the mathematics does not need, and none waits for the device."""

import warnings
from collections import Counter

import pytest
import torch
from support.batches import to_batch, uneven_responses
from support.ranks import build_models, config_from, layout, on_ranks, prepare_step, rank_count, unit_advantages


def count_passes(actor, critic):
    """Count the episodes that go through each network."""
    passes = Counter()

    def count(key, method):
        def counted(batch, episodes, *objective):
            passes[key] += int(episodes.sum())
            return method(batch, episodes, *objective)

        return counted

    for name, network in {"actor": actor.network, "reference": actor.reference, "critic": critic.network}.items():
        if network:
            network.forward = count((name, "forward"), network.forward)
            network.forward_backward = count((name, "update"), network.forward_backward)
    return passes


def passes_of_two_steps(world, folder, config):
    actor, critic = build_models(world, folder, config)
    batch = to_batch(uneven_responses())
    passes = count_passes(actor, critic)
    steps = []
    for _ in range(2):
        actor.update(batch, batch.episode_mask(without_truncated=True), prepare_step(actor, critic, batch))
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


def steps_with_early_episodes(world, folder, config, parts):
    """Two steps' metrics, and the episodes of their forward passes: early ones, and in all."""
    from megatron_easyppo.algorithm.step import precompute, prepare_step

    actor, critic = build_models(world, folder, config)
    responses = uneven_responses()
    batch = to_batch(responses)
    passes = count_passes(actor, critic)
    steps = []
    for _ in range(2):
        passes.clear()
        early = [precompute(actor, critic, to_batch(responses[part]), actor_will_train=True) for part in parts]
        early_passes = [passes[name, "forward"] for name in ("actor", "reference", "critic")]
        prepared, metrics = prepare_step(actor, critic, batch, early)
        metrics |= actor.update(batch, batch.episode_mask(without_truncated=True), prepared)
        metrics |= critic.update(batch, batch.episode_mask(), prepared)
        steps.append((metrics, dict(passes)))
    return steps, early_passes


def with_and_without_early_episodes(world, folder, config):
    return [steps_with_early_episodes(world, folder, config, parts) for parts in ([slice(5, 7), slice(1, 4)], [])]


@pytest.mark.parametrize(
    ("settings", "early_passes"),
    [
        (layout(data=2), [0, 3, 5]),
        ({"actor.mini_batches": 2}, [3, 3, 5]),
        ({"actor.mini_batches": 2, "actor.kl_in_reward": True}, [5, 5, 5]),
        ({"overlay": "impala"}, [5, 0, 5]),
    ],
)
def test_episodes_that_finish_early_give_the_same_step_for_the_same_passes(model, settings, early_passes):
    """Five episodes are early, of which two are truncated."""
    config = config_from(settings | {"actor.lr_warmup_steps": 0, "critic.lr_warmup_steps": 0})
    (steps, found), (plain_steps, _) = on_ranks(rank_count(config), with_and_without_early_episodes, model, config)
    assert found == early_passes
    for (metrics, passes), (plain_metrics, plain_passes) in zip(steps, plain_steps, strict=True):
        assert passes == plain_passes
        assert metrics == pytest.approx(plain_metrics, abs=1e-4, rel=1e-4)


def passes_without_an_update(world, folder, config):
    from megatron_easyppo.algorithm.step import precompute

    actor, critic = build_models(world, folder, config)
    batch = to_batch(uneven_responses())
    passes = count_passes(actor, critic)
    early = precompute(actor, critic, batch, actor_will_train=False)
    actor.sampler_gap(batch, prepare_step(actor, critic, batch, [early]))
    return [passes[name, "forward"] for name in ("actor", "reference", "critic")]


@pytest.mark.parametrize(
    ("settings", "passes"), [({"actor.mini_batches": 2}, [3, 0, 8]), ({"overlay": "impala"}, [8, 0, 8])]
)
def test_a_step_without_an_update_compares_one_group_with_the_sampler_unless_its_logprobs_are_known(
    model, settings, passes
):
    assert on_ranks(1, passes_without_an_update, model, config_from(settings)) == passes


def waits_in_an_update(world, folder, config):
    actor, _ = build_models(world, folder, config)
    batch = to_batch(uneven_responses())
    for mode in ("default", "warn"):
        torch.cuda.set_sync_debug_mode(mode)
        with warnings.catch_warnings(record=True, action="always") as caught:
            actor.update(batch, batch.episode_mask(), unit_advantages(batch))
    return sum("synchroniz" in str(warning.message) for warning in caught)


@pytest.mark.gpu
def test_the_host_waits_no_more_often_with_more_micro_batches(model):
    configs = [config_from({"model.dtype": "bfloat16", "model.micro_batch_tokens": size}) for size in (1, 4096)]
    many, one = (on_ranks(1, waits_in_an_update, model, config, gpus=True) for config in configs)
    assert many == one > 0


def flash_against_a_loop(world):
    from megatron_easyppo.trainer.layers.attention import flash_attention
    from megatron_easyppo.trainer.sequences import PackedSequences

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
