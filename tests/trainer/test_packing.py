"""How a batch is dealt into mini-batches, over ranks and into micro-batches."""

import random

import pytest
import torch
from support.batches import make_response, to_batch

from megatron_easyppo.trainer.balancing import distribute
from megatron_easyppo.trainer.packing import MicroBatches, Split


@pytest.mark.parametrize("seed", range(20))
def test_every_sequence_is_packed_once_within_the_budget(seed):
    rng = random.Random(seed)
    lengths = [int(rng.paretovariate(0.7)) for _ in range(rng.randrange(1, 60))]
    ranks, budget = rng.randrange(1, 6), rng.choice([1, 10, 100, 10_000])
    packs = distribute(lengths, ranks, budget)
    assert sorted(index for rank in packs for pack in rank for index in pack) == list(range(len(lengths)))
    assert len(packs) == ranks and len({len(rank) for rank in packs}) == 1
    assert all(len(pack) == 1 or sum(lengths[index] for index in pack) <= budget for rank in packs for pack in rank)


def test_ranks_are_balanced_and_micro_batches_are_full():
    rng = random.Random(0)
    lengths = [rng.randrange(100, 4000) for _ in range(512)]
    packs = distribute(lengths, 8, 16384)
    loads = [sum(lengths[index] for pack in rank for index in pack) for rank in packs]
    assert max(loads) < 1.01 * min(loads)
    assert sum(lengths) > 0.85 * 16384 * sum(map(len, packs))


def micro_batches(responses, **split):
    batch = to_batch(responses)
    return list(MicroBatches(batch, batch.episode_mask(), Split(**split), torch.device("cpu")))


def test_ranks_are_balanced_by_attentions_cost_too():
    responses = [make_response(random.Random(n), n, 0.0, False, [1, size]) for n, size in enumerate([400] + [100] * 12)]
    for pair_cost, beside_the_long_one in [(0, 4), (0.02, 1)]:
        (micro,) = micro_batches(responses, budget=2000, data_ranks=2, pair_cost=pair_cost)
        assert sorted(micro.lengths) == [100] * beside_the_long_one + [400]


def test_a_groups_prompt_is_computed_once():
    rng = random.Random(0)
    responses = [make_response(rng, index // 4, 0.0, False, [30, 11]) for index in range(12)]
    for index, response in enumerate(responses):
        response.segments[0][0][:31] = [index // 4] * 30 + [index]
    packs = micro_batches(responses, budget=160, shares_prefixes=True)
    assert [(len(micro.tokens), sum(micro.lengths)) for micro in packs] == [(30 + 4 * 10, 160)] * 3


@pytest.fixture
def batch():
    return to_batch([make_response(random.Random(0), index // 4, 0.0, index < 4, [1, 1]) for index in range(16)])


def members(selections):
    return [selection.nonzero()[:, 0].tolist() for selection in selections]


def test_each_prompts_responses_are_dealt_round_the_mini_batches(batch):
    assert members(batch.mini_batches(batch.episode_mask(), 4)) == [list(range(start, 16, 4)) for start in range(4)]


def test_groups_can_be_kept_whole(batch):
    finished = batch.episode_mask(without_truncated=True)
    expected = [[4, 5, 6, 7, 12, 13, 14, 15], [8, 9, 10, 11]]
    assert members(batch.mini_batches(finished, 2, keep_groups_whole=True)) == expected


def test_no_mini_batch_is_empty(batch):
    assert members(batch.mini_batches(torch.arange(16) > 13, 4)) == [[14], [15]]
