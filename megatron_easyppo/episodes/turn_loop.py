"""The default `run` of a task: the model writes, and the task's `observe` replies."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from megatron_easyppo.data.conversation import Observation, Turn
from megatron_easyppo.episodes.compaction import show_observation
from megatron_easyppo.episodes.dialogue import Dialogue
from megatron_easyppo.episodes.session import CannotBeShown
from megatron_easyppo.tasks.failures import Failure

type Observe = Callable[[list[Turn]], Awaitable[Observation | Failure | None]]


@dataclass(frozen=True)
class TurnRules:
    max_turns: int
    max_turn_tokens: int | None
    stop: tuple[str, ...]

    def call_in(self, turn: Turn) -> str:
        """The tool calls or the tagged request in a turn, without the reasoning before them, or else its whole text."""
        if turn.tool_calls:
            return " ".join(f"{call.name}({call.arguments})" for call in turn.tool_calls)
        closing_tags = [stop for stop in self.stop if stop.startswith("</") and stop in turn.text]
        openings = [turn.text.rfind(tag.replace("</", "<", 1)) for tag in closing_tags]
        return " ".join(turn.text[max([0, *openings]) :].split())


async def take_turns(dialogue: Dialogue, rules: TurnRules, observe: Observe) -> Failure | None:
    """Alternate turns and observations until the task has no reply or a limit is reached.

    Returns the failure of a tool, if that ends the episode.
    """
    transcript = dialogue.session.transcript
    while True:
        await dialogue.take_turn(rules.max_turn_tokens, rules.stop)
        if len(dialogue.turns) == rules.max_turns or (transcript.truncated and dialogue.room <= 0):
            return None
        observation = await observe(dialogue.turns)
        if not isinstance(observation, Observation):
            return observation
        transcript.add_reward(observation.reward)
        try:
            if not await show_observation(dialogue, observation):
                transcript.truncated = True
                return None
        except CannotBeShown as error:
            return Failure(str(error))
