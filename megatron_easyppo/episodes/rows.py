"""What rank 0 knows about an episode. Its tokens stay on the node that ran it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import xxhash

from megatron_easyppo.episodes.episode import Episode


@dataclass(frozen=True)
class EpisodeRow:
    """A summary of an episode, without its tokens. A field that `Episode` also has means the same here."""

    number: int  # counts the job's episodes, in the order in which they were asked for
    node: int  # the node that holds its tokens
    prompt_id: str
    group: int
    reward: float
    truncated: bool
    error: str | None
    is_left_out: bool
    extras: dict[str, float]
    turns: int
    trajectory_count: int
    action_count: int
    observation_tokens: int
    prompt_tokens: int  # before its first action
    segment_lengths: list[int]
    actions_by_version: dict[int, int]  # by the step whose weights chose them
    text_hash: int
    call_hashes: list[int]
    source: str | None = None  # of its prompt, if metrics are logged for each source

    @classmethod
    def of(cls, episode: Episode, number: int = 0, node: int = 0) -> Self:
        segments = episode.segments
        versions = np.concatenate([np.empty(0, np.int32), *(segment.weight_versions for segment in segments)])
        return cls(
            number=number,
            node=node,
            prompt_id=episode.prompt_id,
            group=episode.group,
            reward=episode.reward,
            truncated=episode.truncated,
            error=episode.error,
            is_left_out=episode.is_left_out,
            extras=episode.extras,
            turns=episode.turns,
            trajectory_count=episode.trajectory_count,
            action_count=episode.action_count,
            observation_tokens=episode.observation_tokens,
            prompt_tokens=int(segments[0].action_mask.argmax()) if segments else 0,
            segment_lengths=[len(segment.tokens) for segment in segments],
            actions_by_version=dict(
                zip(*(own.tolist() for own in np.unique(versions, return_counts=True)), strict=True)
            ),
            text_hash=_hash(episode.text),
            call_hashes=list(map(_hash, episode.calls)),
        )


def with_sources(rows: list[EpisodeRow], by_group: Sequence[str | None]) -> list[EpisodeRow]:
    return [replace(row, source=by_group[row.group]) for row in rows] if any(by_group) else rows


def scored_only(rows: list[EpisodeRow]) -> list[EpisodeRow]:
    """Drop the episodes that are left out of training, and renumber the remaining groups from 0."""
    scored = [row for row in rows if not row.is_left_out]
    numbers = {group: number for number, group in enumerate(sorted({row.group for row in scored}))}
    return [row if row.group == numbers[row.group] else replace(row, group=numbers[row.group]) for row in scored]


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
