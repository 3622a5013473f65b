"""Earlier steps' episodes, drawn as in prioritised experience replay (Schaul et al., arXiv 1511.05952)."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from megatron_easyppo.batch import JOINED_FIELDS, Batch, Timeline
from megatron_easyppo.config import Config
from megatron_easyppo.losses.advantages import Targets
from megatron_easyppo.team import Team
from megatron_easyppo.trainer.memory import REPLAYED_EPISODE_BYTES

log = logging.getLogger(__name__)

_TABLE_FILE = "table.safetensors"
_LEAST_PRIORITY = 1e-3  # of the reward range, so that an episode that the critic once fitted can still be drawn


@dataclass
class Entry:
    step: int  # the step that sampled it
    team: int  # the team that holds its tokens
    bytes: int
    truncated: bool
    observation_tokens: int
    noise_weight: float  # from its group, which is not drawn with it
    error: float  # the critic's mean absolute error, when it last saw the episode
    episode: Batch | None = None  # its tokens, which only its team has


@dataclass(frozen=True)
class Draw:
    entries: list[Entry]  # one may occur several times
    batch: Batch
    importance_weights: Tensor  # [episodes] at most 1

    def record_errors(self, targets: Targets) -> None:
        for entry, error in zip(self.entries, _mean_errors(self.batch, targets), strict=True):
            entry.error = error


class ReplayBuffer:
    """Keeps earlier steps' episodes, and draws from them by the critic's error.

    Every rank has an entry for each episode, and calls every method. Tokens stay with the team that trained on them.
    """

    def __init__(self, config: Config, team: Team | None = None) -> None:
        self._config = config
        self._team = team
        self._own_team = team.index if team else 0
        self._entries: deque[Entry] = deque()  # the oldest first
        self._has_warned = False

    def add(self, step: int, batch: Batch, episodes: Tensor, targets: Targets) -> dict[str, float]:
        """Keep the selected episodes, and drop those that are too old or that there is no room for. Returns metrics."""
        if not self._config.replay_buffer.steps:
            return {}
        held = {index: batch.episode(index) for index in batch.held_episodes.tolist()}
        sizes = [sum(tensor.nbytes for tensor in _tensors_of(episode).values()) for episode in held.values()]
        columns = (
            batch.for_all_episodes(torch.full_like(batch.held_episodes, self._own_team)),
            batch.for_all_episodes(torch.tensor(sizes, dtype=torch.int64)) + REPLAYED_EPISODE_BYTES,
            batch.truncated,
            torch.as_tensor(batch.observation_tokens).expand_as(batch.groups),
            batch.for_all_episodes(targets.critic_weights[batch.first_actions]),
        )
        rows = list(zip(*(column.tolist() for column in columns), _mean_errors(batch, targets), strict=True))
        for index in episodes.nonzero()[:, 0].tolist():
            self._entries.append(replace(Entry(step, *rows[index]), episode=held.get(index)))
        self._drop_the_oldest(step + 1)
        return {"replay_buffer/episodes": len(self._entries)}

    def draw(self, step: int) -> Draw | None:
        """Draw the step's episodes, with replacement. Returns None while there is nothing to draw."""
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
        batch = Batch.of_episodes(
            {index: entry.episode for index, entry in enumerate(drawn) if entry.episode},
            torch.tensor([entry.truncated for entry in drawn]),
            torch.tensor([entry.observation_tokens for entry in drawn]),
            self._team,
        )
        return Draw(drawn, batch, torch.tensor(weights / weights.max(), dtype=torch.float32))

    def _drop_the_oldest(self, next_step: int) -> None:
        options = self._config.replay_buffer
        while self._entries and self._entries[0].step < next_step - options.steps:
            self._entries.popleft()
        excess = sum(entry.bytes for entry in self._entries) - options.max_megabytes * 2**20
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
        return sum(entry.bytes for entry in self._entries if entry.episode)

    def snapshot(self) -> Callable[[Path], None]:
        """Return a function that writes the buffer as it is now into a folder.

        Rank 0 writes the table of entries, and each team's first rank writes that team's episodes.
        """
        files = {}
        if dist.get_rank() == 0:
            rows = [astuple(replace(entry, episode=None))[:-1] for entry in self._entries]
            files[_TABLE_FILE] = {"entries": torch.tensor(rows, dtype=torch.float64)}
        if self._team.is_led_here if self._team else dist.get_rank() == 0:
            files[_file_of(self._own_team)] = {
                f"{index} {name}": tensor
                for index, entry in enumerate(self._entries)
                for name, tensor in (_tensors_of(entry.episode) if entry.episode else {}).items()
            }

        def write(folder: Path) -> None:
            for name, tensors in files.items():
                (folder / name).write_bytes(save(tensors))

        return write

    def restore(self, folder: Path, step: int) -> None:
        """Load the buffer from the checkpoint of `step`, within the present limits, for any number of teams."""
        teams = self._team.count if self._team else 1
        saved_by: dict[int, list[int]] = defaultdict(list)  # the indices of the entries that this team takes
        for index, row in enumerate(load_file(folder / _TABLE_FILE)["entries"].tolist()):
            sampled_in, team, size, truncated, observation_tokens = map(int, row[:5])
            self._entries.append(Entry(sampled_in, team % teams, size, bool(truncated), observation_tokens, *row[5:]))
            if team % teams == self._own_team:
                saved_by[team].append(index)
        for team, indices in saved_by.items():
            with safe_open(folder / _file_of(team), "pt") as file:
                names = set(file.keys())
                for index in indices:
                    self._entries[index].episode = _read_episode(file, index, names)
        self._drop_the_oldest(step + 1)


def _file_of(team: int) -> str:
    """A team's file name. It has the form of a model's per-rank files, so that the ranks share the hashing."""
    return f"__{team}_0.safetensors"


def _mean_errors(batch: Batch, targets: Targets) -> list[float]:
    return (batch.sum_by_episode((targets.returns - targets.values).abs()) / batch.episode_action_counts).tolist()


def _tensors_of(episode: Batch) -> dict[str, Tensor]:
    tensors = {name: getattr(episode, name) for name in JOINED_FIELDS}
    if timeline := episode.timelines.get(0):
        tensors |= {field.name: torch.tensor(getattr(timeline, field.name)) for field in fields(Timeline)}
    return tensors | {f"experts {segment}": torch.from_numpy(own) for segment, own in episode.segment_experts.items()}


def _read_episode(file: Any, index: int, names: set[str]) -> Batch:
    """The inverse of `_tensors_of`. The fields that the episode's `Entry` holds get placeholders."""
    tensors = {name: file.get_tensor(f"{index} {name}").clone() for name in JOINED_FIELDS}
    turns = (file.get_tensor(f"{index} {field.name}").numpy().copy() for field in fields(Timeline))
    experts = [(segment, f"{index} experts {segment}") for segment in range(len(tensors["segment_lengths"]))]
    return Batch(
        **tensors,
        segment_episodes=torch.zeros_like(tensors["segment_lengths"]),
        groups=torch.tensor([0]),
        truncated=torch.tensor([False]),
        timelines={0: Timeline(*turns)} if f"{index} turn_lengths" in names else {},
        segment_experts={segment: file.get_tensor(name).numpy().copy() for segment, name in experts if name in names},
    )
