"""The memory that a running job's updates take, logged beside what was predicted."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_easyppo.cluster.world import World
from megatron_easyppo.config import Config
from megatron_easyppo.trainer.memory import TrainerMemory, reward_model_of, trained_models
from megatron_easyppo.weights.folder import ModelFolder

log = logging.getLogger(__name__)


class MemoryWatch:
    """Measures the peak memory of each phase. Every rank builds it before its models.

    torch keeps no memory statistics on a CPU, so there it measures how much the process's resident memory has grown.
    """

    def __init__(self, models: dict[str, ModelFolder], config: Config, world: World) -> None:
        self._world, self._on_gpu = world, world.device.type == "cuda"
        trained = trained_models(
            config, models["actor"].architecture, models.get("critic", models["actor"]).architecture
        )
        # On a CPU the reward model is already loaded, so it is no part of the process's growth.
        reward_model = reward_model_of(config) if self._on_gpu else None
        memory = TrainerMemory.of(trained, config, dist.get_world_size(), self._on_gpu, reward_model)
        self._predicted = {name: peaks.max() for name, peaks in memory.updates.items()}
        self._logged = dict.fromkeys(self._predicted, 0)
        self._before = _process_bytes("VmRSS")
        self.highest = 0  # this rank's peak over all phases

    @contextmanager
    def measuring(self, phase: str) -> Iterator[None]:
        """Logs a phase's first peak, and each that is a quarter above both the prediction and the last one logged."""
        self.reset_peak()
        yield
        self.highest = max(self.highest, self.peak())
        if phase in self._predicted and (peak := max(self._world.on_all(self.peak))) > 1.25 * self._logged[phase]:
            self._logged[phase] = max(peak, self._predicted[phase])
            log.info(
                "%s memory: measured %.3g GiB %s, predicted %.3g GiB for an update on responses at the length limit",
                *(phase, peak / 2**30, "of tensors" if self._on_gpu else "of growth", self._predicted[phase] / 2**30),
            )

    def reset_peak(self) -> None:
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated() if self._on_gpu else _process_bytes("VmHWM") - self._before


def _process_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0
