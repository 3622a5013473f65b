"""A step's scored episodes as flat tensors, the form in which every rank holds them."""

import hashlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

_JOINED_AS_THEY_ARE = (
    *("tokens", "action_mask", "segment_lengths", "rewards"),
    *("sampler_logprobs", "truncated", "observation_tokens"),
)


@dataclass(frozen=True)
class Timeline:
    """When the turns of an episode with several trajectories were taken. They are listed as its actions are."""

    turn_lengths: np.ndarray  # [turns] in actions
    turn_numbers: np.ndarray  # [turns] from 0, in the order in which they ended
    ends_trajectory: np.ndarray  # [turns] true for the last turn of each trajectory

    @cached_property
    def last_actions(self) -> np.ndarray:
        """[turns] Where each one's last action is among the episode's actions."""
        return self.turn_lengths.cumsum() - 1


@dataclass(frozen=True)
class Batch:
    """An episode is one or more consecutive segments, each a sequence of its own to the models.

    An action is a token that the policy sampled; a segment never begins with one. Prompts and observations have no
    slot in a per-action tensor, so they cannot reach a loss or count as time steps.

    Failed episodes are not in it, so groups may differ in size, down to a single episode.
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

    @cached_property
    def segment_tokens(self) -> list[np.ndarray]:
        return np.split(self.tokens.numpy(), self.segment_lengths.cumsum(0)[:-1].numpy())

    @cached_property
    def segment_masks(self) -> list[np.ndarray]:
        return np.split(self.action_mask.numpy(), self.segment_lengths.cumsum(0)[:-1].numpy())

    @cached_property
    def segment_digests(self) -> list[bytes]:
        """Equal for segments that a model cannot tell apart."""
        pairs = zip(self.segment_tokens, self.segment_masks, strict=True)
        return [hashlib.sha256(tokens.tobytes() + mask.tobytes()).digest() for tokens, mask in pairs]

    @cached_property
    def segment_action_counts(self) -> Tensor:
        return torch.tensor([np.count_nonzero(mask) for mask in self.segment_masks])

    @cached_property
    def segment_spans(self) -> list[slice]:
        """Where each segment's actions are in a per-action tensor."""
        return [slice(*ends) for ends in pairwise(accumulate(self.segment_action_counts.tolist(), initial=0))]

    @cached_property
    def episode_action_counts(self) -> Tensor:
        return torch.zeros_like(self.groups).index_add(0, self.segment_episodes, self.segment_action_counts)

    @cached_property
    def final_actions(self) -> Tensor:
        """[episodes] Where the action that each one took last is in a per-action tensor."""
        places = self.episode_action_counts.cumsum(0) - 1
        for episode, timeline in self.timelines.items():
            places[episode] -= int(timeline.last_actions[-1] - timeline.last_actions[timeline.turn_numbers.argmax()])
        return places

    @cached_property
    def group_sizes(self) -> Tensor:
        """[episodes] How many episodes each one's group has."""
        return self.groups.bincount()[self.groups]

    @cached_property
    def episode_rewards(self) -> Tensor:
        return self.sum_by_episode(self.rewards)

    def by_episode(self, per_action: Tensor) -> tuple[Tensor, ...]:
        """Views. Work on one stays in the processor's cache, which work on a whole batch does not."""
        return per_action.split(self.episode_action_counts.tolist())

    def sum_by_episode(self, per_action: Tensor) -> Tensor:
        return torch.stack([own.sum() for own in self.by_episode(per_action)])

    def for_each_action(self, per_episode: Tensor) -> Tensor:
        return torch.from_numpy(per_episode.numpy().repeat(self.episode_action_counts.numpy()))

    def successes(self, reward_range: list[float]) -> Tensor:
        """[episodes] True where the task's reward is in the upper half of its range."""
        return self.episode_rewards > sum(reward_range) / 2

    def episode_mask(self, without_truncated: bool = False) -> Tensor:
        """[episodes] A selection: true for the episodes in it."""
        return ~self.truncated if without_truncated else torch.ones_like(self.truncated)

    def segments(self, episodes: Tensor) -> list[int]:
        """The indices of the selected episodes' segments."""
        return episodes[self.segment_episodes].nonzero()[:, 0].tolist()

    def lacking(self, episodes: Tensor, known: Container[bytes]) -> Tensor:
        """Those of the selected episodes that have a segment whose digest is not among the `known`."""
        unknown = [segment for segment in self.segments(episodes) if self.segment_digests[segment] not in known]
        selection = torch.zeros_like(episodes)
        selection[self.segment_episodes[unknown]] = True
        return selection

    def episode(self, index: int) -> "Batch":
        """A copy of one episode, as a batch of its own."""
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
        )

    @classmethod
    def of_episodes(cls, episodes: Sequence["Batch"]) -> "Batch":
        """The inverse of `episode`, except that each episode is a group of its own."""
        return cls(
            **{name: torch.cat([getattr(episode, name) for episode in episodes]) for name in _JOINED_AS_THEY_ARE},
            segment_episodes=torch.cat([episode.segment_episodes + index for index, episode in enumerate(episodes)]),
            groups=torch.arange(len(episodes)),
            timelines={index: episode.timelines[0] for index, episode in enumerate(episodes) if episode.timelines},
        )

    def mini_batches(self, episodes: Tensor, count: int, keep_groups_whole: bool = False) -> list[Tensor]:
        """Assign the selected episodes, or their groups, round-robin to `count` selections, and drop empty ones."""
        if keep_groups_whole:
            places = torch.searchsorted(self.groups[episodes].unique(), self.groups)
        else:
            places = episodes.cumsum(0) - 1
        selections = [episodes & (places % count == index) for index in range(count)]
        return [selection for selection in selections if selection.any()]
