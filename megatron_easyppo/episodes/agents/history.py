"""From an agent's messages to tokens. The model's earlier turns are recognised, and get their sampled tokens back.

Only what follows the last turn of a known conversation is rendered and tokenised, so a call costs what it adds.
"""

import json
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache

import msgspec

from megatron_easyppo.data.conversation import Observation
from megatron_easyppo.episodes.agents.api import ApiError, Json, Message, context_is_full
from megatron_easyppo.episodes.session import PolicyFormat
from megatron_easyppo.episodes.transcript import OpenSegment, Tokens

# Real text is hardly ever sparser than this, so tokenising so much of a huge message is enough to refuse it.
_CHARACTERS_PER_TOKEN = 16
_DISTINCTIVE_CHARACTERS = 40  # a shorter text may equal one of the model's turns by chance, as an example's "Yes" does


@dataclass(eq=False)
class SampledTurn:
    message: Message  # as the agent was given it
    segment: OpenSegment
    start: int  # of its tokens in the segment
    end: int
    index: int  # among the transcript's turns
    previous: "SampledTurn | None"  # the latest turn in its context
    message_before: Message
    message_after: Message | None = None  # in the first call that went on from it
    uses: int = 0  # how many calls have gone on from it


@dataclass(frozen=True)
class Context:
    """The tokens that one call shows the model, and how they relate to its earlier turns."""

    tokens: Tokens
    conversation: int  # a hash of the tools and the messages
    last_turn: SampledTurn | None  # the latest of the model's turns that it repeats
    observation: Observation | None  # the messages that follow that turn

    def extended_segment(self) -> OpenSegment | None:
        """The segment whose tokens these begin with, unless another call has extended it since."""
        if not self.last_turn:
            return None
        segment = self.last_turn.segment
        return segment if self.tokens[: len(segment.tokens)] == segment.tokens else None


