"""Agents' episodes against a policy that follows a script, and a tiny model that calls a tool."""

import asyncio
import json
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import torch
import transformers

from megatron_easyppo import AgentSession, event_loop
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.chat import ChatFormat
from megatron_easyppo.episodes.agents.endpoint import Endpoint
from megatron_easyppo.episodes.agents.play import AgentEpisode
from megatron_easyppo.episodes.sampler import EpisodeSampler
from megatron_easyppo.episodes.session import PolicyFormat, Session
from megatron_easyppo.episodes.setup import open_nodes
from megatron_easyppo.sampling.requests import Completion, SamplingParams, StopRule
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.tasks.scores import Score
from megatron_easyppo.weights.folder import ModelFolder
from support import tiny
from support.ranks import config_from

# Like Qwen3's, it shows tools, and removes the reasoning of earlier turns.
TEMPLATE = (
    "{% for tool in tools or [] %}[offer]{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def tool(name, **types):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def user(text):
    return {"role": "user", "content": text}


class Script:
    """An engine whose turns are the given texts, or what a function makes of the text that it is shown."""

    def __init__(self, tokenizer, replies, end="</s>"):
        self.tokenizer, self.requests, self.completions = tokenizer, [], []
        self.rule = StopRule(tokenizer, tokenizer.convert_tokens_to_ids(["</s>", end]))
        self._replies, self._end = replies if callable(replies) else iter(replies), end

    @asynccontextmanager
    async def sampling(self):
        yield lambda group, is_agent=False: self

    async def generate(self, request):
        self.requests.append(request)
        shown = self.tokenizer.decode(request.tokens)
        text = self._replies(shown) if callable(self._replies) else next(self._replies)
        text = await text if asyncio.iscoroutine(text) else text
        tokens = []
        for token in self.tokenizer.encode(text + self._end, add_special_tokens=False)[: request.params.max_tokens]:
            tokens.append(token)
            if self.rule.has_stopped(tokens, request.params):
                break
        self.completions.append(Completion(tokens, [-0.5] * len(tokens), [0] * len(tokens)))
        return self.completions[-1]

    def close(self):
        pass


@dataclass
class Played:
    outcome: object
    transcript: object
    script: Script
    warnings: list

    @property
    def segments(self):
        return self.transcript.segments()

    @property
    def texts(self):
        return [self.script.tokenizer.decode(segment.tokens) for segment in self.segments]

    @property
    def trained(self):
        return [self.script.tokenizer.decode(segment.tokens[segment.action_mask]) for segment in self.segments]


def play(agent, replies, tokenizer=None, end="</s>", window=2000, max_tokens=1000, **task):
    """`agent(session)` runs in this process, against the real endpoint. Whatever it raises fails the test."""
    tokenizer = tokenizer or tiny.make_tokenizer(TEMPLATE)
    script, warnings = Script(tokenizer, replies, end), []
    policy = PolicyFormat(ChatFormat(tokenizer, True), script.rule, len(tokenizer), window)
    session = Session(script.generate, SamplingParams(max_tokens, 1.0), 0, policy, TaskConfig(**task))

    async def warn(_topic, warning):
        warnings.append(warning)

    async def run(address):
        own = AgentSession(address)
        await asyncio.to_thread(own._begin)
        return Score.of(await agent(own) or 0)

    async def main():
        endpoint = Endpoint(window)
        try:
            return await AgentEpisode(session, None, False, warn).play(endpoint, run)
        finally:
            await endpoint.close()

    return Played(asyncio.run(main()), session.transcript, script, warnings)


@contextmanager
def scripted_sampler(settings, replies):
    """The real workers and task processes. Yields a function from a number of samples to the episodes of all rows."""
    config = config_from({"task.workers": 1, "task.max_error_fraction": 1} | settings)
    model = ModelFolder(settings["model.path"])
    prompts = Prompts(config, model.tokenizer, model.vocab_size, model.architecture.hf.max_position_embeddings)
    params = SamplingParams(config.rollout.max_response_tokens, 1.0)
    with open_nodes(config, model, prompts) as nodes:
        sampler = EpisodeSampler(config, prompts.tasks, Script(model.tokenizer, replies), nodes, None)
        (file,) = prompts.train.values()
        yield lambda samples=1: event_loop.run(sampler.sample_whole(file, samples, params, "test"))


def make_model_with_tools(folder):
    """Only </s> ends its turns, so a call may hold any character."""
    tiny.make_model(folder, tied=False, max_position_embeddings=8192)
    tiny.make_tokenizer(TEMPLATE).save_pretrained(folder)
    transformers.GenerationConfig(eos_token_id=tiny.EOS).save_pretrained(folder)
    return folder


CALL = call("bash", command="echo hello", input="Help.")  # it suits mini-swe-agent's tool, and an agent as a tool


def make_calling_model(folder):
    """A random model. Many of its tokens end a turn, and many are one that spells a whole tool call."""
    tokenizer = tiny.make_tokenizer(TEMPLATE)
    make_model_with_tools(folder)
    tokenizer.add_tokens([CALL])
    tokenizer.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        # One large constant feature, which the head can use as a bias.
        model.model.embed_tokens.weight[:, 0] = 8
        model.model.norm.weight[0] = 1
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[[tiny.EOS, tiny.TOKENS], 0] = torch.tensor([0.85, 0.78])
    model.save_pretrained(folder)
    return folder
