"""Episodes as they were sampled."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Segment:
    """One sequence as the model saw it. An episode's first segment holds its first action."""

    tokens: np.ndarray  # [tokens]
    action_mask: np.ndarray  # [tokens] true where the policy chose the token
    rewards: np.ndarray  # [actions]
    logprobs: np.ndarray  # [actions] the sampler's
    weight_versions: np.ndarray  # [actions] the step whose weights chose each
    # The number of actions in each of its turns, and each turn's place among all of the episode's, in the order in
    # which they ended. A summary counts as a turn here. An episode of a single trajectory can do without them.
    turn_lengths: tuple[int, ...] = ()
    turn_numbers: tuple[int, ...] = ()
    is_continuation: bool = False  # it carries on the trajectory of the segment before it, after a compaction
    parent: int | None = None  # the segment that it is shown under in the episode's tree
    # [tokens before its last action, layers, experts for each token] the sampler's choices, for routing replay
    experts: np.ndarray | None = None


@dataclass(frozen=True)
class Episode:
    prompt_id: str
    group: int
    segments: list[Segment]  # none if an agent failed before its first turn, and the episode is then left out
    truncated: bool
    text: str  # the turns and the observations between them; for an agent, all of its segments in full
    turns: int = 1
    calls: tuple[str, ...] = ()  # what each turn that was answered asked for
    observation_tokens: int = 0  # including those of a last observation that did not fit into the length limit
    extras: dict[str, float] = field(default_factory=dict)  # the other numbers that its reward returned
    error: str | None = None  # why its reward or a tool failed
    is_left_out: bool = False  # it has no reward, so nothing is learnt from it or measured on it

    @cached_property
    def reward(self) -> float:
        return float(sum(segment.rewards.sum() for segment in self.segments))

    @property
    def action_count(self) -> int:
        return sum(len(segment.rewards) for segment in self.segments)

    @property
    def trajectory_count(self) -> int:
        return sum(not segment.is_continuation for segment in self.segments)

    def with_final_reward(self, reward: float, keep_turn_rewards: bool = True) -> "Episode":
        """A copy of the episode, with `reward` added to the action that was taken last."""
        start_from = np.copy if keep_turn_rewards else np.zeros_like
        segments = [replace(segment, rewards=start_from(segment.rewards)) for segment in self.segments]
        if segments:
            max(reversed(segments), key=lambda segment: segment.turn_numbers[-1:]).rewards[-1] += reward
        return replace(self, segments=segments)
