"""Chunked, vocabulary-parallel log-probs against a dense softmax, and the memory that they take."""

import random

import pytest
import torch
import torch.distributed as dist
from support import tiny
from support.batches import make_response, to_batch
from support.ranks import build_models, config_from, on_ranks, unit_advantages
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_easyppo.losses.vocab_parallel import logprobs_and_entropy

VOCABULARY, ROWS = 97, 192


def problem():
    """Every real logit is near -40, so a single zero row of padding would take all of the probability."""
    torch.manual_seed(0)
    hidden, weight = torch.randn(23, 8), torch.randn(ROWS, 8)
    hidden[:, 0], weight[:, 0], weight[VOCABULARY:] = 4, -10, 0
    return hidden.requires_grad_(), weight, torch.randint(VOCABULARY, (23,)), torch.randn(23, 2)


def sharded(world, chunk_tokens):
    hidden, weight, targets, upstream = problem()
    rows = weight.chunk(dist.get_world_size())[dist.get_rank()].clone().requires_grad_()
    outputs = logprobs_and_entropy(hidden, rows, targets, VOCABULARY, 0.8, dist.group.WORLD, chunk_tokens)
    outputs.backward(upstream)
    dist.all_reduce(hidden.grad)
    dist.all_gather_into_tensor(weight, rows.grad)
    return outputs.detach(), hidden.grad, weight


@pytest.mark.parametrize(("ranks", "chunk_tokens"), [(1, 1), (1, 100), (2, 5), (3, 7)])
def test_values_and_gradients_match_a_dense_softmax(ranks, chunk_tokens):
    hidden, weight, targets, upstream = problem()
    logits = hidden.double() @ weight.requires_grad_()[:VOCABULARY].double().T / 0.8
    dense = torch.distributions.Categorical(logits=logits)
    outputs = torch.stack([dense.log_prob(targets), dense.entropy()], -1).float()
    outputs.backward(upstream)
    expected = (outputs.detach(), hidden.grad, weight.grad)
    torch.testing.assert_close(on_ranks(ranks, sharded, chunk_tokens), expected, atol=5e-4, rtol=1e-4)


def first_tokens_outputs(world, logits):
    return logprobs_and_entropy(torch.ones(1, 1), logits[:, None], torch.tensor([0]), len(logits), 1, dist.group.WORLD)


def test_the_many_unlikely_tokens_of_a_large_vocabulary_keep_their_mass():
    logits = torch.zeros(248_320)
    logits[0] = 17  # beside this token, each of the others is lost in an fp32 sum
    dense = torch.distributions.Categorical(logits=logits.double())
    expected = torch.stack([dense.logits[0], dense.entropy()]).float()
    torch.testing.assert_close(on_ranks(1, first_tokens_outputs, logits)[0], expected, atol=5e-6, rtol=0)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))])
        return result


def largest_tensors_in_an_update(world, folder, lengths):
    config = config_from({"model.micro_batch_tokens": 100_000, "actor.entropy_coef": 0.1})
    actor, _ = build_models(world, folder, config)
    sizes = []
    for length in lengths:
        batch = to_batch([make_response(random.Random(0), 0, 1.0, False, [1, length])] * 4)
        with LargestTensor() as largest:
            actor.update(batch, batch.episode_mask(), unit_advantages(batch))
        sizes.append(largest.elements)
    return sizes


def test_no_tensor_outgrows_a_chunk_of_logits_as_a_micro_batch_grows(tmp_path):
    rows = 16384
    folder = tiny.make_model(tmp_path, vocab_size=rows)
    assert on_ranks(1, largest_tensors_in_an_update, folder, [200, 500]) == [512 * rows] * 2
