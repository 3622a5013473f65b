"""Many calls under way: calls that wait overlap, and one that hangs or crashes harms no other.

No test times anything. Calls that must overlap wait for each other, and would run into their time limit otherwise.
"""

import os
import subprocess
from contextlib import closing, contextmanager
from threading import Barrier, Lock

import psutil
import pytest
from support import tasks
from support.ranks import command, wait_for
from support.tasks import http_server
from support.tiny import overrides

from megatron_easyppo import Problem
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.tasks.failures import Failure
from megatron_easyppo.tasks.runner import TaskRunner
from megatron_easyppo.tasks.scores import Score

ASYNC_JUDGE = """
import aiohttp, asyncio, os, time

session = None

async def compute_score(solution_str, ground_truth):
    global session
    session = session or aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
    async with session.get(ground_truth, raise_for_status=True) as reply:
        await reply.read()
    return {"score": eval(solution_str), "pid": os.getpid()}
"""
PLAIN_JUDGE = """
import os, time, urllib.request

def compute_score(solution_str, ground_truth):
    urllib.request.urlopen(ground_truth).read()
    return {"score": eval(solution_str), "pid": os.getpid()}
"""
both_kinds = pytest.mark.parametrize("source", [ASYNC_JUDGE, PLAIN_JUDGE], ids=["async", "plain"])


@contextmanager
def scoring(folder, source, **settings):
    (folder / "my reward.py").write_text(source)
    with closing(TaskRunner(TaskConfig(reward=str(folder / "my reward.py"), **settings))) as runner:
        yield lambda responses, answer=None: tasks.scores(runner, *((Problem("", answer), r) for r in responses))


class Judge:
    """Its first `together` requests are answered only once all of them have arrived."""

    def __init__(self, together):
        self.barrier, self.lock = Barrier(together, timeout=60), Lock()
        self.requests = self.under_way = self.most_under_way = 0

    def __call__(self, route, body):
        with self.lock:
            self.requests += 1
            self.under_way += 1
            self.most_under_way = max(self.most_under_way, self.under_way)
            waits = self.requests <= self.barrier.parties
        if waits:
            self.barrier.wait()
        with self.lock:
            self.under_way -= 1
        return 200, 1


@both_kinds
def test_exactly_as_many_calls_as_the_concurrency_wait_at_once_with_two_workers(tmp_path, source):
    with http_server(judge := Judge(48)) as url, scoring(tmp_path, source, workers=2, concurrency=48) as score:
        results = score([str(number) for number in range(120)], url)
    assert [result.reward for result in results] == list(range(120))
    assert judge.most_under_way == 48 and judge.requests == 120
    processes = len({result.extras["pid"] for result in results})
    assert processes < 8 if source == ASYNC_JUDGE else processes >= 48


@both_kinds
@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("time.sleep(1000)", "task.timeout_seconds"),
        ("9 ** 9 ** 9", "task.timeout_seconds"),  # which never lets go of the interpreter
        ("os._exit(1)", "its process crashed"),
    ],
)
def test_a_call_that_hangs_or_crashes_among_others_fails_alone(tmp_path, source, code, reason):
    settings = {"workers": 1, "timeout_seconds": 4.0, "retries": 0}
    with http_server(Judge(8)) as url, scoring(tmp_path, source, **settings) as score:
        results = score(["1", "1", "1", code, "1", "1", "1", "1"], url)
    assert reason in results.pop(3).reason
    assert [result.reward for result in results] == [1] * 7


FAILS_IN_COMPANY = """
import asyncio, os, subprocess, sys

SPIN = "import time\\nend = time.process_time() + 0.1\\nwhile time.process_time() < end: pass"

def computes(solution_str, ground_truth):
    os.mkdir(f"{ground_truth}/mine")  # which fails if another call is under way
    exec(SPIN) if solution_str == "itself" else subprocess.run([sys.executable, "-Sc", SPIN])
    return os.rmdir(f"{ground_truth}/mine") or 1

async def awaits_a_program(solution_str, ground_truth):
    os.mkdir(f"{ground_truth}/mine")
    await (await asyncio.create_subprocess_exec(sys.executable, "-Sc", SPIN)).wait()
    return os.rmdir(f"{ground_truth}/mine") or 1
"""


@pytest.mark.parametrize("function", ["computes", "awaits_a_program"])
def test_no_more_calls_compute_at_once_than_there_are_workers(tmp_path, function):
    (tmp_path / "calls").mkdir()
    with scoring(tmp_path, f"{FAILS_IN_COMPANY}\ncompute_score = {function}", workers=1) as score:
        assert score(["itself"] * 6 + ["in a program"] * 6, str(tmp_path / "calls")) == [Score(1)] * 12


# Each works only if it has its process's main thread to itself, and like many graders, it hides its errors.
ASSUMES_IT_IS_ALONE = """
import asyncio, contextlib, io, os, pathlib, signal, sqlite3, tempfile, time

database = sqlite3.connect(":memory:")
loop = asyncio.new_event_loop()
folder = pathlib.Path(tempfile.mkdtemp(dir=os.path.dirname(__file__)))

def grade(text):
    (folder / "solution").write_text(text)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        loop.run_until_complete(asyncio.sleep(0.5))
        print(text, end="")
    signal.signal(signal.SIGALRM, print)
    return printed.getvalue() == (folder / "solution").read_text() == database.execute("select ?", [text]).fetchone()[0]

def plain(solution_str):
    try:
        return {"score": grade(solution_str), "pid": os.getpid()}
    except:
        return 0

async def hidden(solution_str):
    await asyncio.sleep(0.5)
    try:
        signal.signal(signal.SIGALRM, print)
        return {"score": 1, "pid": os.getpid()}
    except:
        return 0

def decorated(solution_str):
    return hidden(solution_str)
"""


