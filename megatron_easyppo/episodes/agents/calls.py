"""An agent's calls to the model in one episode: their limits, their retries, and how each becomes a turn."""

import asyncio
import json
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import xxhash
from msgspec.structs import replace

from megatron_easyppo.data.chat import whole_characters
from megatron_easyppo.data.conversation import ToolCall, Turn
from megatron_easyppo.data.replies import NO_TOOL_CALLS, Reply
from megatron_easyppo.episodes.agents.api import (
    ApiError,
    ChatRequest,
    Function,
    FunctionCall,
    Json,
    Message,
    completion,
    read_request,
)
from megatron_easyppo.episodes.agents.countdown import Countdown
from megatron_easyppo.episodes.agents.history import Context, History, SampledTurn
from megatron_easyppo.episodes.session import Session, seed_from
from megatron_easyppo.episodes.transcript import OpenSegment
from megatron_easyppo.sampling.requests import Completion

_MOST_REQUESTS_PAST_A_LIMIT = 100  # an agent that sends more is not about to finish

type Warn = Callable[[str, str], Awaitable[None]]  # a topic, on which a job warns only once, and the warning


@dataclass(frozen=True)
class Answer:
    completion: Json
    is_streamed: bool
    streams_usage: bool


@dataclass(frozen=True)
class _Sample:
    """A turn that the agent has not yet received. Until then it is no action, and is not recorded."""

    request: ChatRequest
    context: Context
    turns_before: int
    seed: int
    sampling: asyncio.Task[Completion]


@dataclass
class _Call:
    state: _Sample | Answer
    clients: int = 0  # that are waiting for it


