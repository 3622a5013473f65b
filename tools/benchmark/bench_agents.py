"""What the endpoint adds to an agent's call. The workers and the agents are real, and the server answers at once.

The same agents also send the same number of tokens straight to that server, and the difference is what we add.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import socket
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from aiohttp import web
from measuring import Figures, show
from timed_agent import TURN_TOKENS

from megatron_easyppo import event_loop
from megatron_easyppo.cluster.environment import raise_resource_limits
from megatron_easyppo.cluster.nodes import LOOPBACK
from megatron_easyppo.config import load_config
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.sampler import EpisodeSampler
from megatron_easyppo.episodes.setup import open_nodes
from megatron_easyppo.errors import RunError
from megatron_easyppo.sampling.requests import SamplingParams
from megatron_easyppo.sampling.vllm.plugin import SECRET_VARIABLE
from megatron_easyppo.sampling.vllm.server import Server
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.weights.folder import ModelFolder

_POSITIONS = 2**17
_TURN_COUNTS = (50, 100, 200, 400)


def main(options: argparse.Namespace) -> None:
    raise_resource_limits(uses_infiniband=False)
    os.environ[SECRET_VARIABLE] = "unused"
    model = ModelFolder.find(options.model, with_weights=False)
    model.architecture.hf.max_position_embeddings = _POSITIONS  # no weights are used
    listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
    turn = [*model.tokenizer.encode(" word", add_special_tokens=False) * (TURN_TOKENS - 1), model.stop_tokens[0]]
    server = multiprocessing.get_context("fork").Process(target=_answer_at_once, args=(listener, turn), daemon=True)
    server.start()
    port = listener.getsockname()[1]

    def play(episodes: int, **arguments: Any) -> list[Episode]:
        return _play(options.output, model, port, episodes, arguments | {"server": f"{LOOPBACK}:{port}"})

    crowd = play(options.episodes, tokens=options.tokens, turns=10, pause=options.episodes / options.rate)
    figures = _call_figures(crowd)
    for turns in _TURN_COUNTS:
        alone = [play(1, tokens=500, turns=turns, pause=0)[0] for _ in range(options.repeats)]
        figures[f"one episode of {turns} turns, s"] = [each.extras["ours"] * turns for each in alone]
        figures[f"the same {turns} requests straight to the server, s"] = [
            each.extras["direct"] * turns for each in alone
        ]
    show({"measured": figures}, options)


def _call_figures(episodes: list[Episode]) -> Figures:
    """Each episode reports the means of its own calls."""

    def mean(name: str) -> float:
        return 1000 * fmean(episode.extras[name] for episode in episodes)

    first_end = min(episode.extras["closed"] for episode in episodes)
    return {
        "episodes open at once": [sum(episode.extras["opened"] < first_end for episode in episodes)],
        "tokens in an episode's last context": [len(episode.segments[0].tokens) for episode in episodes],
        "a call that extends a segment, ms": [mean("ours")],
        "the same request straight to the server, ms": [mean("direct")],
        "added to a call, mean over all calls, ms": [mean("ours") - mean("direct")],
        "added to a call, by episode, ms": [1000 * (each.extras["ours"] - each.extras["direct"]) for each in episodes],
        "an episode's first call, which tokenises its whole prompt, ms": [mean("first")],
        "memory of an agent's process, MiB": [episode.extras["memory"] / 2**20 for episode in episodes],
    }


def _play(folder: Path, model: ModelFolder, port: int, count: int, arguments: dict[str, Any]) -> list[Episode]:
    (rows := folder / "agent_rows.jsonl").write_text('{"prompt": "unused"}\n')
    settings = {
        "model.path": model.path,
        "data.train": rows,
        "data.max_prompt_tokens": _POSITIONS // 4,
        "task.name": f"{Path(__file__).with_name('timed_agent.py')}:Timed",
        "task.args": json.dumps(arguments | {"episodes": count}),
        "task.concurrency": count,
        "task.max_calls": arguments["turns"] + 1,
        "rollout.max_response_tokens": _POSITIONS // 2,
    }
    config = load_config([f"{key}={value}" for key, value in settings.items()], "check")
    prompts = Prompts(config, model.tokenizer, model.vocab_size, _POSITIONS)
    servers = [Server("the stand-in server", LOOPBACK, port, 1, Path(os.devnull), 600)]
    stand_in: Any = SimpleNamespace(sampling=nullcontext)
    with open_nodes(config, model, prompts, servers) as nodes:
        sampler = EpisodeSampler(config, prompts.tasks, stand_in, nodes, stand_in, servers)
        params = SamplingParams(config.rollout.max_response_tokens, 1.0)
        episodes = event_loop.run(sampler.sample_whole(prompts.training_slice(0, count), 1, params, "benchmark"))
    if faulty := [each for each in episodes if each.error or each.truncated or len(each.segments) != 1]:
        raise RunError(f"{len(faulty)} episodes are not one whole segment: {faulty[0].error}")
    return episodes


def _answer_at_once(listener: socket.socket, turn: list[int]) -> None:
    """It also holds the agents at a barrier, so that all of their episodes are open before any is timed."""
    choice = {
        "token_ids": turn,
        "logprobs": {"content": [{"logprob": -1.0}] * len(turn)},
        "weight_versions": [{"version": "0", "start": 0, "end": len(turn)}],
    }
    reply = json.dumps({"choices": [choice]}).encode()
    barriers: dict[int, asyncio.Barrier] = {}

    async def generate(request: web.Request) -> web.Response:
        await request.read()
        return web.Response(body=reply)

    async def meet(request: web.Request) -> web.Response:
        parties = int(request.match_info["parties"])
        return web.json_response(await barriers.setdefault(parties, asyncio.Barrier(parties)).wait())

    app = web.Application(client_max_size=2**24)
    app.add_routes([web.post("/inference/v1/generate", generate), web.post("/meet/{parties}", meet)])
    web.run_app(app, sock=listener, backlog=socket.SOMAXCONN, print=None, access_log=None)
