"""The turns of one episode: the model writes, and the task replies."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from megatron_easyppo.data.conversation import Observation, Turn
from megatron_easyppo.episodes.compaction import show_observation
from megatron_easyppo.episodes.session import CannotBeShown, Session
from megatron_easyppo.tasks.failures import Failure

type Observe = Callable[[list[Turn]], Awaitable[Observation | Failure | None]]


@dataclass(frozen=True)
class TurnRules:
    max_turns: int
    max_turn_tokens: int | None
    stop: tuple[str, ...]

    def call_in(self, text: str) -> str:
        """What a turn asks for: without the reasoning before it, if the stop strings are closing tags."""
        closing_tags = [stop for stop in self.stop if stop.startswith("</") and stop in text]
        openings = [text.rfind(tag.replace("</", "<", 1)) for tag in closing_tags]
        return " ".join(text[max([0, *openings]) :].split())


async def take_turns(session: Session, rules: TurnRules, observe: Observe) -> Failure | None:
    """Until the task has no reply or a limit is reached. Returns the failure of a tool, if that ends the episode."""
    transcript = session.transcript
    while True:
        await session.take_turn(rules.max_turn_tokens, rules.stop)
        if len(transcript.turns) == rules.max_turns or (transcript.truncated and not session.room):
            return None
        observation = await observe(transcript.turns)
        if not isinstance(observation, Observation):
            return observation
        transcript.add_reward(observation.reward)
        try:
            if not await show_observation(session, observation):
                transcript.truncated = True
                return None
        except CannotBeShown as error:
            return Failure(str(error))