class History:
    """The turns that one episode has sampled for its agent."""

    def __init__(self, policy: PolicyFormat) -> None:
        self._policy = policy
        self._by_conversation: dict[int, list[SampledTurn]] = defaultdict(list)  # by the hash up to and with each
        self._by_identity: dict[Hashable, list[SampledTurn]] = defaultdict(list)
        self._sampled_reasoning = {""}
        self._essence = cache(_essence)

    def remember(self, context: Context, turn: SampledTurn, other_forms: Iterable[Message]) -> None:
        """Record a turn, so that it is recognised when the agent sends back its message or one of the `other_forms`."""
        forms = [turn.message, *other_forms]
        self._sampled_reasoning.update(map(_reasoning_of, forms))
        for identity in set(map(self._identity, forms)):
            self._by_conversation[hash((context.conversation, identity))].append(turn)
            self._by_identity[identity].append(turn)

    def context_of(self, messages: list[Message], tools: list[Json]) -> Context:
        conversation = hash(json.dumps(tools, sort_keys=True))
        known, same_conversation = 0, None  # how many of the messages end with a turn that was sampled after the others
        for count, message in enumerate(messages, 1):
            is_a_turn = message.role == "assistant"
            conversation = hash((conversation, self._identity(message) if is_a_turn else message))
            if is_a_turn and conversation in self._by_conversation:
                known, same_conversation = count, self._by_conversation[conversation]

        last_turn, tokens = None, array("i")
        if same_conversation:  # sub-agents may have had the same conversation, and each goes on with its own
            last_turn = max(
                same_conversation, key=lambda turn: (_matching_signs(turn, messages[known - 1]), -turn.uses)
            )
            tokens = last_turn.segment.tokens[: last_turn.end]
        for place, turn in sorted(self._turns_in_a_rewritten_history(messages, known, last_turn).items()):
            self._append(tokens, messages[known:place], tools, before_a_known_turn=True)
            tokens += turn.segment.tokens[turn.start : turn.end]
            known, last_turn = place + 1, turn
        self._append(tokens, latest := messages[known:], tools)

        if not (last_turn and latest):
            return Context(tokens, conversation, last_turn, None)
        last_turn.uses += 1
        last_turn.message_after = last_turn.message_after or latest[0]
        observation = Observation("\n".join(message.text for message in latest), _role_of(latest[-1]))
        return Context(tokens, conversation, last_turn, observation)

    def _identity(self, message: Message) -> Hashable:
        """The key by which a turn is recognised.

        It stays the same when a harness drops the turn's reasoning, but not when the harness writes reasoning of its
        own.
        """
        essence, reasoning = self._essence(message)
        return essence if reasoning in self._sampled_reasoning else (essence, reasoning)

    def _turns_in_a_rewritten_history(
        self, messages: list[Message], known: int, last_known: SampledTurn | None
    ) -> dict[int, SampledTurn]:
        """The sampled turns among the messages after the first `known`, by their index among the messages.

        The search goes backwards, since it is the latest turns that a harness keeps.
        """
        found: dict[int, SampledTurn] = {}
        used: set[SampledTurn] = set()
        expected = None  # the turn that came before the one that was found last
        for place in reversed(range(max(known, 1), len(messages))):  # no conversation begins with the model's turn
            if (message := messages[place]).role != "assistant":
                continue
            before, after = messages[place - 1], next(iter(messages[place + 1 : place + 2]), None)
            is_distinctive = bool(message.tool_calls) or len(message.text) >= _DISTINCTIVE_CHARACTERS
            ranks = {}
            for turn in self._by_identity.get(self._identity(message), ()):
                signs = _matching_signs(turn, message)
                agreements = _matching_neighbours(turn, before, after) + (turn is expected)
                is_free = turn not in used and (not last_known or turn.index > last_known.index)
                if is_free and (is_distinctive or signs or agreements):
                    # A turn that no call has gone on from yet could be followed by any message.
                    ranks[turn] = signs, agreements + (turn.message_after is None), turn.index
            if best := max(ranks, key=ranks.__getitem__, default=None):
                found[place], expected = best, best.previous
                used.add(best)
        return found

    def _append(
        self, tokens: Tokens, messages: list[Message], tools: list[Json], before_a_known_turn: bool = False
    ) -> None:
        """Add the messages and the beginning of the next turn to `tokens`, which are empty or end with a turn."""
        chat, window = self._policy.chat, self._policy.window
        shown = [self._for_the_template(message) for message in messages]
        render_opening = chat.render_before_a_turn if before_a_known_turn else chat.render
        try:
            text = chat.render_after_a_turn(shown) if tokens else render_opening(shown, tools)
            enough = _CHARACTERS_PER_TOKEN * window
            is_huge = len(text) > enough and len(chat.encode_prompts([text[:enough]])[0]) > window
            if not is_huge:
                added = chat.encode_after_a_turn(text, tokens[-1]) if tokens else _encode_opening(self._policy, text)
                tokens.extend(self._policy.checked(added))
        except Exception as error:  # a chat template can raise anything
            raise ApiError(f"The messages cannot be shown to the model: {error}", param="messages") from None
        if is_huge or len(tokens) >= window:
            raise context_is_full(window, f"at least {max(len(tokens), window)}")
        if not tokens:
            raise ApiError("The messages have no tokens.", param="messages")

    def _for_the_template(self, message: Message) -> Json:
        plain, role = self._policy.chat.as_plain_text, _role_of(message)
        reasoning, calls = message.reasoning_content or message.reasoning, msgspec.to_builtins(message.tool_calls)
        for call in calls or ():
            call["function"] = {name: plain(text) for name, text in call["function"].items()}
        return {
            "role": role,
            # A system message is the user's own text, and may mention any tag.
            "content": message.text if role == "system" else plain(message.text),
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            "reasoning_content": reasoning and plain(reasoning),
            "tool_calls": calls,
        }


@lru_cache(maxsize=64)
def _encode_opening(policy: PolicyFormat, text: str) -> list[int]:
    """Tokenise the start of a conversation. It is cached because the episodes of a group begin alike."""
    return policy.chat.encode_prompts([text])[0]


def _role_of(message: Message) -> str:
    return "system" if message.role == "developer" else message.role


def _essence(message: Message) -> tuple[Hashable, str]:
    """A turn's text and tool calls, regardless of how their JSON is written, and separately its reasoning."""
    calls = tuple((call.function.name, _canonical(call.function.arguments)) for call in message.tool_calls or ())
    return (message.text.rpartition("</think>")[2].strip(), calls), _reasoning_of(message)


def _reasoning_of(message: Message) -> str:
    in_the_text = message.text.rpartition("</think>")[0].strip().removeprefix("<think>")
    return (message.reasoning_content or message.reasoning or in_the_text).strip()


def _canonical(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments or "{}", parse_float=_number), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments


def _number(text: str) -> float:
    """Parse a JSON float so that 1.0 equals 1, which is how JavaScript writes it."""
    return int(number) if (number := float(text)).is_integer() else number


def _matching_signs(turn: SampledTurn, message: Message) -> int:
    """How many of two signs of the turn the message carries: the turn's reasoning, and the id of one of its calls."""
    ids, own = {call.id for call in message.tool_calls or ()}, turn.message
    has_the_reasoning = bool(own.reasoning_content) and own.reasoning_content == _reasoning_of(message)
    return has_the_reasoning + any(call.id in ids for call in own.tool_calls or ())


def _matching_neighbours(turn: SampledTurn, before: Message, after: Message | None) -> int:
    """How many of the two messages around a turn are the same as when it was first used."""
    return (turn.message_before == before) + (after is not None and turn.message_after == after)
