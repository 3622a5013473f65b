"""The client of a reward model's server, on one real vLLM server on the CPU."""

import asyncio
import json
import socket
import sys
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support.classifiers import TEMPLATE, exchange, make_classifier, plain_scores
from support.ranks import wait_for
from support.tasks import scores

from megatron_easyppo import Problem
from megatron_easyppo.cluster.nodes import LOOPBACK
from megatron_easyppo.cluster.processes import Children
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.errors import UserError
from megatron_easyppo.sampling.vllm.command import server_environment
from megatron_easyppo.tasks.reward_server import RewardServer
from megatron_easyppo.tasks.runner import TaskRunner

SHOWS_CALLS = (
    "{% for m in messages %}{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
)
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
CONVERSATIONS = [
    *(exchange(f"Say {'la' * n}", "lo " * (n * 7 % 11)) for n in range(6)),
    exchange("Où est la gare ?", "駅はあそこです。"),
    [{"role": "system", "content": "Be brief."}, *exchange("Hello?", "Hello."), *exchange("And now?", "Bye.")],
    [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "1"},
        {"role": "assistant", "content": "It is 1."},
    ],
]


def _free_port():
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return make_classifier(tmp_path_factory.mktemp("classifier"), "qwen3", template=SHOWS_CALLS + TEMPLATE)


@pytest.fixture(scope="module")
def url(tmp_path_factory, classifier, vllm_environment):
    port, log = _free_port(), tmp_path_factory.mktemp("server") / "vllm.log"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(classifier), "--dtype=float32"]
    command += [f"--host={LOOPBACK}", f"--port={port}", "--enforce-eager", f"--kv-cache-memory-bytes={2**25}"]
    variables = server_environment([], "gloo") | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    address = f"http://{LOOPBACK}:{port}"

    def is_ready():
        assert "Traceback" not in log.read_text(), log.read_text()
        with suppress(UserError):
            return asyncio.run(RewardServer(address).describe())

    with Children() as children:
        children.start("vLLM", command, vllm_environment | variables | {"VLLM_SERVER_DEV_MODE": "0"}, log)
        wait_for(is_ready, 300, pause=0.5)
        yield address


@pytest.mark.vllm
def test_scores_are_those_of_transformers(url, classifier):
    async def score_all():
        return await asyncio.gather(*map(RewardServer(url).score, CONVERSATIONS))

    assert asyncio.run(score_all()) == pytest.approx(plain_scores(classifier, CONVERSATIONS), abs=1e-4)


@pytest.mark.vllm
@pytest.mark.parametrize("path", ["", "/", "/v1", "/classify", "/classify/?key=hunter2"])
def test_the_url_may_name_the_server_or_its_route(url, classifier, path):
    described = asyncio.run(RewardServer(url.replace("//", "//me:hunter2@") + path).describe())
    assert str(classifier) in described and "hunter2" not in described


@pytest.mark.vllm
def test_a_conversation_that_is_too_long_is_refused_and_not_truncated(url, classifier):
    fits, too_long = (exchange("?", "a" * length) for length in (491, 492))  # the template adds 20 tokens
    assert [asyncio.run(RewardServer(url).score(fits))] == pytest.approx(plain_scores(classifier, [fits]), abs=1e-4)
    with pytest.raises(UserError, match=r"answered 400.*512"):
        asyncio.run(RewardServer(url).score(too_long))


@pytest.mark.vllm
def test_it_replaces_the_tasks_reward_and_a_refused_conversation_is_a_failure(url, classifier):
    with closing(TaskRunner(TaskConfig(reward_model=url, workers=1))) as runner:
        assert str(classifier) in runner.findings["reward"]
        fits, too_long = scores(runner, (Problem("Why?"), "Because."), (Problem("?"), "a" * 600))
    assert [fits.reward] == pytest.approx(plain_scores(classifier, [exchange("Why?", "Because.")]), abs=1e-4)
    assert "answered 400" in too_long.reason and not too_long.is_transient
    with pytest.raises(UserError, match=r"task\.reward_model: .*answered 404"):
        TaskRunner(TaskConfig(reward_model=f"{url}/other", workers=1))


@pytest.mark.vllm
def test_another_route_is_refused_at_the_start(url):
    with pytest.raises(UserError, match=r"(?s)answered 404.*vllm serve"):
        asyncio.run(RewardServer(f"{url}/score").describe())


def test_a_server_that_is_down_stops_a_start_but_is_an_outage_later():
    server = RewardServer(f"http://{LOOPBACK}:{_free_port()}")
    with pytest.raises(UserError, match=r"task.reward_model: .* did not answer"):
        asyncio.run(server.describe())
    with pytest.raises(ConnectionError):
        asyncio.run(server.score(CONVERSATIONS[0]))


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"data": [{"probs": [0.5, 1.5]}]}, "a classifier with 2 outputs"),
        ({"data": [{"probs": [float("nan")]}]}, "one finite score"),
        ([{"label": "good", "score": 0.9}], "one finite score"),
    ],
)
def test_a_reply_that_is_not_one_score_is_refused(reply, message):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with HTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(UserError, match=message):
            asyncio.run(RewardServer(f"http://{LOOPBACK}:{server.server_port}").describe())
