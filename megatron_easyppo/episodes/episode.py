"""Episodes as they were sampled, and their form as a batch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from megatron_easyppo.batch import Batch
from megatron_easyppo.tasks.workers import Score


@dataclass(frozen=True)
class Segment:
    """One sequence as the model saw it."""

    tokens: np.ndarray  # [tokens]
    action_mask: np.ndarray  # [tokens] true where the policy chose the token
    rewards: np.ndarray  # [actions]
    logprobs: np.ndarray  # [actions] the sampler's
    weight_versions: np.ndarray  # [actions] the step whose weights chose each


@dataclass(frozen=True)
class Episode:
    prompt_id: str
    group: int
    segments: list[Segment]
    truncated: bool
    text: str  # the turns and the observations between them
    score: Score
    turns: int = 1
    calls: tuple[str, ...] = ()  # what each turn that was answered asked for
    observation_tokens: int = 0  # including those of a last observation that did not fit into the length limit

    @cached_property
    def reward(self) -> float:
        return float(sum(segment.rewards.sum() for segment in self.segments))

    @property
    def action_count(self) -> int:
        return sum(len(segment.rewards) for segment in self.segments)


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
    )
