"""Which GPUs the trainer and the servers take."""

import pytest
from support.ranks import config_from

from megatron_easyppo.cluster.placement import Placement, place
from megatron_easyppo.errors import UserError

VLLM = {"rollout.engine": "vllm"}
SEPARATE = VLLM | {"rollout.placement": "separate"}


@pytest.mark.parametrize(
    ("gpus", "settings", "ranks", "servers"),
    [
        (0, {"parallel.pipeline": 2}, [None, None], []),
        (0, VLLM | {"parallel.data": 2}, [None, None], [[]]),
        (1, VLLM, [0], [[0]]),
        (4, VLLM | {"parallel.tensor": 2, "rollout.tensor_parallel": 2}, [0, 1, 2, 3], [[0, 1], [2, 3]]),
        (4, SEPARATE | {"rollout.replicas": 2}, [0, 1], [[2], [3]]),
        (4, {"rollout.engine": "transformers", "parallel.data": 1}, [0], []),
    ],
)
def test_placement(gpus, settings, ranks, servers):
    assert place(config_from(settings), gpus) == Placement(ranks, servers)


@pytest.mark.parametrize(
    ("gpus", "settings", "message"),
    [
        (1, SEPARATE, "has 0 GPUs after 1 go to rollouts"),
        (3, VLLM | {"parallel.tensor": 2}, "has 3 GPUs"),
        (2, VLLM | {"parallel.data": 4}, "is 4, but the trainer has 2"),
        (2, VLLM | {"rollout.tensor_parallel": 4}, "there are 2 GPUs"),
    ],
)
def test_what_does_not_fit_is_refused(gpus, settings, message):
    with pytest.raises(UserError, match=message):
        place(config_from(settings), gpus)
