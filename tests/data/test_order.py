"""A mix keeps its shares in every stretch, and follows from the position alone."""

from collections import Counter

import numpy as np
import pytest

from megatron_easyppo.data.order import Order

PARTS = [np.arange(7), np.arange(100, 150), np.arange(200, 203)]


@pytest.mark.parametrize("weights", [(1, 1, 1), (3, 1, 0.5), (0.7, 0.001, 0.3)])
def test_every_batch_has_the_shares_and_any_position_can_be_resumed(weights):
    whole = Order(PARTS, weights, 5).indices(0, 2000)
    for start in range(0, 1900, 37):
        batch = whole[start : start + 64]
        assert Order(PARTS, weights, 5).indices(start, 64) == batch
        counts = Counter(index // 100 for index in batch)
        assert all(abs(counts[part] - 64 * weight / sum(weights)) < 2 for part, weight in enumerate(weights))
    own = [index for index in whole if index < 100]
    assert sorted(own[:7]) == sorted(own[7:14]) == list(range(7)) and own[:7] != own[7:14]
    assert whole != Order(PARTS, weights, 6).indices(0, 2000)


def test_unmixed_data_keeps_the_order_that_stored_runs_resume_into():
    epochs = [np.random.RandomState([3, epoch]).permutation(10).tolist() for epoch in range(2)]
    assert Order([np.arange(10)], [1], 3).indices(4, 16) == epochs[0][4:] + epochs[1]
