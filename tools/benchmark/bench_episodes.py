"""The episode side alone: many slow judgements with few workers, and one worker's reading of vLLM's replies."""

import argparse
import json
import random
import time
from contextlib import closing
from pathlib import Path

from measuring import show

from megatron_easyppo import Problem, Turn, event_loop
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.errors import RunError
from megatron_easyppo.sampling.requests import Request, SamplingParams, StopRule
from megatron_easyppo.sampling.vllm.client import VllmClient
from megatron_easyppo.sampling.vllm.server import Server
from megatron_easyppo.tasks.runner import TaskRunner
from megatron_easyppo.tasks.scores import Score

_JUDGEMENTS, _WAIT_SECONDS, _WORKERS = 512, 10, 2
_REPLIES, _TOKENS_IN_A_REPLY, _VOCABULARY = 128, 8192, 151_000
_JUDGES = {
    "async": f"import asyncio\nasync def compute_score(solution_str): return await asyncio.sleep({_WAIT_SECONDS}, 1)",
    "blocking": f"import time\ndef compute_score(solution_str): return time.sleep({_WAIT_SECONDS}) or 1",
}


def main(options: argparse.Namespace) -> None:
    figures = {}
    for kind, source in _JUDGES.items():
        (path := options.output / f"{kind}_judge.py").write_text(source)
        name = f"{_JUDGEMENTS} {kind} judgements of {_WAIT_SECONDS} s with {_WORKERS} workers, s"
        figures[name] = [_judging_seconds(path.resolve()) for _ in range(options.repeats)]
    reply = _vllm_reply()
    rates = [_tokens_decoded_in_a_second(reply) / 1e6 for _ in range(1 + options.repeats)]
    show({"measured": figures | {"decoding, million tokens/s": rates[1:]}}, options)


def _judging_seconds(reward: Path) -> float:
    with closing(TaskRunner(TaskConfig(reward=str(reward), workers=_WORKERS, concurrency=_JUDGEMENTS))) as runner:
        started = time.perf_counter()
        scores = event_loop.run(runner.score(Problem(""), [[Turn("")]] * _JUDGEMENTS))
        seconds = time.perf_counter() - started
    if scores != [Score(1)] * _JUDGEMENTS:
        raise RunError(f"not every judgement succeeded: {next(score for score in scores if score != Score(1))}")
    return seconds


def _vllm_reply() -> bytes:
    """Written by vLLM's own classes, so that it has every field of a real one."""
    from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateTokensResponse

    chance = random.Random(0)
    tokens = [chance.randrange(_VOCABULARY) for _ in range(_TOKENS_IN_A_REPLY)]
    entries = [{"token_id": token, "logprob": -chance.expovariate(1), "rank": 1} for token in tokens]
    choice = {
        "index": 0,
        "token_ids": tokens,
        "logprobs": {"content": [entry | {"top_logprobs": [entry]} for entry in entries]},
        "weight_versions": [{"version": "1", "start": 0, "end": len(tokens)}],
    }
    return json.dumps(GenerateTokensResponse(choices=[choice]).model_dump(), separators=(",", ":")).encode()


def _tokens_decoded_in_a_second(reply: bytes) -> float:
    client = VllmClient(Server("no server", "", 0, 1, Path(), 1), StopRule(None, []))
    request = Request([0], SamplingParams(_TOKENS_IN_A_REPLY, 1.0), seed=0)
    started = time.perf_counter()
    tokens = sum(len(client.decode(reply, request).logprobs) for _ in range(_REPLIES))
    return tokens / (time.perf_counter() - started)
