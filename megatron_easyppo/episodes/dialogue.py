"""The conversation of the default turn loop: one prompt, and then the model's turns and the task's replies."""

from dataclasses import replace

from megatron_easyppo.data.conversation import Observation, Turn
from megatron_easyppo.data.prompts import Prompt
from megatron_easyppo.episodes.session import CannotBeShown, Session, seed_from
from megatron_easyppo.episodes.transcript import OpenSegment, Tokens
from megatron_easyppo.sampling.requests import Completion


class Dialogue:
    def __init__(self, session: Session, prompt: Prompt, seed: int) -> None:
        self.session = session
        self.prompt = prompt.tokens
        self.turns: list[Turn] = []
        self.exchanges: list[list[int]] = []  # each turn's tokens, with those of the observation after it
        self._tools = prompt.problem.tools
        self._seed = seed
        self._segment = OpenSegment(prompt.tokens, session.transcript.turns_ended)
        self._index_of_last_turn = 0  # among the episode's, to which an agent's own calls may add

    @property
    def context(self) -> Tokens:
        """The tokens that the model is shown next."""
        return self._segment.tokens

    @property
    def room(self) -> int:
        return self.session.room_after(self.context)

    async def take_turn(self, max_tokens: int | None, stop: tuple[str, ...]) -> None:
        policy, transcript, number = self.session.policy, self.session.transcript, len(self.turns)
        completion = await self._sample(max_tokens, stop, seed_from(self._seed, number) if number else self._seed)
        text = policy.text_of(completion)
        self.turns.append(Turn(text, None, policy.replies.parse(text, self._tools).tool_calls if self._tools else ()))
        self.exchanges.append(completion.tokens)
        self._index_of_last_turn = transcript.add_turn(self._segment, completion, self.turns[-1])
        transcript.truncated = not self.session.has_stopped(completion, stop)

    async def write_summary(self) -> list[int]:
        """Sample a summary of the context. It is trained on like a turn, but the task does not see it."""
        seed = seed_from(self._seed, len(self.turns), "summary")
        completion = await self._sample(self.session.config.max_turn_tokens, (), seed)
        self.session.transcript.add_actions(self._segment, completion, self.session.policy.text_of(completion))
        return completion.tokens

    def encode(self, observation: Observation, last_token: int, request: str = "") -> list[int]:
        policy, limit = self.session.policy, self.session.config.max_observation_tokens
        try:
            return policy.checked(policy.chat.encode_observation(observation, last_token, limit, request))
        except Exception as error:  # a chat template can raise anything
            raise CannotBeShown(f"an observation cannot be shown to the model: {error}") from None

    def show(self, observation: Observation, tokens: list[int]) -> None:
        transcript = self.session.transcript
        transcript.add_observation(self._segment, tokens, self.session.policy.chat.decode(tokens))
        transcript.answer_turn(self._index_of_last_turn, observation)
        self.turns[-1] = replace(self.turns[-1], observation=observation)
        self.exchanges[-1] = self.exchanges[-1] + tokens

    def begin_segment(self, kept: list[int]) -> None:
        """Begin a segment with the prompt and the `kept` tokens, none of which is an action there."""
        self._segment.end_at_the_last_action()
        self._segment = OpenSegment(self.prompt + kept, origin=self._segment, is_continuation=True)

    async def _sample(self, max_tokens: int | None, stop: tuple[str, ...], seed: int) -> Completion:
        room = max(self.room, 1)  # an agent's own calls may have used it up since the last observation
        limit = min(room, max_tokens or room)
        return await self.session.sample(self.context, limit, stop, seed, self._tools, self._segment)
