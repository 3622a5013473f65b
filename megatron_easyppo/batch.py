"""A step's scored episodes as flat tensors, the form in which the ranks hold them."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from megatron_easyppo.team import Team

# The fields that are laid end to end when episodes are joined.
JOINED_FIELDS = {
    "tokens": torch.int32,
    "action_mask": torch.bool,
    "segment_lengths": torch.int64,
    "rewards": torch.float32,
    "sampler_logprobs": torch.float32,
}


def expert_index_type(experts: int) -> type:
    return np.uint8 if experts <= 256 else np.int16


@dataclass(frozen=True)
class Timeline:
    """The order in which the turns of an episode with several trajectories were taken.

    The arrays list the turns in the order in which their actions are stored.
    """

    turn_lengths: np.ndarray  # [turns] in actions
    turn_numbers: np.ndarray  # [turns] from 0, in the order in which they ended
    ends_trajectory: np.ndarray  # [turns] true for the last turn of each trajectory

    @cached_property
    def last_actions(self) -> np.ndarray:
        """[turns] The index of each turn's last action among the episode's actions."""
        return self.turn_lengths.cumsum() - 1


@dataclass(frozen=True)
class Batch:
    """The scored episodes of one step.

    An episode is one or more consecutive segments, and the models see each segment as a sequence of its own.

    An action is a token that the policy sampled; a segment never begins with one. Prompts and observations have no
    slot in a per-action tensor, so they cannot reach a loss or count as time steps.

    Failed episodes are left out, so groups may differ in size, down to a single episode.

    With a `team`, tensors of [episodes] are the table of the whole batch, which every rank has. Those of [tokens],
    [segments] and [actions] cover only the episodes that this team holds, which may be none. Every rank must then
    build the batch, and call the methods that add up over teams, together.
    """

    tokens: Tensor  # [tokens] every segment, end to end
    action_mask: Tensor  # [tokens]
    segment_lengths: Tensor  # [segments]
    segment_episodes: Tensor  # [segments] ascending
    rewards: Tensor  # [actions]
    sampler_logprobs: Tensor  # [actions]
    groups: Tensor  # [episodes] which of the step's prompts each episode answers, ascending
    truncated: Tensor  # [episodes]
    observation_tokens: Tensor | int = 0  # [episodes] what counts towards the length limit beside the actions
    # By episode. One without a timeline is a single trajectory, whose actions are listed in the order of time.
    timelines: Mapping[int, Timeline] = field(default_factory=dict)
    team: Team | None = None  # None if every rank holds the whole batch
    # By segment, where the sampler has reported them: [tokens before its last action, layers, experts for each token]
    segment_experts: Mapping[int, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.team:  # cache these now, so that no later use of them waits for other ranks
            _ = self.episode_action_counts, self.episode_rewards

    def total(self, own: Tensor) -> Tensor:
        """The sum over all teams of what each has computed from its own episodes."""
        return self.team.total(own) if self.team else own

    @cached_property
    def held_episodes(self) -> Tensor:
        """The indices of the episodes whose tokens this team holds, in ascending order."""
        return self.segment_episodes.unique_consecutive()

    @cached_property
    def segment_tokens(self) -> list[np.ndarray]:
        return [own.numpy() for own in self.tokens.split(self.segment_lengths.tolist())]

    @cached_property
    def segment_masks(self) -> list[np.ndarray]:
        return [own.numpy() for own in self.action_mask.split(self.segment_lengths.tolist())]

    @cached_property
    def segment_digests(self) -> list[bytes]:
        """A hash of each segment. Segments that give a model the same input have the same hash."""
        pairs = zip(self.segment_tokens, self.segment_masks, strict=True)
        digests = [hashlib.sha256(tokens.tobytes() + mask.tobytes()).digest() for tokens, mask in pairs]
        for segment, experts in self.segment_experts.items():
            digests[segment] += xxhash.xxh3_128_digest(experts.tobytes())
        return digests

    @cached_property
    def segment_action_counts(self) -> Tensor:
        return torch.tensor([np.count_nonzero(mask) for mask in self.segment_masks], dtype=torch.int64)

    @cached_property
    def segment_spans(self) -> list[slice]:
        """Where each segment's actions are in a per-action tensor."""
        return [slice(*ends) for ends in pairwise(accumulate(self.segment_action_counts.tolist(), initial=0))]

    @cached_property
    def held_action_counts(self) -> Tensor:
        """[held episodes] The number of actions in each episode."""
        places = torch.searchsorted(self.held_episodes, self.segment_episodes)
        return torch.zeros_like(self.held_episodes).index_add(0, places, self.segment_action_counts)

    @cached_property
    def episode_action_counts(self) -> Tensor:
        return self.for_all_episodes(self.held_action_counts)

    @cached_property
    def first_actions(self) -> Tensor:
        """[held episodes] The index of each episode's first action in a per-action tensor."""
        return self.held_action_counts.cumsum(0) - self.held_action_counts

    @cached_property
    def final_actions(self) -> Tensor:
        """[held episodes] The index in a per-action tensor of the action that each episode took last."""
        places = self.held_action_counts.cumsum(0) - 1
        for index, episode in enumerate(self.held_episodes.tolist()):
            if timeline := self.timelines.get(episode):
                places[index] -= int(timeline.last_actions[-1] - timeline.last_actions[timeline.turn_numbers.argmax()])
        return places

    @cached_property
    def group_sizes(self) -> Tensor:
        """[episodes] The number of episodes in each episode's group."""
        return self.groups.bincount()[self.groups]

    @cached_property
    def episode_rewards(self) -> Tensor:
        return self.sum_by_episode(self.rewards)

    def by_episode(self, per_action: Tensor) -> dict[int, Tensor]:
        """Split a per-action tensor into a view for each held episode.

        Work on one episode stays in the CPU's cache, which work on a whole batch does not.
        """
        return dict(zip(self.held_episodes.tolist(), per_action.split(self.held_action_counts.tolist()), strict=True))

    def for_all_episodes(self, per_held_episode: Tensor) -> Tensor:
        """[episodes] Gather one number for each episode from the team that holds that episode."""
        return self.total(
            per_held_episode.new_zeros(len(self.groups)).index_copy(0, self.held_episodes, per_held_episode)
        )

    def sum_by_episode(self, per_action: Tensor) -> Tensor:
        """[episodes] The sum of a per-action tensor over each episode."""
        return self.for_all_episodes(per_action.new_tensor([own.sum() for own in self.by_episode(per_action).values()]))

    def mean_over_actions(self, per_action: Tensor, episodes: Tensor) -> float:
        """The mean over the actions of the selected episodes, whichever team holds them."""
        own = per_action[self.for_each_action(episodes)].sum(dtype=torch.float64)
        return float(self.total(own) / self.episode_action_counts[episodes].sum())

    def for_each_action(self, per_episode: Tensor) -> Tensor:
        return torch.from_numpy(per_episode[self.held_episodes].numpy().repeat(self.held_action_counts.numpy()))

    def successes(self, reward_range: list[float]) -> Tensor:
        """[episodes] True where the task's reward is in the upper half of its range."""
        return self.episode_rewards > sum(reward_range) / 2

    def episode_mask(self, without_truncated: bool = False) -> Tensor:
        """[episodes] A mask that selects all episodes, or all that were not truncated."""
        return ~self.truncated if without_truncated else torch.ones_like(self.truncated)

    def held(self, episodes: Tensor) -> Tensor:
        """Return the indices of the selected episodes whose tokens this team holds."""
        return self.held_episodes[episodes[self.held_episodes]]

    def segments(self, episodes: Tensor) -> list[int]:
        """Return the indices of the selected episodes' segments that this team holds."""
        return episodes[self.segment_episodes].nonzero()[:, 0].tolist()

    def lacking(self, episodes: Tensor, known: Collection[bytes]) -> Tensor:
        """[episodes] A mask of the selected episodes with a segment whose digest is not in their team's `known`."""
        unknown = self.segments(episodes)
        if known:  # most batches need no digests
            unknown = [segment for segment in unknown if self.segment_digests[segment] not in known]
        return self.total(self.segment_episodes[unknown].bincount(minlength=len(episodes))) > 0

    def episode(self, index: int) -> "Batch":
        """A copy of one held episode, as a batch of its own."""
        bounds = torch.searchsorted(self.segment_episodes, torch.tensor([index, index + 1]))
        segments = slice(*bounds.tolist())
        actions = slice(self.segment_spans[segments.start].start, self.segment_spans[segments.stop - 1].stop)
        return Batch(
            tokens=torch.from_numpy(np.concatenate(self.segment_tokens[segments])),
            action_mask=torch.from_numpy(np.concatenate(self.segment_masks[segments])),
            segment_lengths=self.segment_lengths[segments].clone(),
            segment_episodes=torch.zeros_like(self.segment_episodes[segments]),
            rewards=self.rewards[actions].clone(),
            sampler_logprobs=self.sampler_logprobs[actions].clone(),
            groups=torch.tensor([0]),
            truncated=self.truncated[[index]],
            observation_tokens=torch.as_tensor(self.observation_tokens).expand_as(self.groups)[[index]],
            timelines={0: self.timelines[index]} if index in self.timelines else {},
            segment_experts={
                own - segments.start: self.segment_experts[own]
                for own in range(segments.start, segments.stop)
                if own in self.segment_experts
            },
        )

    @classmethod
    def of_episodes(
        cls, held: Mapping[int, "Batch"], truncated: Tensor, observation_tokens: Tensor, team: Team | None
    ) -> "Batch":
        """Join single episodes into a batch in which each is a group of its own. This is the inverse of `episode`.

        `held` maps the index of each held episode to that episode, in ascending order.
        """
        joined: dict[str, Any] = {
            name: torch.cat([torch.empty(0, dtype=dtype), *(getattr(episode, name) for episode in held.values())])
            for name, dtype in JOINED_FIELDS.items()
        }
        segment_episodes = [index for index, episode in held.items() for _ in episode.segment_lengths]
        experts = [own.segment_experts.get(n) for own in held.values() for n in range(len(own.segment_lengths))]
        return cls(
            **joined,
            segment_episodes=torch.tensor(segment_episodes, dtype=torch.int64),
            groups=torch.arange(len(truncated)),
            truncated=truncated,
            observation_tokens=observation_tokens,
            timelines={index: episode.timelines[0] for index, episode in held.items() if episode.timelines},
            team=team,
            segment_experts={segment: own for segment, own in enumerate(experts) if own is not None},
        )

    def mini_batches(self, episodes: Tensor, count: int, keep_groups_whole: bool = False) -> list[Tensor]:
        return split_into_mini_batches(self.groups, episodes, count, keep_groups_whole)


def split_into_mini_batches(groups: Tensor, episodes: Tensor, count: int, keep_groups_whole: bool) -> list[Tensor]:
    """Assign the selected episodes, or their groups, round-robin to `count` selections, and drop empty ones."""
    places = torch.searchsorted(groups[episodes].unique(), groups) if keep_groups_whole else episodes.cumsum(0) - 1
    selections = [episodes & (places % count == index) for index in range(count)]
    return [selection for selection in selections if selection.any()]
