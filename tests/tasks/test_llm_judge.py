"""The manual's LLM judge, through the openai client and a real vLLM server on the CPU."""

import socket
import sys
from contextlib import closing, suppress
from urllib.request import urlopen

import pytest
import torch
from support import reference, tiny
from support.ranks import wait_for
from support.tasks import manual_example, scores

from megatron_easyppo import Problem
from megatron_easyppo.cluster.nodes import LOOPBACK
from megatron_easyppo.cluster.processes import Children
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.sampling.vllm.command import server_environment
from megatron_easyppo.tasks.runner import TaskRunner

pytestmark = pytest.mark.vllm


def answers(url):
    with suppress(OSError):
        return urlopen(f"{url}/health").status == 200


@torch.no_grad()
def make_judge(folder):
    """A random model with the tokens "Yes. " and "No. ", one of which is always its likeliest."""
    model, tokenizer = reference.load_policy(tiny.make_model(folder, tied=False)), tiny.make_tokenizer()
    tokenizer.add_tokens(["Yes. ", "No. "])
    head, direction = model.lm_head.weight, model.lm_head.weight[0].clone()
    head.zero_()
    head[tiny.TOKENS], head[tiny.TOKENS + 1] = direction, -direction
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)

    def says_yes(question):
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        return float(model(**inputs).logits[0, -1].argmax() == tiny.TOKENS)

    return says_yes


def test_its_verdicts_are_the_judging_models_and_an_outage_is_no_verdict(tmp_path, vllm_environment):
    says_yes = make_judge(folder := tmp_path / "model")
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    url, responses = f"http://{LOOPBACK}:{port}", [chr(60 + number) * 4 * number for number in range(40)]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), "--served-model-name=judge"]
    command += [f"--host={LOOPBACK}", f"--port={port}", "--dtype=float32", "--enforce-eager"]
    command += [f"--kv-cache-memory-bytes={2**28}", "--generation-config=vllm"]
    environment = vllm_environment | server_environment([], "gloo") | {"GLOO_SOCKET_IFNAME": "lo"}
    name, args = f"{manual_example(tmp_path, 'judge.py')}:Judged", {"url": f"{url}/v1", "model": "judge"}
    expected = [says_yes(f"Reference: 7\nResponse: {text}\nDo they agree? Say yes or no.") for text in responses]
    assert set(expected) == {0, 1}
    cases = [(Problem("?", 7), response) for response in responses]

    with closing(TaskRunner(TaskConfig(name=name, args=args, workers=1, retries=0, timeout_seconds=200.0))) as runner:
        with Children() as children:
            server = children.start("vLLM", command, environment, tmp_path / "vllm.log")
            wait_for(lambda: answers(url) or server.process.poll() is not None, 400, pause=0.5)
            assert server.process.poll() is None, server.log.read_text()
            verdicts = scores(runner, *cases[:20]) + scores(runner, *cases[20:])  # the same client serves both
        (after,) = scores(runner, cases[0])

    assert [getattr(verdict, "reward", verdict) for verdict in verdicts] == expected
    assert after.is_transient and "APIConnectionError" in after.reason
