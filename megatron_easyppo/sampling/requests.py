"""What is asked of an engine, and what it answers: tokens in, tokens out. Episode workers use it without torch."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    temperature: float  # 0 is greedy
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    reports_routing: bool = False  # whether a completion says which experts were chosen


@dataclass(frozen=True)
class Request:
    tokens: list[int]
    params: SamplingParams
    seed: int
    tools: Sequence[Any] = ()  # the schemas that `tokens` show, which only the stand-in model of `check` reads
    routed_tokens: int = 0  # the first of `tokens`, whose experts the asker knows already


@dataclass(frozen=True)
class Completion:
    """Sampled tokens. They end with a stop token or a stop string's last token, or else number `max_tokens`."""

    tokens: list[int]
    logprobs: list[float]
    weight_versions: list[int]
    # [tokens, layers, experts for each token] The choices for the request's tokens from `routed_tokens` on, and for
    # all sampled tokens but the last, which no pass has seen. A dense layer's entries mean nothing.
    experts: np.ndarray | None = field(default=None, compare=False)

    def __add__(self, rest: "Completion") -> "Completion":
        versions = self.weight_versions + rest.weight_versions
        experts = joined_routing(self.experts, rest.experts)
        return Completion(self.tokens + rest.tokens, self.logprobs + rest.logprobs, versions, experts)

    def beginning(self, count: int) -> "Completion":
        """The completion as it would have been with a limit of `count` tokens."""
        dropped = max(0, len(self.tokens) - count)
        experts = None if self.experts is None else self.experts[: len(self.experts) - dropped]
        return Completion(self.tokens[:count], self.logprobs[:count], self.weight_versions[:count], experts)


def joined_routing(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    if first is None or second is None:
        return second if first is None else first
    return np.concatenate([first, second])


type Generate = Callable[[Request], Awaitable[Completion]]


@dataclass(frozen=True)
class StopRule:
    tokenizer: Any
    stop_tokens: list[int]

    def is_complete(self, tokens: list[int], params: SamplingParams) -> bool:
        return bool(tokens) and (len(tokens) == params.max_tokens or self.has_stopped(tokens, params))

    def has_stopped(self, tokens: list[int], params: SamplingParams) -> bool:
        """Whether the last token ends a turn, given that none before it did."""
        if tokens[-1] in self.stop_tokens or not params.stop:
            return tokens[-1] in self.stop_tokens
        # A token spells at least a byte. Special tokens count too, as a tag such as </answer> may be one.
        enough = 2 * max(len(stop.encode()) for stop in params.stop) + 8
        tail = self.tokenizer.decode(tokens[-enough:], skip_special_tokens=False)
        return any(stop in tail for stop in params.stop)
