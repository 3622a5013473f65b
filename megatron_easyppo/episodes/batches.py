"""A step's episodes as the batch that every rank trains on. Rank 0 has the source, and the others get the result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from megatron_easyppo.batch import Batch, Timeline
from megatron_easyppo.episodes.archive import Archive
from megatron_easyppo.episodes.episode import Episode, scored_only
from megatron_easyppo.episodes.source import EpisodeSource
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.checkpoints import Progress

type FromLeader = Callable[[Callable[[], Any]], Any]  # rank 0 computes, and every rank gets the result or the error


@dataclass(frozen=True)
class Rollout:
    batch: Batch
    prompt_ids: list[str]  # by the batch's groups
    metrics: dict[str, float]
    progress: Progress  # the run's, once it has trained on the batch


class Batches:
    """Every rank calls every method. Each concerns the step after `progress`."""

    def __init__(self, from_leader: FromLeader, source: EpisodeSource | None, archive: Archive | None) -> None:
        self._from_leader = from_leader
        self._source = source
        self._archive = archive

    def prefetch(self, progress: Progress) -> None:
        if self._source:
            self._source.prefetch(progress)

    def early_parts(self, progress: Progress) -> Iterator[Batch]:
        """Episodes that have finished while the rest of their batch is being sampled."""
        while part := self._from_leader(lambda: self._take_early(progress)):
            yield part

    def collect(self, progress: Progress, spared_steps: range = range(0)) -> Rollout:
        """The episodes are also kept in the run folder, where those of `spared_steps` outlast their time."""
        return self._from_leader(lambda: self._collect(progress, spared_steps))

    def _take_early(self, progress: Progress) -> Batch | None:
        assert self._source
        episodes = self._source.take_early(progress)
        return to_batch(episodes) if episodes else None

    def _collect(self, progress: Progress, spared_steps: range) -> Rollout:
        assert self._source and self._archive
        step, draw = progress.step + 1, self._source.collect(progress)
        if not (episodes := scored_only(draw.episodes)):
            first = draw.episodes[0]
            raise UserError(f"no episode of step {step} has a reward to train on; for {first.prompt_id}: {first.error}")
        self._archive.keep(step, draw.episodes, spared_steps)
        prompt_ids = list({episode.group: episode.prompt_id for episode in episodes}.values())
        after = Progress(step, progress.data_position + draw.prompts_used)
        return Rollout(to_batch(episodes), prompt_ids, draw.metrics, after)


def to_batch(episodes: list[Episode]) -> Batch:
    segments = [segment for episode in episodes for segment in episode.segments]

    def joined(field: str, dtype: type) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([getattr(segment, field) for segment in segments], dtype=dtype))

    return Batch(
        tokens=joined("tokens", np.int32),
        action_mask=joined("action_mask", bool),
        segment_lengths=torch.tensor([len(segment.tokens) for segment in segments]),
        segment_episodes=torch.tensor([index for index, episode in enumerate(episodes) for _ in episode.segments]),
        rewards=joined("rewards", np.float32),
        sampler_logprobs=joined("logprobs", np.float32),
        groups=torch.tensor([episode.group for episode in episodes]),
        truncated=torch.tensor([episode.truncated for episode in episodes]),
        observation_tokens=torch.tensor([episode.observation_tokens for episode in episodes]),
        timelines={index: _timeline(episode) for index, episode in enumerate(episodes) if episode.trajectory_count > 1},
    )


def _timeline(episode: Episode) -> Timeline:
    segments = episode.segments
    first_turns = np.cumsum([0, *(len(segment.turn_numbers) for segment in segments)])
    ends_trajectory = np.zeros(first_turns[-1], bool)
    # The first trajectory's start, less one, marks the last turn of all.
    ends_trajectory[first_turns[:-1][[not segment.is_continuation for segment in segments]] - 1] = True
    return Timeline(
        turn_lengths=np.concatenate([segment.turn_lengths for segment in segments]),
        turn_numbers=np.concatenate([segment.turn_numbers for segment in segments]),
        ends_trajectory=ends_trajectory,
    )
