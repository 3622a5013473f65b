"""The session, through which an episode samples from the policy."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.chat import ChatFormat
from megatron_easyppo.data.replies import ReplyParser
from megatron_easyppo.episodes.transcript import OpenSegment, Tokens, Transcript
from megatron_easyppo.sampling.requests import Completion, Generate, Request, SamplingParams, StopRule, joined_routing


class CannotBeShown(Exception):
    """A message cannot be turned into tokens that the model could read."""


@dataclass(frozen=True, eq=False)
class PolicyFormat:
    """What an episode needs to know of the model, to turn text into its tokens and back."""

    chat: ChatFormat
    stop_rule: StopRule
    vocab_size: int
    window: int  # the most tokens that a segment may have

    @cached_property
    def replies(self) -> ReplyParser:
        return ReplyParser(self.chat)

    def text_of(self, completion: Completion) -> str:
        return self.chat.decode_turn(completion.tokens, self.stop_rule.stop_tokens)

    def checked(self, tokens: list[int]) -> list[int]:
        if max(tokens, default=0) >= self.vocab_size:
            raise CannotBeShown(f"it contains token {max(tokens)}, which the model does not have")
        return tokens


class Session:
    """Samples an episode's turns within its limits. Its transcript records the tokens, log-probs and segments."""

    def __init__(
        self, generate: Generate, params: SamplingParams, seed: int, policy: PolicyFormat, config: TaskConfig
    ) -> None:
        """`params.max_tokens` is for all turns, observations and summaries together."""
        self._generate = generate
        self.params = params
        self.seed = seed
        self.policy = policy
        self.config = config
        self.transcript = Transcript()

    @property
    def budget(self) -> int:
        """The tokens that are left of the episode's limit."""
        return self.params.max_tokens - self.transcript.spent

    def room_after(self, context: Tokens) -> int:
        """The tokens that are left of both the episode's limit and the model's context."""
        return min(self.budget, self.policy.window - len(context))

    async def sample(
        self,
        context: Tokens,
        max_tokens: int,
        stop: tuple[str, ...],
        seed: int,
        tools: Sequence[Any],
        segment: OpenSegment | None,
    ) -> Completion:
        """Sample one turn.

        `segment` is the one that `context` extends, if any, whose earlier tokens keep the experts that the sampler
        chose for them.
        """
        params = replace(self.params, max_tokens=max_tokens, stop=stop)
        known = segment.experts if segment else None
        request = Request(context.tolist(), params, seed, tools, routed_tokens=0 if known is None else len(known))
        completion = await self._generate(request)
        return replace(completion, experts=joined_routing(known, completion.experts))

    def has_stopped(self, completion: Completion, stop: tuple[str, ...]) -> bool:
        """Whether the model ended its turn, and was not cut off."""
        return self.policy.stop_rule.has_stopped(completion.tokens, replace(self.params, stop=stop))


def seed_from(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])
