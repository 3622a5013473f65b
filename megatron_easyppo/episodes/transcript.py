"""An episode while it is played. Tokens are never made again from text, so what is trained on is what was sampled."""

from dataclasses import dataclass, field, replace

import numpy as np

from megatron_easyppo.data.conversation import Observation, Turn
from megatron_easyppo.episodes.episode import Segment
from megatron_easyppo.sampling.requests import Completion


@dataclass
class _OpenSegment:
    tokens: list[int]
    action_mask: list[bool]
    logprobs: list[float] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    rewards: dict[int, float] = field(default_factory=dict)  # by action

    def closed(self) -> Segment:
        rewards = np.zeros(len(self.logprobs))
        rewards[list(self.rewards)] = list(self.rewards.values())
        tokens, versions = np.array(self.tokens, np.int32), np.array(self.weight_versions, np.int32)
        return Segment(tokens, np.array(self.action_mask), rewards, np.array(self.logprobs), versions)


class Transcript:
    def __init__(self, prompt: list[int]) -> None:
        self.prompt = prompt
        self._segments = [_OpenSegment(prompt, [False] * len(prompt))]
        self.turns: list[Turn] = []
        self.exchanges: list[list[int]] = []  # each turn's tokens, with those of the observation after it
        self.text = ""
        self.truncated = False
        self.spent = 0  # tokens since the prompt, each once, however many segments show it
        self.observation_tokens = 0  # those of `spent` that are no actions, and those for which there was no room

    @property
    def context(self) -> list[int]:
        """What the model is shown next."""
        return self._segments[-1].tokens

    def add_turn(self, completion: Completion, text: str) -> None:
        self.add_actions(completion, text)
        self.turns.append(Turn(text))
        self.exchanges.append(completion.tokens)

    def add_actions(self, completion: Completion, text: str) -> None:
        self._extend(completion.tokens, text, are_actions=True)
        self._segments[-1].logprobs += completion.logprobs
        self._segments[-1].weight_versions += completion.weight_versions

    def add_observation(self, observation: Observation, tokens: list[int], text: str) -> None:
        self._extend(tokens, text, are_actions=False)
        self.observation_tokens += len(tokens)
        self.turns[-1] = replace(self.turns[-1], observation=observation)
        self.exchanges[-1] = self.exchanges[-1] + tokens

    def leave_out_observation(self, tokens: list[int]) -> None:
        """It is not shown, as it would reach the length limit, which thereby ends the episode."""
        self.observation_tokens += len(tokens)

    def add_reward(self, reward: float) -> None:
        """To the last action."""
        rewards, last = self._segments[-1].rewards, len(self._segments[-1].logprobs) - 1
        rewards[last] = rewards.get(last, 0) + reward

    def begin_segment(self, kept: list[int]) -> None:
        """With the prompt and `kept`, none of which is an action there. The last one ends at its last action."""
        last, tokens = self._segments[-1], self.prompt + kept
        end = len(last.action_mask) - last.action_mask[::-1].index(True)
        last.tokens, last.action_mask = last.tokens[:end], last.action_mask[:end]
        self._segments.append(_OpenSegment(tokens, [False] * len(tokens)))

    def segments(self) -> list[Segment]:
        return [segment.closed() for segment in self._segments]

    def _extend(self, tokens: list[int], text: str, are_actions: bool) -> None:
        segment = self._segments[-1]
        segment.tokens = segment.tokens + tokens  # a new list: a request may still hold the old one
        segment.action_mask += [are_actions] * len(tokens)
        self.text += text
        self.spent += len(tokens)
