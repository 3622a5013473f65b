"""A step's episodes as the batch that the ranks train on. All get its table from rank 0, and fetch their own tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from megatron_easyppo import event_loop
from megatron_easyppo.batch import Batch, Timeline
from megatron_easyppo.cluster.world import World
from megatron_easyppo.episodes.archive import Archive
from megatron_easyppo.episodes.dealing import Dealer
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.nodes import EpisodeNodes, Fetcher
from megatron_easyppo.episodes.rows import EpisodeRow, scored_only
from megatron_easyppo.episodes.source import EpisodeSource
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.checkpoints import Progress
from megatron_easyppo.team import Team

type FromLeader = Callable[[Callable[[], Any]], Any]  # rank 0 computes, and every rank gets the result or the error


@dataclass(frozen=True)
class Table:
    """What every rank is told about a batch's episodes. Each tensor has a row for each episode."""

    groups: Tensor
    truncated: Tensor
    observation_tokens: Tensor
    places: Tensor  # [episodes, 2] the node that holds each, and its number
    teams: Tensor  # the team that trains on each

    @classmethod
    def of(cls, rows: list[EpisodeRow], teams: np.ndarray) -> Self:
        places = torch.tensor([(row.node, row.number) for row in rows])
        return cls(*_columns(rows), places, torch.from_numpy(teams))


@dataclass(frozen=True)
class Rollout:
    """A step's batch, with the metrics of its sampling."""

    batch: Batch
    prompt_ids: list[str]  # by the batch's groups
    metrics: dict[str, float]
    progress: Progress  # the run's progress once it has trained on the batch


class Tables:
    """Turns the source's episodes into the tables that `Batches` sends to all ranks. It runs on rank 0."""

    def __init__(self, source: EpisodeSource, nodes: EpisodeNodes, archive: Archive, dealer: Dealer) -> None:
        self.source = source
        self._nodes = nodes
        self._archive = archive
        self._dealer = dealer
        self._previous: list[EpisodeRow] = []  # the last step's episodes, which the nodes still hold

    def take_early(self, progress: Progress) -> Table | None:
        rows = self.source.take_early(progress)
        return Table.of(rows, self._dealer.deal_early(rows)) if rows else None

    def collect(self, progress: Progress, spared_steps: range) -> tuple[Table, list[str], dict[str, float], Progress]:
        step, draw = progress.step + 1, self.source.collect(progress)
        if not (rows := scored_only(draw.episodes)):
            first = draw.episodes[0]
            raise UserError(f"no episode of step {step} has a reward to train on; for {first.prompt_id}: {first.error}")
        self._archive.keep(step, draw.episodes, spared_steps)  # which first finishes writing the previous ones
        event_loop.run(self._nodes.forget(self._previous + draw.discarded))
        self._previous = draw.episodes
        prompt_ids = list({row.group: row.prompt_id for row in rows}.values())
        after = Progress(step, progress.data_position + draw.prompts_used)
        return Table.of(rows, self._dealer.deal(rows)), prompt_ids, draw.metrics, after


class Batches:
    """Gives each rank its share of a step's batch.

    Every rank calls every method, and each method concerns the step after `progress`. Only rank 0 has `tables`.
    """

    def __init__(
        self, world: World, from_leader: FromLeader, tables: Tables | None, fetcher: Fetcher, team: Team | None
    ) -> None:
        self._world = world
        self._from_leader = from_leader
        self._tables: Any = tables
        self._fetcher = fetcher
        self._team = team

    def prefetch(self, progress: Progress) -> None:
        if self._tables:
            self._tables.source.prefetch(progress)

    def early_parts(self, progress: Progress) -> Iterator[Batch]:
        """Yield batches of the episodes that finish while the rest of the step's batch is being sampled."""
        while table := self._from_leader(lambda: self._tables.take_early(progress)):
            yield self._fetch(table)

    def collect(self, progress: Progress, spared_steps: range = range(0)) -> Rollout:
        """Wait for the whole batch, and save it in the run folder. The saved batches of `spared_steps` are kept."""
        table, *others = self._from_leader(lambda: self._tables.collect(progress, spared_steps))
        return Rollout(self._fetch(table), *others)

    def _fetch(self, table: Table) -> Batch:
        own = (table.teams == (self._team.index if self._team else 0)).nonzero()[:, 0]
        episodes: list[Episode] = []
        # So that all ranks hear of a lost node, and can save together.
        self._world.on_all(
            lambda: episodes.extend(self._fetcher.get("fetch_without_texts", table.places[own].tolist()))
        )
        held = dict(zip(own.tolist(), episodes, strict=True))
        return _batch(held, table.groups, table.truncated, table.observation_tokens, self._team)


def to_batch(episodes: list[Episode]) -> Batch:
    """A batch that is not divided among teams, so that every rank holds all of it."""
    return _batch(dict(enumerate(episodes)), *_columns(episodes), team=None)


def _columns(episodes: Sequence[Episode | EpisodeRow]) -> tuple[Tensor, Tensor, Tensor]:
    return (
        torch.tensor([episode.group for episode in episodes]),
        torch.tensor([episode.truncated for episode in episodes]),
        torch.tensor([episode.observation_tokens for episode in episodes]),
    )


def _batch(
    held: Mapping[int, Episode], groups: Tensor, truncated: Tensor, observation_tokens: Tensor, team: Team | None
) -> Batch:
    segments = [segment for episode in held.values() for segment in episode.segments]

    def joined(field: str, dtype: type) -> Tensor:
        arrays: list[np.ndarray] = [np.empty(0, dtype), *(getattr(segment, field) for segment in segments)]
        return torch.from_numpy(np.concatenate(arrays, dtype=dtype))

    return Batch(
        tokens=joined("tokens", np.int32),
        action_mask=joined("action_mask", bool),
        segment_lengths=torch.tensor([len(segment.tokens) for segment in segments], dtype=torch.int64),
        segment_episodes=torch.tensor([index for index, own in held.items() for _ in own.segments], dtype=torch.int64),
        rewards=joined("rewards", np.float32),
        sampler_logprobs=joined("logprobs", np.float32),
        groups=groups,
        truncated=truncated,
        observation_tokens=observation_tokens,
        timelines={index: _timeline(episode) for index, episode in held.items() if episode.trajectory_count > 1},
        team=team,
        segment_experts={index: own.experts for index, own in enumerate(segments) if own.experts is not None},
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