@pytest.mark.parametrize("function", ["plain", "decorated"])
def test_a_plain_function_that_waits_overlaps_with_others_and_has_its_process_to_itself(tmp_path, function):
    with scoring(tmp_path, f"{ASSUMES_IT_IS_ALONE}\ncompute_score = {function}", workers=1) as score:
        results = score(list("abcdefghijklmnop"))
    assert [result.reward for result in results] == [1] * 16
    assert len({result.extras["pid"] for result in results}) > 1


LIMITS_ITSELF = """
import asyncio

one_at_a_time = asyncio.Semaphore(1)

async def compute_score(solution_str):
    async with one_at_a_time:
        return await asyncio.sleep(0.25, 1)
"""


def test_the_wait_behind_earlier_calls_does_not_count_against_the_time_limit(tmp_path):
    with scoring(tmp_path, LIMITS_ITSELF, workers=1, timeout_seconds=3.0) as score:
        assert score([""] * 24) == [Score(1)] * 24


def test_a_file_that_is_edited_during_a_job_only_ends_the_growth_of_its_pool(tmp_path):
    source = "import time\ndef compute_score(solution_str): return time.sleep(0.3) or 1"
    with scoring(tmp_path, source, workers=1) as score:
        (tmp_path / "my reward.py").write_text(f"{source} / 2")
        assert score([""] * 6) == [Score(1)] * 6


@both_kinds
@pytest.mark.parametrize(("status", "is_retried"), [(429, True), (503, True), (400, False)])
def test_a_rate_limit_or_an_outage_is_retried_and_a_refusal_is_not(tmp_path, source, status, is_retried):
    statuses = [200, status]
    with http_server(lambda *_: (statuses.pop(), 1)) as url, scoring(tmp_path, source, workers=1) as score:
        (result,) = score(["1"], url)
    assert isinstance(result, Score) == is_retried == (not statuses)


def test_the_errors_of_the_openai_client_are_told_apart(vllm_environment):
    """vLLM brings the library."""
    import openai

    def failure_of(url):
        with pytest.raises(openai.OpenAIError) as raised:
            openai.OpenAI(base_url=url, api_key="none", max_retries=0).models.list()
        return Failure.of(raised.value)

    for status, is_transient in [(429, True), (500, True), (401, False)]:
        with http_server(lambda *_, status=status: (status, {}), {"Retry-After": "7"}) as url:
            assert (failure_of(url).is_transient, failure_of(url).requested_delay) == (is_transient, 7)
    assert failure_of(url).is_transient  # the server has gone


GRADES_IN_A_CHILD = """
import multiprocessing
from scale import FULL

def grade(results):
    results.put(FULL)

def compute_score(solution_str):
    context = multiprocessing.get_context(solution_str or None)
    results = context.Queue()
    child = context.Process(target=grade, args=[results])
    child.start()
    child.join()
    return 0 if results.empty() else results.get()
"""


def test_a_child_process_finds_the_rewards_file_however_it_is_started(tmp_path):
    (tmp_path / "scale.py").write_text("FULL = 1")
    with scoring(tmp_path, GRADES_IN_A_CHILD, workers=1) as score:
        assert score(["", "fork", "spawn", "forkserver"]) == [Score(1)] * 4


LEAVES_PROCESSES = """
import multiprocessing, os, subprocess
from concurrent.futures import ProcessPoolExecutor
from megatron_easyppo import Task

class Untidy(Task):
    def start(self):
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        self.pool.submit(int).result()
        subprocess.run("trap '' TERM; setsid sleep 1000 &", shell=True)

    def score(self, problem, turns):
        open(self.args["sign"], "w").close()
        return 9 ** 9 ** 9 if self.args["hangs"] else self.pool.submit(len, "").result()
"""


def marked(mark):
    everyone = psutil.process_iter(["environ"])
    return [process for process in everyone if (process.info["environ"] or {}).get("MARK") == mark]


def test_no_process_outlives_the_command(settings, tmp_path):
    (tmp_path / "task.py").write_text(LEAVES_PROCESSES)
    del settings["task.reward"]
    settings |= {"task.name": f"{tmp_path / 'task.py'}:Untidy", "task.args.sign": tmp_path / "sign"}
    words, environment = overrides(settings | {"task.args.hangs": False}), os.environ | {"MARK": str(tmp_path)}
    # It returns only once nothing holds its output open.
    done = subprocess.run(command("check", *words), env=environment, capture_output=True, text=True, timeout=200)
    assert "no faults found" in done.stdout and not marked(str(tmp_path))


def test_no_process_outlives_a_command_that_is_killed_while_its_reward_hangs(settings, tmp_path):
    (tmp_path / "task.py").write_text(LEAVES_PROCESSES)
    del settings["task.reward"]
    settings |= {"task.name": f"{tmp_path / 'task.py'}:Untidy", "task.args.sign": tmp_path / "sign"}
    words, environment = overrides(settings | {"task.args.hangs": True}), os.environ | {"MARK": str(tmp_path)}
    with subprocess.Popen(command("check", *words), env=environment) as checking:
        wait_for((tmp_path / "sign").exists, 200)
        checking.kill()
    wait_for(lambda: not marked(str(tmp_path)), 30)
