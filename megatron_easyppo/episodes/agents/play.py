"""One episode of an agent, from the start of its `run` method to the reward or the failure that results."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from megatron_easyppo.episodes.agents.api import ApiError
from megatron_easyppo.episodes.agents.calls import AgentCalls, Answer, Warn
from megatron_easyppo.episodes.agents.endpoint import Endpoint
from megatron_easyppo.episodes.session import Session, seed_from
from megatron_easyppo.tasks.agent_session import Address
from megatron_easyppo.tasks.failures import Failure
from megatron_easyppo.tasks.scores import Score

type Run = Callable[[Address], Coroutine[Any, Any, Score | Failure | None]]  # cancelling it ends the agent's processes
type DefaultLoop = Callable[[int], Awaitable[Failure | None]]  # of a seed


class AgentEpisode:
    def __init__(self, session: Session, default_loop: DefaultLoop, has_a_scorer: bool, warn: Warn) -> None:
        self._session = session
        self._default_loop = default_loop
        self._has_a_scorer = has_a_scorer
        self._warn = warn
        self._calls = AgentCalls(session, warn)
        self._default_loops = 0
        self._rewards_paid: list[float] = []
        self._tool_failure: Failure | None = None
        self._engine_error: Exception | None = None

    async def play(self, endpoint: Endpoint, run: Run) -> Score | Failure | None:
        """Run the agent, and return its reward or its failure, or None if the episode is still to be scored."""
        with endpoint.serving(self) as address:
            running, expiry = asyncio.create_task(run(address)), asyncio.create_task(self._expiry())
            try:
                await asyncio.wait([running, expiry], return_when=asyncio.FIRST_COMPLETED)
                result = running.result() if running.done() else None
            finally:
                running.cancel()
                expiry.cancel()
                self._calls.close()
        if self._engine_error:
            raise self._engine_error
        if isinstance(result, Score) and self._session.config.replaces_the_tasks_rewards:
            unused = "task.reward or task.reward_model scores only the episodes for which it returns nothing"
            await self._warn("returned reward", f"the task's run returns a reward, which is used; {unused}")
        return self._outcome(result)

    async def chat(self, body: bytes, says_it_is_a_retry: bool, idempotency_key: str) -> Answer:
        return await self._unless_the_engine_fails(self._calls.chat(body, says_it_is_a_retry, idempotency_key))

    async def control(self, action: str, argument: Any) -> None:
        """Carry out a request that the task process sends through its `AgentSession`."""
        match action:
            case "begin":  # its time does not run while it waits for a process
                self._calls.countdown.start()
            case "reward":
                self._rewards_paid.append(argument)
                self._session.transcript.add_reward(argument)
            case "default_loop":
                await self._unless_the_engine_fails(self._take_turns())

    async def _take_turns(self) -> None:
        self._calls.require_the_episode_to_go_on()
        self._default_loops += 1
        with self._calls.countdown.paused():  # the loop has limits of its own
            failure = await self._default_loop(seed_from(self._session.seed, "default loop", self._default_loops))
        if failure:
            self._tool_failure = Failure(failure.reason)  # it has had its retries
            raise ApiError(f"The task's observe failed: {failure.reason}", "tool_failed")

    async def _unless_the_engine_fails[T](self, work: Awaitable[T]) -> T:
        """Await `work`, and keep any error of the engine for `play` to raise.

        A lost server must end the job, and not pass for a failure of the agent, which might even swallow it.
        """
        try:
            return await work
        except ApiError:
            raise
        except Exception as error:
            self._engine_error = error
            self._calls.countdown.expired.set()
            raise ApiError("Sampling has failed, and the job is ending.", "episode_ended", status=401) from None

    async def _expiry(self) -> None:
        await self._calls.countdown.expired.wait()
        limit = f"task.max_episode_seconds ({self._session.config.max_episode_seconds:g})"
        self._calls.limit_reached = self._calls.limit_reached or limit

    def _outcome(self, result: Score | Failure | None) -> Score | Failure | None:
        transcript = self._session.transcript
        transcript.truncated |= self._calls.limit_reached is not None
        if self._tool_failure:
            return self._tool_failure
        if not transcript.turns:
            return self._failure_without_a_turn(result)
        if isinstance(result, Failure) and transcript.truncated and not result.is_transient:
            result = None  # an agent need not cope with a refused call, or with half a reply
        if result or self._has_a_scorer:
            return result
        if transcript.truncated:  # it must earn no more than a wrong answer would, and stay within the range
            lowest = self._session.config.reward_range[0]
            paid = sum(each.rewards.sum() for each in transcript.segments())
            return Score(max(min(lowest, 0), lowest - paid))
        if self._rewards_paid:
            return Score(0.0)
        return Failure("run returned no reward, and the task has no score method; return 0 if it has earned nothing")

    def _failure_without_a_turn(self, result: Score | Failure | None) -> Failure:
        if isinstance(result, Failure):
            return result
        if self._calls.last_refusal:
            return Failure(
                f"the agent got no turn from the model, as its request was refused: {self._calls.last_refusal}"
            )
        cause = f"before it reached {self._calls.limit_reached}" if self._calls.limit_reached else "at all"
        return Failure(f"the agent did not call the model {cause}; give it session.base_url, api_key and model")
