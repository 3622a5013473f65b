"""`eval` takes any training job's config, and keeps only what sampling and scoring need."""

import pytest
from support.ranks import OVERLAYS

from megatron_easyppo.cluster.placement import place
from megatron_easyppo.commands.evaluate.command import evaluation_config
from megatron_easyppo.config import load_config, resolve

SAMPLING = ["model.path=m", "data.eval=e", "rollout.tensor_parallel=2", "rollout.fp8=per_block", "run.seed=3"]
TRAINING = ["data.train=d", "parallel.pipeline=3", "rollout.placement=separate", "model.fp8=blockwise", "run.replay=r"]


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_settings_of_training_change_nothing(overlay):
    plain = evaluation_config(load_config(SAMPLING, "eval"))
    assert evaluation_config(load_config([f"algorithm/{overlay}", *SAMPLING, *TRAINING], "eval")) == plain
    assert (plain.run.seed, plain.rollout.fp8, plain.data.train) == (3, "per_block", [])


def test_every_gpu_has_a_rank_and_a_colocated_server():
    config = resolve(evaluation_config(load_config([*SAMPLING, *TRAINING], "eval")), on_gpus=True)
    placement = place(config, [4])
    assert (len(placement.ranks), len(placement.servers), placement.transport) == (4, 2, "ipc")
