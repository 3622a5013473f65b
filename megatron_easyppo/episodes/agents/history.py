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


@dataclass(eq=False)
class SampledTurn:
    message: Message  # as the agent was given it
    segment: OpenSegment
    start: int  # of its tokens in the segment
    end: int
    index: int  # among the transcript's turns
    uses: int = 0  # how many calls have gone on from it


@dataclass(frozen=True)
class Context:
    """What a call shows the model."""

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
        self._identity = cache(_identity)

    def remember(self, context: Context, turn: SampledTurn, other_forms: Iterable[Message]) -> None:
        """An agent may send the turn back as its message, or in one of the `other_forms`."""
        for identity in set(map(self._identity, [turn.message, *other_forms])):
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

        last_turn = _likeliest(same_conversation, messages[known - 1]) if same_conversation else None
        tokens = last_turn.segment.tokens[: last_turn.end] if last_turn else array("i")
        pending: list[Message] = []
        for message in messages[known:]:
            # A rewritten history may still hold some of the model's turns. No conversation begins with one.
            if message.role == "assistant" and (tokens or pending) and self._identity(message) in self._by_identity:
                last_turn = _likeliest(self._by_identity[self._identity(message)][::-1], message)
                self._append(tokens, pending, tools)
                tokens += last_turn.segment.tokens[last_turn.start : last_turn.end]
                pending = []
            else:
                pending.append(message)
        self._append(tokens, pending, tools)

        if not last_turn:
            return Context(tokens, conversation, None, None)
        last_turn.uses += 1
        text = "\n".join(message.text for message in pending)
        return Context(tokens, conversation, last_turn, Observation(text, _role_of(pending[-1])) if pending else None)

    def _append(self, tokens: Tokens, messages: list[Message], tools: list[Json]) -> None:
        """Add the messages and the beginning of the next turn to `tokens`, which are empty or end with a turn."""
        chat, window = self._policy.chat, self._policy.window
        shown = [self._for_the_template(message) for message in messages]
        try:
            text = chat.render_after_a_turn(shown) if tokens else chat.render(shown, tools)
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
        reasoning = message.reasoning_content or message.reasoning
        return {
            "role": role,
            # A system message is the user's own text, and may mention any tag.
            "content": message.text if role == "system" else plain(message.text),
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            "reasoning_content": reasoning and plain(reasoning),
            "tool_calls": msgspec.to_builtins(message.tool_calls),
        }


@lru_cache(maxsize=64)
def _encode_opening(policy: PolicyFormat, text: str) -> list[int]:
    """The episodes of a group begin alike."""
    return policy.chat.encode_prompts([text])[0]


def _role_of(message: Message) -> str:
    return "system" if message.role == "developer" else message.role


def _identity(message: Message) -> Hashable:
    """What stays the same when a harness drops a turn's reasoning, or writes its calls' JSON in another way."""
    calls = tuple((call.function.name, _canonical(call.function.arguments)) for call in message.tool_calls or ())
    return message.text.rpartition("</think>")[2].strip(), calls


def _canonical(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments or "{}", parse_int=float), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments


def _likeliest(turns: list[SampledTurn], message: Message) -> SampledTurn:
    """Of turns with the same identity, the one whose ids or reasoning the message has, or else the least used."""
    ids = {call.id for call in message.tool_calls or ()}
    reasoning = message.reasoning_content or message.reasoning or message.text

    def evidence(turn: SampledTurn) -> tuple[bool, bool, int]:
        own = turn.message
        has_the_ids = any(call.id in ids for call in own.tool_calls or ())
        return has_the_ids, own.reasoning_content is not None and own.reasoning_content in reasoning, -turn.uses

    return max(turns, key=evidence)
