"""Episodes are played, scored, held and written on every node, and the run is that of one node."""

import asyncio
import json
import os
import signal
import socket
from functools import partial
from pathlib import Path

import psutil
import pytest
from support import classifiers, tiny
from support.ranks import has_reached, layout, processes_of, train, two_nodes, wait_for
from support.runs import SCHEDULE, assert_same_run, saved_steps
from support.tasks import CHATTER
from support.tiny import read_jsonl

from megatron_easyppo.cluster.channel import ChannelClosed
from megatron_easyppo.cluster.remote import Listener, accept_channels
from megatron_easyppo.config.task_section import TaskConfig

# It leaves a file for each node that it runs on.
NOTING_ITS_NODE = """
import os, pathlib
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    pathlib.Path(__file__).with_name(f"scored_on_{os.environ.get('TEST_NODE')}").touch()
    return sum(character.islower() for character in solution_str) / max(1, len(solution_str))
"""


def finish(launchers):
    for launcher in launchers:
        assert launcher.wait(300) == 0, launcher.stderr.read()


def episode_process(launcher):
    (process,) = [child for child in psutil.Process(launcher.pid).children() if "episodes.node" in str(child.cmdline())]
    return process


def test_a_run_on_two_nodes_outlives_an_episode_process_and_equals_one_nodes(settings, unbroken, cpu_environment):
    (folder := (run := settings["run.dir"]).parent).joinpath("reward.py").write_text(NOTING_ITS_NODE)
    settings |= SCHEDULE | layout(data=2)
    restart = folder / "restart"
    with two_nodes(settings | {"run.steps": 10_000}, cpu_environment, f"--restart-file={restart}") as launchers:
        wait_for(partial(has_reached, run, 1), 200, pause=0.02)
        episode_process(launchers[1]).kill()
        assert [launcher.wait(60) for launcher in launchers] == [1, 1]
        assert f"the episode process on {socket.gethostname()} was killed" in launchers[0].stderr.read()
    assert saved_steps(run)[-1] == f"step_{read_jsonl(run / 'metrics.jsonl')[-1]['step']:06}"
    assert json.loads(restart.read_text()) == {"step": 0, "restarts": 0}
    wait_for(lambda: not processes_of(run), 10)

    with two_nodes(settings, cpu_environment, f"--restart-file={restart}") as launchers:
        finish(launchers)
    assert sorted(path.name for path in folder.glob("scored_on_*")) == ["scored_on_0", "scored_on_1"]
    assert_same_run(run, unbroken, tolerance=1e-4)
    assert not restart.exists()


@pytest.mark.slow
def test_tools_and_a_reward_model_on_two_nodes(settings, cpu_environment, tmp_path):
    del settings["task.reward"]
    settings |= {"task.reward_model": classifiers.make_classifier(tmp_path / "classifier"), "run.steps": 2}
    settings |= {"task.name": CHATTER, "task.max_turns": 2, "rollout.max_response_tokens": 40, "eval.every": 0}
    tiny.write_jsonl(settings["data.train"], [{"prompt": f"Go {n}", "answer": "user"} for n in range(3)])
    train(settings | {"run.dir": tmp_path / "one_node"})
    with two_nodes(settings | layout(data=2), cpu_environment) as launchers:
        finish(launchers)
    assert_same_run(settings["run.dir"], tmp_path / "one_node", tolerance=1e-4)


@pytest.mark.slow
def test_a_frozen_episode_process_is_named(settings, cpu_environment):
    settings |= layout(data=2) | {"run.steps": 10_000, "run.hang_timeout_seconds": 20}
    with two_nodes(settings, cpu_environment) as launchers:
        wait_for(partial(has_reached, settings["run.dir"], 2), 200)
        os.kill(episode_process(launchers[1]).pid, signal.SIGSTOP)
        assert launchers[0].wait(90) == 1
        error = launchers[0].stderr.read()
    assert f"the episode process on {socket.gethostname()} has died or does not answer" in error and "is saved" in error


def test_only_the_jobs_secret_opens_a_channel():
    class Handler:
        async def ping(self):
            return "here"

    async def main():
        listening = socket.create_server(("127.0.0.1", 0))
        listener = Listener("a node", *listening.getsockname(), Path())
        accepting = asyncio.create_task(accept_channels(listening, "right", Handler()))
        with pytest.raises(ChannelClosed):
            await listener.connect("wrong", None, 10)
        for guess in (b"", b"\0\0\0\5guess", b"\x7f" * 64):
            with socket.create_connection(listening.getsockname()) as stranger:
                stranger.sendall(guess)
        assert await (await listener.connect("right", None, 10)).call("ping") == "here"
        assert not accepting.done()

    asyncio.run(main())


@pytest.mark.parametrize(
    ("settings", "limits"),
    [
        ({}, [128, 128, 128]),
        ({"concurrency": 8}, [3, 3, 2]),
        ({"concurrency": 2}, [1, 1]),
        ({"nodes": 2}, [128, 128]),
        ({"judge_url": "http://judge:8081"}, [128]),
        ({"retriever_url": "http://index:8000"}, [128]),
        ({"reward_model": "http://127.0.0.1:8000"}, [128]),
        ({"reward_model": "http://localhost.example.org:8000"}, [128, 128, 128]),
        ({"name": "tools", "tools": ["http://LOCALHOST:9000/mcp"]}, [128]),
        ({"args": {"judge": {"base_url": "http://localhost:8000/v1"}}}, [128]),
        ({"args": {"base_url": "http://localhost:8000/v1"}, "nodes": 9}, [128, 128, 128]),
    ],
)
def test_which_of_three_nodes_run_the_task_and_how_many_calls_each_may_make(settings, limits):
    assert [share.calls_at_once for share in TaskConfig(**settings).divided_among(3)] == limits
