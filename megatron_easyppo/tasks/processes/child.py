"""A task process. It has one lasting event loop, so a client that the user's code keeps works in every call."""

import asyncio
import inspect
import os
import socket
import threading
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from megatron_easyppo.cluster.channel import Channel, parent_connection
from megatron_easyppo.cluster.descendants import continue_under_a_guardian
from megatron_easyppo.config.secrets import keep_secrets_out_of_logs
from megatron_easyppo.data.conversation import Problem
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.failures import Failure
from megatron_easyppo.tasks.processes.methods import Method
from megatron_easyppo.tasks.processes.protocol import Greeting, Unfinished
from megatron_easyppo.tasks.processes.threads import NeedsTheMainThread, Threads

_TICK_SECONDS = 0.1


@dataclass(eq=False)
class _Timer:
    seconds_left: float
    expired: asyncio.Future[None] = field(default_factory=asyncio.Future)


class _Server:
    """The pool calls its public coroutines."""

    def __init__(self, method: Method | UserError, threads: Threads) -> None:
        self._method = method
        self._threads = threads
        self._timers: set[_Timer] = set()

    async def serve(self, connection: socket.socket) -> None:
        channel = await Channel.open(connection, self)
        while not channel.receiving.done():
            await self._tick()
        os._exit(0)  # a normal exit would wait for the user's threads

    async def greet(self) -> Greeting:
        if isinstance(self._method, UserError):
            raise self._method
        return Greeting(os.getpid(), self._method.is_async, self._method.sources, self._method.findings)

    async def has_children(self) -> bool:
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        return True

    async def call(self, problem: Problem, turns_or_episodes: list[Any], seconds: float) -> Any:
        timer = _Timer(seconds)
        self._timers.add(timer)
        work = asyncio.create_task(self._result(problem, turns_or_episodes))
        try:
            await asyncio.wait([work, timer.expired], return_when=asyncio.FIRST_COMPLETED)
            return work.result() if work.done() else Unfinished.TIMED_OUT
        finally:
            work.cancel()
            self._timers.remove(timer)

    async def _result(self, problem: Problem, turns_or_episodes: list[Any]) -> Any:
        assert isinstance(self._method, Method)
        call = partial(self._method.function, problem, turns_or_episodes)
        try:
            result = call() if self._method.is_async else await asyncio.wrap_future(self._threads.submit(call))
            if isinstance(result, BaseException):
                raise result
            if inspect.isawaitable(result):
                result = await result
            return self._method.checked(result, turns_or_episodes)
        except NeedsTheMainThread:
            return Unfinished.NEEDS_THE_MAIN_THREAD
        except BaseException as error:  # a cancellation too: ours comes only when nobody waits for the result
            return Failure.of(error)

    async def _tick(self) -> None:
        """Time in which the process waits counts for every call. Time in which it is busy is divided among them.

        So a call does not run out of time because its neighbours compute, or block the event loop.
        """
        timers = list(self._timers)
        wall, processor = time.monotonic(), time.process_time()
        await asyncio.sleep(_TICK_SECONDS)
        elapsed = time.monotonic() - wall
        busy = min(elapsed, max(time.process_time() - processor, elapsed - _TICK_SECONDS))
        for timer in timers:
            timer.seconds_left -= elapsed - busy + busy / len(timers)
            if timer.seconds_left < 0 and not timer.expired.done():
                timer.expired.set_result(None)


def main() -> None:
    connection, (name, config) = parent_connection()
    continue_under_a_guardian(connection)
    keep_secrets_out_of_logs()
    threads = Threads()  # before the user's code imports anything from `signal`
    method: Method | UserError
    try:
        method = Method(name, config)
    except UserError as error:
        method = error
    serving = _Server(method, threads).serve(connection)
    # The user's function has the main thread, as it would in a script of its own.
    if isinstance(method, UserError) or method.is_async:
        asyncio.run(serving)
    else:
        threading.Thread(target=asyncio.run, args=[serving], daemon=True).start()
        threads.serve_in_the_main_thread()


if __name__ == "__main__":
    main()
