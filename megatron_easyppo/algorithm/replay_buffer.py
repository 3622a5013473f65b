"""Earlier steps' episodes, drawn as in prioritised experience replay (Schaul et al., arXiv 1511.05952)."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save
from torch import Tensor

from megatron_easyppo.batch import Batch, Timeline
from megatron_easyppo.config import Config
from megatron_easyppo.losses.advantages import Targets
from megatron_easyppo.trainer.memory import REPLAYED_EPISODE_BYTES

log = logging.getLogger(__name__)

_FILE = "episodes.safetensors"
_LEAST_PRIORITY = 1e-3  # of the reward range, so that an episode that the critic once fitted can still be drawn


@dataclass
class Entry:
    episode: Batch
    step: int  # that sampled it
    noise_weight: float  # from its group, which is not drawn with it
    error: float  # the critic's mean absolute error, when it last saw the episode

    @property
    def bytes(self) -> int:
        return REPLAYED_EPISODE_BYTES + sum(tensor.nbytes for tensor in _tensors_of(self.episode).values())


@dataclass(frozen=True)
class Draw:
    entries: list[Entry]  # one may occur several times
    batch: Batch
    importance_weights: Tensor  # [episodes] at most 1

    def record_errors(self, targets: Targets) -> None:
        for entry, error in zip(self.entries, _mean_errors(self.batch, targets), strict=True):
            entry.error = error


class ReplayBuffer:
    """Every rank holds all of it, as it does a batch, and calls every method."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._entries: deque[Entry] = deque()  # the oldest first
        self._has_warned = False

    def add(self, step: int, batch: Batch, episodes: Tensor, targets: Targets) -> dict[str, float]:
        """Keep the selected episodes, and drop those that are too old or that there is no room for. Returns metrics."""
        if not self._config.replay_buffer.steps:
            return {}
        errors, weights = _mean_errors(batch, targets), batch.by_episode(targets.critic_weights)
        for index in episodes.nonzero()[:, 0].tolist():
            self._entries.append(Entry(batch.episode(index), step, float(weights[index][0]), errors[index]))
        self._drop_the_oldest(step + 1)
        return {"replay_buffer/episodes": len(self._entries)}

    def draw(self, step: int) -> Draw | None:
        """With replacement. None while there is nothing to draw."""
        options = self._config.replay_buffer
        if not (entries := [entry for entry in self._entries if entry.step >= step - options.steps]):
            return None
        lowest, highest = self._config.task.reward_range
        errors = np.array([entry.error for entry in entries])
        priorities = (errors + _LEAST_PRIORITY * (highest - lowest)) ** options.priority_exponent
        chances = priorities / priorities.sum()
        generator = np.random.default_rng([self._config.run.seed, step])
        # In the buffer's order, which keeps episodes with a common prompt side by side.
        chosen = np.sort(generator.choice(len(entries), self._config.replayed_per_step, p=chances))
        weights = (len(entries) * chances[chosen]) ** -options.importance_exponent
        drawn = [entries[index] for index in chosen]
        batch = Batch.of_episodes([entry.episode for entry in drawn])
        return Draw(drawn, batch, torch.tensor(weights / weights.max(), dtype=torch.float32))

    def _drop_the_oldest(self, next_step: int) -> None:
        options = self._config.replay_buffer
        while self._entries and self._entries[0].step < next_step - options.steps:
            self._entries.popleft()
        excess = self.snapshot_bytes - options.max_megabytes * 2**20
        if excess > 0 and not self._has_warned:
            self._has_warned = True
            log.warning(
                "the episodes of %d steps exceed replay_buffer.max_megabytes (%g), so the buffer keeps only the latest",
                *(options.steps, options.max_megabytes),
            )
        while excess > 0:
            excess -= self._entries.popleft().bytes

    @property
    def counters(self) -> dict[str, int]:
        return {"episodes": len(self._entries)}

    @property
    def snapshot_bytes(self) -> int:
        return sum(entry.bytes for entry in self._entries)

    def snapshot(self) -> Callable[[Path], None]:
        """The result writes the buffer as it is now. Only rank 0's writes anything."""
        if dist.get_rank() or not self._entries:
            return lambda folder: None
        tensors = _tensors_of(Batch.of_episodes([entry.episode for entry in self._entries]))
        rows = [(entry.step, entry.noise_weight, entry.error) for entry in self._entries]
        tensors["entries"] = torch.tensor(rows, dtype=torch.float64)

        def write(folder: Path) -> None:
            (folder / _FILE).write_bytes(save(tensors))

        return write

    def restore(self, folder: Path, counters: dict[str, int], step: int) -> None:
        """From the checkpoint of `step`, within the limits of the present config."""
        if not counters["episodes"]:
            return
        tensors = load_file(folder / _FILE)
        timelines = {
            index: Timeline(*(tensors[f"{field.name} {index}"].numpy() for field in fields(Timeline)))
            for index in range(counters["episodes"])
            if f"turn_lengths {index}" in tensors
        }
        batch = Batch(**{f.name: tensors[f.name] for f in fields(Batch) if f.name != "timelines"}, timelines=timelines)
        for index, (sampled_in, noise_weight, error) in enumerate(tensors["entries"].tolist()):
            self._entries.append(Entry(batch.episode(index), int(sampled_in), noise_weight, error))
        self._drop_the_oldest(step + 1)


def _mean_errors(batch: Batch, targets: Targets) -> list[float]:
    return (batch.sum_by_episode((targets.returns - targets.values).abs()) / batch.episode_action_counts).tolist()


def _tensors_of(batch: Batch) -> dict[str, Tensor]:
    tensors = {field.name: getattr(batch, field.name) for field in fields(Batch) if field.name != "timelines"}
    for index, timeline in batch.timelines.items():
        tensors |= {f"{field.name} {index}": torch.tensor(getattr(timeline, field.name)) for field in fields(Timeline)}
    return tensors
