"""Which nodes and GPUs the trainer and the servers take."""

from collections import Counter
from itertools import batched

import pytest
from support.ranks import config_from, layout

from megatron_easyppo.cluster.placement import Device, place
from megatron_easyppo.errors import UserError

VLLM = {"rollout.engine": "vllm"}
SEPARATE = VLLM | {"rollout.placement": "separate"}
SPANNING = {"rollout.tensor_parallel": 2, "rollout.nodes_per_server": 2}


def spelt(devices):
    """Write devices as in "a0 b3": each node's letter, and the GPU's index unless the device is a CPU."""
    return " ".join(f"{'abcd'[device.node]}{'' if device.gpu is None else device.gpu}" for device in devices)


@pytest.mark.parametrize(
    ("gpus", "settings", "ranks", "servers", "transport"),
    [
        ([0], {"parallel.pipeline": 2}, "a a", [], "files"),
        ([0], VLLM | {"parallel.data": 2}, "a a", ["a"], "files"),
        ([0, 0], VLLM, "a b", ["b"], "files"),
        ([0, 0], SEPARATE, "a", ["b"], "gloo"),
        ([0, 0], SEPARATE | layout(2, 2) | {"rollout.replicas": 2}, "a a b b", ["b", "a"], "gloo"),
        ([1], VLLM, "a0", ["a0"], "ipc"),
        ([1], VLLM | {"rollout.sync_via_files": True}, "a0", ["a0"], "files"),
        ([2], VLLM | {"parallel.data": 1}, "a0", ["a0", "a1"], "files"),
        ([4], VLLM | {"parallel.tensor": 2, "rollout.tensor_parallel": 2}, "a0 a1 a2 a3", ["a0 a1", "a2 a3"], "ipc"),
        ([4], SEPARATE, "a0 a1 a2", ["a3"], "nccl"),
        ([4], SEPARATE | {"rollout.replicas": 2}, "a0 a1", ["a2", "a3"], "nccl"),
        ([4], {"rollout.engine": "transformers", "parallel.data": 1}, "a0", [], "ipc"),
        ([2, 2], SEPARATE, "a0 a1", ["b0", "b1"], "nccl"),
        ([2, 2], SEPARATE | {"parallel.data": 1}, "a0", ["a1", "b0", "b1"], "nccl"),
        ([4, 4], SEPARATE | {"rollout.tensor_parallel": "[1, 4, 1]"}, "a0 a1", ["a2", "a3", "b0 b1 b2 b3"], "nccl"),
        ([2, 2], VLLM | {"rollout.tensor_parallel": 4}, "a0 a1 b0 b1", ["a0 a1 b0 b1"], "ipc"),
        ([2, 2, 2, 2], SEPARATE | {"rollout.tensor_parallel": 4}, "a0 a1 b0 b1", ["c0 c1 d0 d1"], "nccl"),
        ([2, 2], VLLM | SPANNING, "a0 a1 b0 b1", ["a0 b0", "a1 b1"], "ipc"),
        ([0, 0], VLLM | SPANNING, "a b", ["a b"], "files"),
    ],
)
def test_placement(gpus, settings, ranks, servers, transport):
    placement = place(config_from(settings), gpus)
    assert (spelt(placement.ranks), [spelt(server) for server in placement.servers]) == (ranks, servers)
    assert placement.transport == transport


@pytest.mark.parametrize("nodes", range(1, 65))
def test_from_1_to_64_nodes_every_gpu_works_and_no_group_leaves_its_node(nodes):
    every_gpu = Counter(Device(node, gpu) for node in range(nodes) for gpu in range(8))
    for tensor, pipeline, width in [(1, 1, 1), (2, 2, 4), (4, 1, 4), (2, 1, 2), (8, nodes, 8)]:
        sizes = {"parallel.tensor": tensor, "parallel.pipeline": pipeline, "rollout.tensor_parallel": width}
        placements = [place(config_from(VLLM | sizes), [8] * nodes)]
        assert Counter(placements[0].ranks) == Counter(d for s in placements[0].servers for d in s) == every_gpu
        if tensor < 8:
            placements.append(apart := place(config_from(SEPARATE | sizes), [8] * nodes))
            assert Counter(apart.ranks) + Counter(d for s in apart.servers for d in s) == every_gpu
            assert len(apart.servers) == (nodes // 2 * 8 // width or 1)
        for placement in placements:
            assert placement.ranks[0] == Device(0, 0) and {len(server) for server in placement.servers} == {width}
            for group in [*placement.servers, *batched(placement.ranks, tensor)]:
                assert len({device.node for device in group}) == 1


@pytest.mark.parametrize(
    ("gpus", "settings", "message"),
    [
        ([1], SEPARATE, "has 0 GPUs after 1 go to rollouts"),
        ([3], VLLM | {"parallel.tensor": 2}, "has 3 GPUs"),
        ([2], VLLM | {"parallel.data": 4}, "has 4 ranks, but the trainer has 2"),
        ([2], VLLM | {"rollout.tensor_parallel": 4}, "there are 2 GPUs"),
        ([4, 2, 2], VLLM | {"rollout.tensor_parallel": 8}, "needs 4 free ones on each of 2 node"),
        ([4, 4], VLLM | {"rollout.tensor_parallel": 3, "rollout.nodes_per_server": 2}, "must divide"),
        ([0], VLLM | {"rollout.tensor_parallel": 2, "rollout.nodes_per_server": 2}, "the job's 1 node"),
        ([6, 6], VLLM | {"parallel.tensor": 4}, r"straddle the nodes \[0, 1\]"),
        ([4, 4], VLLM | {"parallel.data": 4}, "no trainer rank to hand it weights"),
        ([4, 4], SEPARATE | {"rollout.sync_via_files": True}, "no trainer rank to hand it weights"),
        ([4, 4], VLLM | {"parallel.data": 4, "rollout.replicas": 4}, r"rank \[1\] would be idle"),
        ([4, 6], SEPARATE | {"rollout.tensor_parallel": 4, "rollout.replicas": 2}, "all of node 0"),
        ([4, 0], VLLM, "node 1 has no GPU"),
    ],
)
def test_what_does_not_fit_is_refused(gpus, settings, message):
    with pytest.raises(UserError, match=message):
        place(config_from(settings), gpus)
