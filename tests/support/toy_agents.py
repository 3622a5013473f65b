"""Agents that misbehave in the way that a row's answer names, and one that plays a tree of calls."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import openai

from megatron_easyppo import ChatError, Observation, Task

DAEMON = "import os, sys, time; os.setsid(); os.fork() and os._exit(0); "
DAEMON += "open(sys.argv[1], 'w').write(str(os.getpid())); time.sleep(600)"


class Unruly(Task):
    async def run(self, problem, session):
        self.note = Path(self.args["folder"], problem.answer)
        return await getattr(self, problem.answer)(session)

    def leave_a_daemon(self):
        subprocess.run([sys.executable, "-c", DAEMON, self.note], check=True)
        while not (self.note.exists() and self.note.read_text()):
            time.sleep(0.01)

    async def blocks_with_a_global_key(self, session):
        assert "OPENAI_API_KEY" not in os.environ and Path.cwd() != self.note.parent
        os.environ.update(OPENAI_BASE_URL=session.base_url, OPENAI_API_KEY=session.api_key)
        os.chdir(self.note.parent)
        time.sleep(0.2)
        openai.OpenAI(max_retries=0).chat.completions.create(
            model=session.model, messages=[{"role": "user", "content": session.api_key}]
        )
        return {"score": 1, "key": int(session.api_key[-8:], 16)}

    async def hangs(self, session):
        await session.chat("Hi")
        session.reward(0.25)
        self.leave_a_daemon()
        try:
            time.sleep(600)
        finally:
            self.note.with_suffix(".tidied").touch()

    async def hangs_in_a_sub_task(self, session):
        async def tool():
            time.sleep(600)

        await session.chat("Hi")
        try:
            await asyncio.gather(tool())
        finally:
            self.note.with_suffix(".tidied").touch()

    async def leaves_a_thread(self, session):
        def sample_with_the_next_key():
            while self.session is session:
                time.sleep(0.01)
            asyncio.run(self.session.chat("From the episode before"))

        self.session = session
        await session.chat("Hi")
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(sample_with_the_next_key), 0.5)
        return 1

    async def ignores_every_signal_and_error(self, session):
        self.leave_a_daemon()
        while True:
            with suppress(BaseException):
                await session.chat("Hi")

    async def finishes_but_leaves_a_daemon(self, session):
        await session.chat("Hi")
        self.leave_a_daemon()
        return 1

    async def raises_at_the_limit(self, session):
        while True:
            await session.chat("Hi")

    async def crashes_once(self, session):
        await session.chat("Hi")
        if not self.note.exists():
            self.leave_a_daemon()
            os._exit(1)
        return 1

    async def raises(self, session):
        await session.chat("Hi")
        raise KeyError("a bug")

    async def never_calls(self, session):
        return 1

    async def returns_nothing(self, session):
        await session.chat("Hi")

    async def only_pays(self, session):
        session.reward(0.125)
        await session.chat("Hi")
        session.reward(0.5)

    async def returns_text(self, session):
        await session.chat("Hi")
        return "good"

    async def keeps_its_key(self, session):
        await session.chat("Hi")
        self.note.write_text(f"{session.base_url} {session.api_key}")
        return 1


class Wrapping(Task):
    """It asks for a plan, and then runs the default loop."""

    async def run(self, problem, session):
        await session.chat("Plan")
        await super().run(problem, session)

    def observe(self, problem, turns):
        if problem.answer == "broken":
            raise OSError("the tool is broken")
        return Observation("More", "user", 0.125) if len(turns) < 2 else None

    def score(self, problem, turns):
        return len(turns) / 4


class Branching(Task):
    """Two sub-agents that overlap, a reward on the way, and then a rewritten history."""

    async def run(self, problem, session):
        if problem.answer == 0:
            raise OSError("it fails before its first turn")
        history = [{"role": "user", "content": problem.prompt}]
        with suppress(ChatError):
            await self.speak(session, history, "go on")
            await asyncio.gather(*(self.sub_agent(session, name) for name in ("left", "right")))
            session.reward(0.25)
            await self.speak(session, history, "and on")
            await self.speak(session, history[2:], "end")
        text = "".join(message["content"] for message in history)
        return sum(map(str.islower, text)) / len(text) * 0.75

    async def sub_agent(self, session, name):
        history = [{"role": "user", "content": name}]
        await self.speak(session, history, "?")
        await self.speak(session, history, "?")

    async def speak(self, session, history, reply):
        history += [await session.chat(history, max_tokens=4), {"role": "user", "content": reply}]
