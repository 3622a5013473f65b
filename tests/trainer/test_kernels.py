"""Fusions and recomputation change the work that a pass does, and none of its results."""

from collections import Counter
from importlib.util import find_spec

import pytest
import torch
from support import tiny
from support.batches import to_batch, uneven_responses
from support.parity import ALGORITHM, assert_bfloat16_is_close, assert_matches_reference, assert_parity, run_steps
from support.ranks import build_models, config_from, layout, on_ranks, rank_count

from megatron_easyppo.losses import vocab_parallel
from megatron_easyppo.trainer.libraries import has_apex


def forward_passes_by_layer(world, folder, config):
    """For each of this rank's chunks, how often each half of each layer runs forward for one pack's gradient."""
    actor, _ = build_models(world, folder, config)
    calls, batch = Counter(), to_batch(uneven_responses())
    for chunk in actor.network.modules:
        for half in chunk.decoder.layers:
            half.register_forward_hook(lambda module, *_: calls.update([module]))
    actor.network.forward_backward(batch, batch.episode_mask(), lambda outputs, _: {"loss": outputs.sum()})
    return world.on_all(lambda: [calls[half] for chunk in actor.network.modules for half in chunk.decoder.layers])


@pytest.fixture(scope="module")
def four_layers(tmp_path_factory):
    return tiny.make_model(
        tmp_path_factory.mktemp("model"),
        "qwen3_5",
        num_hidden_layers=4,
        layer_types=["linear_attention", "full_attention"] * 2,
    )


@pytest.mark.parametrize(
    ("settings", "recomputed"),
    [
        ({"model.recompute_layers": 3}, [[1, 1, 1, 0]]),
        ({"model.recompute_layers": 1, "model.recompute_activations": True, "parallel.pipeline": 2}, [[1, 0], [1, 0]]),
        ({"model.recompute_layers": 0, "model.recompute_activations": True}, [[0, 0, 0, 0]]),
        ({"model.recompute_layers": 99}, [[1, 1, 1, 1]]),
        ({"model.recompute_layers": 1, "model.offload_activations": True}, [[1, 1, 1, 1]]),
    ],
    ids=str,
)
def test_only_that_many_of_a_stages_layers_run_twice(four_layers, settings, recomputed):
    config = config_from(settings)
    expected = [[1 + again for again in stage for _half in range(2)] for stage in recomputed]
    assert on_ranks(rank_count(config), forward_passes_by_layer, four_layers, config) == expected


def test_recomputing_some_layers_changes_no_result(four_layers):
    assert_parity(four_layers, layout(2, 2) | {"model.recompute_layers": 1})


def steps_with_the_gpus_fusions(world, folder, config, batches):
    """Off a GPU, Megatron's fused SwiGLU runs the same forward and backward formulas in plain torch."""
    from megatron.core.fusions import fused_bias_swiglu

    from megatron_easyppo.trainer import kernels

    fusions, swiglu_back, used = kernels.fusions, fused_bias_swiglu.swiglu_back, []
    kernels.fusions = lambda config, on_gpu: fusions(config, True)
    fused_bias_swiglu.swiglu_back = lambda *arguments: used.append(True) or swiglu_back(*arguments)
    result = run_steps(world, folder, config, batches)
    assert used
    return result


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_fused_swiglu_changes_no_result(tmp_path, family):
    folder, config, batches = (
        tiny.make_model(tmp_path, family),
        config_from(ALGORITHM | layout(2)),
        [uneven_responses()],
    )
    assert_matches_reference(on_ranks(2, steps_with_the_gpus_fusions, folder, config, batches), folder, config, batches)


def scalars_read_by_megatrons_delta_net(world, folder):
    import sys

    actor, _ = build_models(world, folder, config_from({}))
    readers, batch = [], to_batch(uneven_responses())
    for name in ("item", "__bool__"):
        read = getattr(torch.Tensor, name)
        setattr(torch.Tensor, name, lambda t, read=read: readers.append(sys._getframe(1).f_code.co_filename) or read(t))
    actor.network.forward(batch, batch.episode_mask())
    assert readers
    return [reader for reader in readers if "gated_delta_net" in reader]


