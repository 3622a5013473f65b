"""An episode's only way to the policy."""

import hashlib
import math
from dataclasses import dataclass, replace

from megatron_easyppo.config.sections import TaskConfig
from megatron_easyppo.data.chat import ChatFormat
from megatron_easyppo.data.conversation import Observation
from megatron_easyppo.episodes.transcript import Transcript
from megatron_easyppo.sampling.requests import Completion, Generate, Request, SamplingParams, StopRule


class CannotBeShown(Exception):
    """An observation has no tokens that the model could read."""


@dataclass(frozen=True)
class PolicyFormat:
    """What an episode needs to know of the model, to turn text into its tokens and back."""

    chat: ChatFormat
    stop_rule: StopRule
    vocab_size: int


class Session:
    """It records every token and log-prob in its transcript, and keeps the episode within its limits."""

    def __init__(
        self,
        generate: Generate,
        prompt: list[int],
        params: SamplingParams,
        seed: int,
        policy: PolicyFormat,
        config: TaskConfig,
    ) -> None:
        """`params.max_tokens` is for all turns, observations and summaries together."""
        self._generate = generate
        self._params = params
        self._seed = seed
        self.policy = policy
        self.config = config
        self.transcript = Transcript(prompt)

    @property
    def window(self) -> float:
        return self.config.max_context_tokens or math.inf

    @property
    def budget(self) -> int:
        """The tokens that are left of the episode's limit."""
        return self._params.max_tokens - self.transcript.spent

    @property
    def room(self) -> int:
        """The tokens that are left of both the episode's limit and the present context."""
        return int(min(self.budget, self.window - len(self.transcript.context)))

    async def take_turn(self, max_tokens: int | None, stop: tuple[str, ...]) -> None:
        turn = len(self.transcript.turns)
        params = self._params_for(max_tokens, stop)
        completion = await self._ask(params, seed_from(self._seed, turn) if turn else self._seed)
        self.transcript.add_turn(completion, self._text_of(completion))
        self.transcript.truncated = not self.policy.stop_rule.has_stopped(completion.tokens, params)

    async def write_summary(self) -> list[int]:
        """Its tokens are trained on like any others, but the task does not see them as a turn."""
        seed = seed_from(self._seed, len(self.transcript.turns), "summary")
        completion = await self._ask(self._params_for(self.config.max_turn_tokens, ()), seed)
        self.transcript.add_actions(completion, self._text_of(completion))
        return completion.tokens

    def encode(self, observation: Observation, last_token: int, request: str = "") -> list[int]:
        limit = self.config.max_observation_tokens
        try:
            tokens = self.policy.chat.encode_observation(observation, last_token, limit, request)
        except Exception as error:  # a chat template can raise anything
            raise CannotBeShown(f"an observation cannot be shown to the model: {error}") from None
        if max(tokens, default=0) >= self.policy.vocab_size:
            raise CannotBeShown(f"an observation holds token {max(tokens)}, which the model does not have")
        return tokens

    def show(self, observation: Observation, tokens: list[int]) -> None:
        self.transcript.add_observation(observation, tokens, self.policy.chat.decode(tokens))

    def _params_for(self, max_tokens: int | None, stop: tuple[str, ...]) -> SamplingParams:
        return replace(self._params, max_tokens=min(self.room, max_tokens or self.room), stop=stop)

    async def _ask(self, params: SamplingParams, seed: int) -> Completion:
        return await self._generate(Request(self.transcript.context, params, seed))

    def _text_of(self, completion: Completion) -> str:
        return self.policy.chat.decode_turn(completion.tokens, self.policy.stop_rule.stop_tokens)


def seed_from(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])