class AgentCalls:
    def __init__(self, session: Session, warn: Warn) -> None:
        self._session = session
        self._warn = warn
        self._history = History(session.policy)
        self._calls: dict[int, list[_Call]] = defaultdict(list)  # by a digest of the request
        self._samples_of: Counter[int] = Counter()  # by a digest of the context
        self._requests = 0
        self._requests_past_the_limit = 0
        self.countdown = Countdown(session.config.max_episode_seconds)
        self.limit_reached: str | None = None
        self.last_refusal: ApiError | None = None

    async def chat(self, body: bytes, says_it_is_a_retry: bool = False, idempotency_key: str = "") -> Answer:
        """Answer one request.

        If its client goes away, cancel this: the sampling goes on, and a retry gets the result.
        """
        same = self._calls[hash((xxhash.xxh3_64_intdigest(body), idempotency_key))]
        abandoned = [call for call in same if isinstance(call.state, _Sample) and not call.clients]
        retried = abandoned or (same[-1:] if says_it_is_a_retry or idempotency_key else [])
        try:
            if not retried:
                same.append(_Call(self._begin(body)))
            return await self._answer_of((retried or same)[-1])
        except ApiError as error:
            self.last_refusal = error
            self._session.transcript.truncated |= error.code == "context_length_exceeded"
            raise

    def require_the_episode_to_go_on(self) -> None:
        if self._session.budget <= 0:
            self._reach_limit(f"rollout.max_response_tokens ({self._session.params.max_tokens})")
        if self.limit_reached:
            self._requests_past_the_limit += 1
            if self._requests_past_the_limit > _MOST_REQUESTS_PAST_A_LIMIT:
                self.countdown.expired.set()
            # Harnesses retry most errors, but they give up on a key that is refused.
            message = f"This episode has reached {self.limit_reached}, so its API key is no longer valid."
            raise ApiError(message, "episode_ended", status=401)

    def close(self) -> None:
        self.countdown.stop()
        for call in (call for same in self._calls.values() for call in same):
            if isinstance(call.state, _Sample):
                call.state.sampling.cancel()

    def _reach_limit(self, limit: str) -> None:
        """Record the limit, and leave the agent at most `task.timeout_seconds` to notice it and return its reward."""
        self.limit_reached = self.limit_reached or limit
        self.countdown.shorten_to(self._session.config.timeout_seconds)

    def _begin(self, body: bytes) -> _Sample:
        session, config = self._session, self._session.config
        self._requests += 1
        if self._requests > config.max_calls:
            self._reach_limit(f"task.max_calls ({config.max_calls})")
        self.require_the_episode_to_go_on()
        sampling = {"temperature": session.params.temperature, "top_p": session.params.top_p}
        request = read_request(body, sampling, session.policy.chat.template_args)
        if request.tools and not session.policy.replies.reads_tool_calls:
            raise ApiError(f"Tools are not supported, as {NO_TOOL_CALLS}.", "unsupported_parameter", "tools")
        context = self._history.context_of(request.messages, request.tools)
        max_tokens = min(
            self._room_in_the_budget(context),
            session.room_after(context.tokens),
            *filter(None, (request.max_tokens, config.max_turn_tokens)),
        )
        # The seed follows from what the model is shown, and not from the order in which overlapping calls arrive.
        digest = xxhash.xxh3_64_intdigest(context.tokens)
        seed = seed_from(session.seed, digest, self._samples_of[digest])
        self._samples_of[digest] += 1
        task = asyncio.create_task(self._sample(request, context, max_tokens, seed))
        return _Sample(request, context, session.transcript.turns_ended, seed, task)

    async def _sample(self, request: ChatRequest, context: Context, max_tokens: int, seed: int) -> Completion:
        if request.overridden:
            await self._warn(
                "overridden parameters",
                f"the agent sets {', '.join(request.overridden)}, but the run's own sampling settings are used "
                "instead, since the trainer needs samples from the policy itself at rollout.temperature",
            )
        segment = context.extended_segment()
        return await self._session.sample(context.tokens, max_tokens, request.stop, seed, request.tools, segment)

    def _room_in_the_budget(self, context: Context) -> int:
        """How many tokens the turn may have, once those that the call adds to a segment are counted."""
        segment = context.extended_segment()
        added = context.tokens[len(segment.tokens) :] if segment else ()
        if len(added) >= self._session.budget:
            self._session.transcript.leave_out_observation([] if self.limit_reached else added)
            self._reach_limit(f"rollout.max_response_tokens ({self._session.params.max_tokens})")
            self.require_the_episode_to_go_on()
        return self._session.budget - len(added)

    async def _answer_of(self, call: _Call) -> Answer:
        if isinstance(call.state, _Sample):
            call.clients += 1
            try:
                with self.countdown.paused():  # so that the load on the servers cannot decide a reward
                    await asyncio.shield(call.state.sampling)
            finally:
                call.clients -= 1
        if isinstance(call.state, _Sample):
            call.state = self._record(call.state)
        return call.state

    def _record(self, sample: _Sample) -> Answer:
        session, transcript, request, context = self._session, self._session.transcript, sample.request, sample.context
        # Calls that overlapped this one may have used some of the budget, or have extended its segment first.
        sampled = sample.sampling.result().beginning(self._room_in_the_budget(context))
        last_turn = context.last_turn
        if segment := context.extended_segment():
            transcript.add_observation(segment, context.tokens[len(segment.tokens) :], "")
        else:
            segment = OpenSegment(context.tokens, sample.turns_before, last_turn.segment if last_turn else None)
        if last_turn and context.observation and not transcript.turns[last_turn.index].observation:
            transcript.answer_turn(last_turn.index, context.observation)

        text, has_stopped = session.policy.text_of(sampled), session.has_stopped(sampled, request.stop)
        visible, stop = _before_the_first(request.stop, text)
        reply = session.policy.replies.parse(visible, request.tools if request.most_tool_calls != 0 else ())
        message = _message_of(reply, has_stopped, request.most_tool_calls, sample.seed)
        index = transcript.add_turn(segment, sampled, Turn(text, None, reply.tool_calls))
        # A limit that the agent has set itself is its own way to end a turn, unless the run's would have ended it too.
        met_the_runs_limit = (
            session.room_after(segment.tokens) <= 0 or len(sampled.tokens) == session.config.max_turn_tokens
        )
        transcript.truncated = not has_stopped and (met_the_runs_limit or len(sampled.tokens) != request.max_tokens)

        other_forms = [replace(message, content=message.text + stop), Message("assistant", visible)]
        other_forms += [replace(message, content="")] if message.tool_calls else []
        turn = SampledTurn(
            message, segment, len(context.tokens), len(segment.tokens), index, last_turn, request.messages[-1]
        )
        self._history.remember(context, turn, other_forms)

        reason = "length" if not has_stopped else "tool_calls" if message.tool_calls else "stop"
        whole = completion(f"chatcmpl-{sample.seed:x}", message, reason, len(context.tokens), len(sampled.tokens))
        return Answer(whole, request.is_streamed, request.streams_usage)


def _before_the_first(stops: tuple[str, ...], text: str) -> tuple[str, str]:
    """The text up to the first stop string in it, and that string."""
    place, stop = min(((text.index(stop), stop) for stop in stops if stop in text), default=(len(text), ""))
    return text[:place], stop


def _message_of(reply: Reply, has_stopped: bool, most_calls: int | None, seed: int) -> Message:
    """The model's reply as an assistant message.

    A malformed tool call reaches the harness as OpenAI's own do, with arguments that are not a JSON object, and the
    harness then tells the model. A call that was cut off, or that names no tool, stays in the content.
    """
    content, calls = reply.content, [_function_of(call) for call in reply.tool_calls]
    if malformed := next((call for call in reply.tool_calls if call.error), None):
        as_a_call = Function(malformed.name, f"malformed call: {content}")  # the text alone may be valid JSON
        content, calls = ("", [as_a_call]) if malformed.name and has_stopped else (content, [])
    with_ids = tuple(
        FunctionCall(call, f"call_{seed_from(seed, place):x}") for place, call in enumerate(calls[:most_calls])
    )
    return Message("assistant", content, reasoning_content=reply.reasoning or None, tool_calls=with_ids)


def _function_of(call: ToolCall) -> Function:
    """The call in the API's form, without lone surrogates from the model's JSON, which no request could send back."""
    return Function(*map(whole_characters, (call.name, json.dumps(call.arguments, ensure_ascii=False))))