def test_gated_delta_net_reads_no_scalar_from_the_device(four_layers):
    assert on_ranks(1, scalars_read_by_megatrons_delta_net, four_layers) == []


@pytest.mark.usefixtures("compiler")
def test_the_heads_fused_kernels_are_compiled_once_for_every_length():
    """Inductor's CPU backend stands in for its GPU backend: the graphs and their guards are the same."""
    softmax, slopes = map(vocab_parallel._fused, (vocab_parallel._local_softmax, vocab_parallel._softmax_slopes))
    for index, tokens in enumerate((40, 7, 300)):
        logits, rows = 10 * torch.randn(tokens, 1000), torch.randint(1000, (tokens, 1))
        constant, grad_entropy = torch.randn(tokens, 1), torch.randn(tokens, 1)
        logprobs, log_mass, given = logits.double().log_softmax(-1), logits.logsumexp(-1, keepdim=True), logits.clone()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found, gradient = softmax(given, rows), slopes(given, log_mass, constant, grad_entropy, torch.bfloat16)
        expected = [log_mass[:, 0], logprobs.gather(-1, rows)[:, 0], -(logprobs.exp() * logprobs).sum(-1)]
        torch.testing.assert_close(found, torch.stack(expected).float(), atol=1e-4, rtol=0)
        torch.testing.assert_close(gradient, (logprobs.exp() * (constant - grad_entropy * logprobs)).bfloat16())
        assert torch.equal(given, logits)


def head_against_whole_logits(world):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 64, device="cuda").bfloat16().requires_grad_() for rows in (701, 5000))
    targets, slopes = torch.randint(4990, (701,), device="cuda"), torch.randn(701, 2, device="cuda")
    group = torch.distributed.new_group(backend="nccl")
    found = vocab_parallel.logprobs_and_entropy(hidden, weight, targets, 4990, 0.7, group, chunk_tokens=100)
    logprobs = (hidden.float() @ weight[:4990].float().T / 0.7).log_softmax(-1)
    expected = torch.stack([logprobs.gather(-1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)], -1)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    ours, theirs = (torch.autograd.grad(outputs, (hidden, weight), slopes) for outputs in (found, expected))
    assert all(
        (own - other).float().norm() < 0.01 * other.float().norm() for own, other in zip(ours, theirs, strict=True)
    )


@pytest.mark.gpu
def test_the_fused_head_matches_whole_logits():
    on_ranks(1, head_against_whole_logits, gpus=True)


def convolutions_tuned_for(world, folder, lengths):
    from fla.modules.conv.triton.kernels import causal_conv1d_fwd_kernel

    from megatron_easyppo.commands.verify.checks import _random_batch

    actor, _ = build_models(world, folder, config_from({"model.dtype": "bfloat16"}))
    for batch in (_random_batch([length], tiny.TOKENS) for length in lengths):
        actor.network.forward(batch, batch.episode_mask())
    return len(causal_conv1d_fwd_kernel.fn.cache)


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("fla"), reason="needs flash-linear-attention: run `make install-gpu`")
def test_the_convolution_is_tuned_once_for_packs_of_any_length(four_layers):
    assert on_ranks(1, convolutions_tuned_for, four_layers, [500, 1500, 3500], gpus=True, timeout=850) == 1


@pytest.mark.gpu
@pytest.mark.skipif(not has_apex(), reason="needs Apex with its CUDA extensions, as in the Dockerfile")
@pytest.mark.parametrize("tied", [False, True])
def test_the_plain_layers_on_apexs_kernels(tmp_path, tied):
    folder = tiny.make_model(tmp_path, "qwen3", tied=tied)
    assert_parity(folder, {"model.transformer_engine": False}, gpus=True)
    assert_bfloat16_is_close(folder, {"model.transformer_engine": False}, gpus=True)
