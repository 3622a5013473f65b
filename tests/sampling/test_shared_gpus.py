"""A trainer that leaves vLLM no room saves and stops. On a CPU, the driver's readings are supplied."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from support.ranks import RankFailed, config_from, launch_of, layout, on_ranks, train
from support.runs import SCHEDULE, STEPS, final_state

from megatron_easyppo.sampling.shared_gpus import SharedGpus

GIB = 2**30


def on_one_gpu(launch):
    on_gpu = [replace(device, gpu=0) for device in launch.placement.ranks]
    return replace(launch, placement=replace(launch.placement, ranks=on_gpu))


def hoard_from_step(step, job):
    """Rank 1 alone keeps 25 GiB after the actor's update in that step, where vLLM has left 12."""

    def has_hoarded():
        return job.world.rank == 1 and job.actor.optimizer.updates + job.config.critic_only_steps >= step

    torch.cuda.ipc_collect = lambda: None
    torch.cuda.mem_get_info = lambda: (11 * GIB, 80 * GIB)
    torch.cuda.memory_allocated = lambda: GIB // 2
    torch.cuda.memory_reserved = lambda: 25 * GIB if has_hoarded() else GIB
    hand_over = SharedGpus(on_one_gpu(launch_of(job.config, Path())), job.world).hand_over
    SharedGpus.hand_over = lambda _: hand_over()


@pytest.mark.parametrize("step", [3, STEPS])
def test_the_step_is_finished_and_saved_and_the_figures_are_given(settings, unbroken, step):
    # Only an evaluation needs the last step's weights in the sampler.
    settings |= SCHEDULE | layout(pipeline=2) | {"run.save_every": 0, "eval.every": STEPS}
    figures = "trainer rank 1 on here has 25.0 GiB reserved, of which 0.5 GiB hold tensors, but vLLM leaves only 12.0"
    with pytest.raises(RankFailed, match=f"{figures} of the GPU's 80.0 GiB.*\n.* is saved"):
        train(settings, partial(hoard_from_step, step))
    assert [path.name for path in (settings["run.dir"] / "checkpoints").iterdir()] == [f"step_{step:06}"]
    train(settings)
    torch.testing.assert_close(final_state(settings["run.dir"]), final_state(unbroken), atol=1e-3, rtol=0)


def reserved_beside_a_survivor(world, launch):
    """A small tensor that outlives a large one would hold on to all of a fixed segment."""
    gpus = SharedGpus(launch, world)
    large = torch.empty(4 * GIB, dtype=torch.uint8, device=world.device)
    del large
    survivor = torch.empty(4 * 2**20, dtype=torch.uint8, device=world.device)
    gpus.hand_over()
    return torch.cuda.memory_reserved() - survivor.nbytes


@pytest.mark.gpu
def test_expandable_segments_give_back_what_fixed_ones_keep(tmp_path, monkeypatch):
    launch = on_one_gpu(launch_of(config_from({}), tmp_path))
    kept = {}
    for expandable in (False, True):
        monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:{expandable}")
        kept[expandable] = on_ranks(1, reserved_beside_a_survivor, launch, gpus=True)
    assert kept[True] < GIB / 8 and kept[False] > 3 * GIB
