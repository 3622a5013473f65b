"""An agent whose model can only find a secret through a sub-agent, which can only find it with a tool.

Both use the openai package, and know nothing of the trainer but its URL, key and model name.
"""

import json
import random

from megatron_easyppo import Task

ANSWERS, CUES = tuple("abcd"), tuple("ABCD")
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.content }} {% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)


def call_of(tool):
    return f"<tool_call>{json.dumps({'name': tool, 'arguments': {}})}</tool_call>"


async def agent(client, model, tool, use_tool):
    """It may call its one tool once. Returns its answer."""
    messages = [{"role": "user", "content": "secret?"}]
    tools = [{"type": "function", "function": {"name": tool, "parameters": {"type": "object", "properties": {}}}}]
    for may_call in (True, False):
        reply = await client.chat.completions.create(model=model, messages=messages, tools=tools, max_tokens=1)
        message = reply.choices[0].message
        if not (may_call and message.tool_calls and message.tool_calls[0].function.name == tool):
            return message.content or ""
        # A call's id follows from the run's seed, so the run repeats.
        result = await use_tool(random.Random(message.tool_calls[0].id))
        messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result}]


class Relay(Task):
    def start(self):
        from openai import AsyncOpenAI  # a GPU machine collects the tests without it

        self.client = AsyncOpenAI(api_key="not yet known")

    async def run(self, problem, session):
        client = self.client.with_options(base_url=session.base_url, api_key=session.api_key)

        async def look(rng):
            return self.cue_for(problem, rng)

        async def delegate(rng):
            answer = await agent(client, session.model, "look", look)
            return answer.upper() if answer in ANSWERS else rng.choice(CUES)

        return float(await agent(client, session.model, "delegate", delegate) == problem.answer)

    def cue_for(self, problem, rng):
        return problem.answer.upper()


class BlindRelay(Relay):
    """The control. Its tool's cue says nothing about the secret."""

    def cue_for(self, problem, rng):
        return rng.choice(CUES)
