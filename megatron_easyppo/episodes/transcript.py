"""The record of a running episode. Sampled tokens are never rebuilt from text, so training sees exactly those."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from megatron_easyppo.data.conversation import Observation, Turn
from megatron_easyppo.episodes.episode import Segment
from megatron_easyppo.sampling.requests import Completion

# Arrays, since the garbage collector would visit every number in a list, and a worker holds millions.
type Tokens = array[int]


class OpenSegment:
    """A segment that is still growing. It becomes part of the episode with its first action."""

    def __init__(
        self,
        prompt: Sequence[int],
        turns_before: int = 0,
        origin: "OpenSegment | None" = None,
        is_continuation: bool = False,
    ) -> None:
        self.turns_before = turns_before  # how many of the episode's turns had ended when its first one was asked for
        self.origin = origin  # the segment of the latest turn that its prompt repeats
        self.is_continuation = is_continuation  # of its origin, after a compaction
        self.tokens = array("i", prompt)
        self.action_mask = bytearray(len(prompt))
        self.logprobs = array("d")
        self.weight_versions = array("i")
        self.experts: np.ndarray | None = None  # as a Segment's
        self.rewards: dict[int, float] = {}  # by action
        self.turn_lengths: list[int] = []
        self.turn_numbers: list[int] = []

    def end_at_the_last_action(self) -> None:
        end = self.action_mask.rindex(True) + 1
        self.tokens, self.action_mask = self.tokens[:end], self.action_mask[:end]

    def closed(self, parent: int | None) -> Segment:
        rewards = np.zeros(len(self.logprobs))
        rewards[list(self.rewards)] = list(self.rewards.values())
        return Segment(
            tokens=np.array(self.tokens, np.int32),
            action_mask=np.array(self.action_mask, bool),
            rewards=rewards,
            logprobs=np.array(self.logprobs),
            weight_versions=np.array(self.weight_versions, np.int32),
            turn_lengths=tuple(self.turn_lengths),
            turn_numbers=tuple(self.turn_numbers),
            is_continuation=self.is_continuation,
            parent=parent,
            experts=self.experts,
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
        """Record a turn, and return its index in `turns`."""
        self.add_actions(segment, completion, turn.text)
        self.turns.append(turn)
        return len(self.turns) - 1

    def add_actions(self, segment: OpenSegment, completion: Completion, text: str) -> None:
        """Append sampled tokens. The completion's experts must cover the whole segment, as a session's do."""
        if not segment.logprobs:
            follows = segment.origin if segment.is_continuation else None
            self._segments.insert(self._segments.index(follows) + 1 if follows else len(self._segments), segment)
        self._extend(segment, completion.tokens, text, are_actions=True)
        segment.logprobs.extend(completion.logprobs)
        segment.weight_versions.extend(completion.weight_versions)
        segment.experts = completion.experts
        segment.turn_lengths.append(len(completion.tokens))
        segment.turn_numbers.append(self.turns_ended)
        self.turns_ended += 1
        if not self._latest:
            segment.rewards[0] = self._early_reward
        self._latest = segment

    def add_observation(self, segment: OpenSegment, tokens: Sequence[int], text: str) -> None:
        self._extend(segment, tokens, text, are_actions=False)
        self.observation_tokens += len(tokens)

    def leave_out_observation(self, tokens: Sequence[int]) -> None:
        """Count the tokens of an observation that is not shown because it would reach the length limit."""
        self.observation_tokens += len(tokens)

    def answer_turn(self, index: int, observation: Observation) -> None:
        self.turns[index] = replace(self.turns[index], observation=observation)

    def add_reward(self, reward: float) -> None:
        """Add the reward to the latest action or, if there has been none yet, to the first one to come."""
        if self._latest:
            rewards, last = self._latest.rewards, len(self._latest.logprobs) - 1
            rewards[last] = rewards.get(last, 0) + reward
        else:
            self._early_reward += reward

    def segments(self) -> list[Segment]:
        places: dict[OpenSegment | None, int] = {segment: index for index, segment in enumerate(self._segments)}
        may_wait = [segment for segment in self._segments if len(segment.turn_numbers) > 1]
        return [segment.closed(places.get(_parent(segment, may_wait))) for segment in self._segments]

    def _extend(self, segment: OpenSegment, tokens: Sequence[int], text: str, are_actions: bool) -> None:
        segment.tokens.extend(tokens)
        segment.action_mask.extend([are_actions] * len(tokens))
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
