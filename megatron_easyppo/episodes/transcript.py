"""An episode while it is played. Tokens are never made again from text, so what is trained on is what was sampled."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace

import numpy as np

from megatron_easyppo.data.conversation import Observation, Turn
from megatron_easyppo.episodes.episode import Segment
from megatron_easyppo.sampling.requests import Completion


@dataclass(eq=False)
class OpenSegment:
    """It becomes part of the episode with its first action."""

    tokens: list[int]  # replaced when it grows, and never changed, since a request may still hold the list
    turns_before: int = 0  # how many of the episode's turns had ended when its first one was asked for
    origin: "OpenSegment | None" = None  # the segment of the latest turn that its prompt repeats
    is_continuation: bool = False  # of its origin, after a compaction
    action_mask: list[bool] = field(init=False)
    logprobs: list[float] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    rewards: dict[int, float] = field(default_factory=dict)  # by action
    turn_lengths: list[int] = field(default_factory=list)
    turn_numbers: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.action_mask = [False] * len(self.tokens)

    def end_at_the_last_action(self) -> None:
        end = len(self.action_mask) - self.action_mask[::-1].index(True)
        self.tokens, self.action_mask = self.tokens[:end], self.action_mask[:end]

    def closed(self, parent: int | None) -> Segment:
        rewards = np.zeros(len(self.logprobs))
        rewards[list(self.rewards)] = list(self.rewards.values())
        return Segment(
            tokens=np.array(self.tokens, np.int32),
            action_mask=np.array(self.action_mask),
            rewards=rewards,
            logprobs=np.array(self.logprobs),
            weight_versions=np.array(self.weight_versions, np.int32),
            turn_lengths=tuple(self.turn_lengths),
            turn_numbers=tuple(self.turn_numbers),
            is_continuation=self.is_continuation,
            parent=parent,
        )


class Transcript:
    def __init__(self) -> None:
        self._segments: list[OpenSegment] = []  # those of a trajectory stand together
        self._latest: OpenSegment | None = None  # the segment of the last action
        self._early_reward = 0.0  # paid before the first action
        self.turns: list[Turn] = []  # what the task sees, which leaves out summaries
        self.turns_ended = 0  # with summaries
        self.text = ""
        self.truncated = False
        self.spent = 0  # the tokens that were added to segments after their prompts
        self.observation_tokens = 0  # those of `spent` that are no actions, and those for which there was no room

    def add_turn(self, segment: OpenSegment, completion: Completion, turn: Turn) -> int:
        """Returns the turn's index in `turns`."""
        self.add_actions(segment, completion, turn.text)
        self.turns.append(turn)
        return len(self.turns) - 1

    def add_actions(self, segment: OpenSegment, completion: Completion, text: str) -> None:
        if not segment.logprobs:
            follows = segment.origin if segment.is_continuation else None
            self._segments.insert(self._segments.index(follows) + 1 if follows else len(self._segments), segment)
        self._extend(segment, completion.tokens, text, are_actions=True)
        segment.logprobs += completion.logprobs
        segment.weight_versions += completion.weight_versions
        segment.turn_lengths.append(len(completion.tokens))
        segment.turn_numbers.append(self.turns_ended)
        self.turns_ended += 1
        if not self._latest:
            segment.rewards[0] = self._early_reward
        self._latest = segment

    def add_observation(self, segment: OpenSegment, tokens: list[int], text: str) -> None:
        self._extend(segment, tokens, text, are_actions=False)
        self.observation_tokens += len(tokens)

    def leave_out_observation(self, tokens: list[int]) -> None:
        """It is not shown, as it would reach the length limit, which thereby ends the episode."""
        self.observation_tokens += len(tokens)

    def answer_turn(self, index: int, observation: Observation) -> None:
        self.turns[index] = replace(self.turns[index], observation=observation)

    def add_reward(self, reward: float) -> None:
        """It goes to the last action, or if there has been none, to the first."""
        if self._latest:
            rewards, last = self._latest.rewards, len(self._latest.logprobs) - 1
            rewards[last] = rewards.get(last, 0) + reward
        else:
            self._early_reward += reward

    def segments(self) -> list[Segment]:
        places: dict[OpenSegment | None, int] = {segment: index for index, segment in enumerate(self._segments)}
        may_wait = [segment for segment in self._segments if len(segment.turn_numbers) > 1]
        return [segment.closed(places.get(_parent(segment, may_wait))) for segment in self._segments]

    def _extend(self, segment: OpenSegment, tokens: list[int], text: str, are_actions: bool) -> None:
        segment.tokens = segment.tokens + tokens
        segment.action_mask += [are_actions] * len(tokens)
        self.text += text
        self.spent += len(tokens)


def _parent(segment: OpenSegment, candidates: list[OpenSegment]) -> OpenSegment | None:
    """The segment that waited for this one, or else the one whose turns it repeats.

    A request does not say who sent it, so this is a guess. It shapes the tree that people see, and no advantage.
    """
    if segment.is_continuation:
        return segment.origin
    waiting = {}  # by the number of the turn after which each began to wait
    for other in candidates:
        after = bisect_left(other.turn_numbers, segment.turns_before)
        if 0 < after < len(other.turn_numbers) and other.turn_numbers[after] > segment.turn_numbers[-1]:
            waiting[other.turn_numbers[after - 1]] = other
    return waiting[max(waiting)] if waiting else segment.origin
