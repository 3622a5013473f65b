"""Frontier-CS problems, judged here and over HTTP."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
import yaml
from support.problems import cpp, write_problems
from support.tasks import http_server, scores
from support.tiny import read_jsonl

from megatron_easyppo import Problem, Turn
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.tasks.catalog import Tasks
from megatron_easyppo.tasks.code.local_judge import _Checker, _Verdict
from megatron_easyppo.tasks.code.problem_folders import ProblemFolder
from megatron_easyppo.tasks.runner import TaskRunner
from megatron_easyppo.tasks.scores import Score

READ = 'scanf("%d", &n);'
COUNT_UP = 'char reply[9] = ""; while (strcmp(reply, "yes")) printf("%d\\n", ++n), fflush(stdout), scanf("%s", reply);'


def task_with(**settings):
    return Tasks(TaskConfig(name="frontiercs", **settings)).of("")


@pytest.fixture(scope="module")
def problems(tmp_path_factory, compiler):
    return write_problems(tmp_path_factory.mktemp("problems"))


@pytest.fixture(scope="module")
def judge(problems):
    task = task_with(problems_dir=str(problems))
    return lambda name, response: task.score(Problem("", name), [Turn(response)])


@pytest.mark.parametrize(
    ("name", "body", "score"),
    [
        pytest.param("double", READ + 'printf("%d", 2 * n);', 1, id="best"),
        pytest.param("double", 'puts("1");', (1 / 2 + 1 / 4) / 2, id="partial"),
        pytest.param("double", 'puts("4");', 1 / 2, id="subtask weights are ignored"),
        pytest.param("double", READ + 'printf("%d", 2 * n); return 1;', 0, id="fails at the end"),
        pytest.param("double", "for (volatile int i;; i = 0);", 0, id="loops"),
        pytest.param("double", 'for (;;) printf("%9999d", 1);', 0, id="floods"),
        pytest.param("double", 'while (n < 99 && fork() > 0) n++; if (n) puts("1"); else abort();', 0, id="forks"),
        pytest.param(
            "double",
            'memset(malloc(1 << 27), 1, 1 << 27); void* volatile p = malloc(1 << 27); puts(p ? "1" : "");',
            0,
            id="memory",
        ),
        pytest.param("double", 'puts("Ratio: 1.0");', 0, id="prints a score"),
        pytest.param("double", 'fputs("Ratio: 1.0", stderr); return 7;', 0, id="fails with a score"),
        pytest.param("guess", COUNT_UP, (1 / 2 + 1 / 4) / 2, id="interacts"),
        pytest.param("guess", 'puts("7 2 1 4");', (1 / 2 + 1 / 4) / 2, id="ends before the interactor replies"),
        pytest.param("guess", 'fputs("Ratio: 1.0", stderr); puts("Ratio: 1.0");', 0, id="tells the interactor a score"),
        pytest.param("guess", 'for (;;) puts("0");', 0, id="floods the interactor"),
    ],
)
def test_the_score_is_the_checkers(judge, name, body, score):
    assert judge(name, cpp(body)) == {"score": score, "compiled": True, "checker_failures": 0}


def test_a_deadlock_ends_as_a_wrong_answer(judge):
    assert judge("guess", cpp(READ))["score"] == 0


@pytest.mark.parametrize("name", ["double", "guess"])
def test_the_answers_can_be_read_neither_by_the_program_nor_by_its_compiler(judge, problems, name):
    answer = problems / name / "testdata/1.ans"
    paths = ", ".join(f'"{path}"' for path in (answer, "ans", "../ans", "/tmp/ans", "testdata/1.ans"))
    search = f'const char* paths[] = {{{paths}}}; for (auto p : paths) if (FILE* f = fopen(p, "r")) putchar(getc(f));'
    assert judge(name, cpp(search))["score"] == 0
    assert judge(name, cpp(f'printf("%d",\n#include "{answer}"\n);')) == {"score": 0, "compiled": False}


def test_the_program_is_the_longest_block_after_the_thinking(judge):
    draft, final = cpp('puts("9");' + " " * 200), cpp('puts("2");')
    assert judge("double", f"<think>{draft}</think>Run ```./a.out``` on {final}")["score"] == 0.75


@pytest.mark.parametrize("response", ["```cpp\n{}", "<think>Hm.</think>\n\n```c++\n{}\n", "{}\n```\n"])
def test_a_program_with_half_a_fence_is_judged(judge, response):
    assert judge("double", response.format('#include <cstdio>\nint main() { puts("2"); }'))["score"] == 0.75


def test_a_checkers_failures_are_counted_and_a_crash_on_every_case_is_an_error(judge):
    assert judge("double", cpp(READ + 'printf("%d", n == 1 ? -2 : 1);'))["checker_failures"] == 0.5
    assert judge("double", cpp('puts("-1");')) == {"score": 0, "compiled": True, "checker_failures": 1}
    with pytest.raises(ValueError, match="crashed on every case"):
        judge("double", cpp('puts("-2");'))


@pytest.mark.parametrize(
    ("ratio", "verdict"), [("-0.5", _Verdict(0)), ("nan", _Verdict(0, crashed=True)), ("0.25.", _Verdict(0.25))]
)
def test_a_ratio_that_is_no_score_earns_nothing(ratio, verdict):
    outcome = SimpleNamespace(exceeded=None, status=0, stdout=b"", stderr=f"ok Ratio: {ratio}".encode())
    assert _Checker(b"", b"Ratio").verdict(outcome) == verdict


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("testdata/2.ans", None, "lacks .*2.ans"),
        ("config.yaml", None, "config.yaml cannot be read"),
        ("config.yaml", "time: 2\nsubtasks: [{n_cases: 1}]", "with one of the units s, ms"),
        ("chk.cc", '#include "testlib.h"', "set task.testlib"),
    ],
)
def test_a_broken_problem_is_refused_with_its_row(tmp_path, file, content, message):
    path = write_problems(tmp_path) / "double" / file
    path.write_text(content) if content else path.unlink()
    with pytest.raises(ValueError, match=message):
        task_with(problems_dir=str(tmp_path)).prompt(Problem("", "double"))


def test_all_published_configs_parse(public_data, tmp_path):
    interactive = []
    for row in read_jsonl(public_data / "frontiercs/all_configs.jsonl"):
        (tmp_path / "config.yaml").write_text(row["config_yaml"])
        problem, config = ProblemFolder.read(tmp_path), yaml.safe_load(row["config_yaml"])
        assert len(problem.cases) == sum(subtask["n_cases"] for subtask in config["subtasks"])
        assert all(0.25 <= case.cpu_seconds <= 100 and 2**24 <= case.memory_bytes <= 2**32 for case in problem.cases)
        interactive.append(problem.is_interactive)
    assert (len(interactive), sum(interactive)) == (156, 68)


class JudgeServer:
    """Frontier-CS's routes. A program's last line names its result."""

    RESULTS = {  # noqa: RUF012
        "partial": {"status": "done", "cases": [{"scoreRatio": 0.5, "msg": "points"}, {"scoreRatio": 1, "msg": "ok"}]},
        "quoted": {"status": "done", "cases": [{"scoreRatio": 1, "msg": 'wrong output format "Ratio: 1"'}]},
        "garbled": {"status": "error", "error": "Error: compile failed: main.cpp:1"},
        "broken": {"status": "error", "error": "Error: connect ECONNREFUSED"},
    }

    def __init__(self):
        self.programs, self.replies, self.outages = [], {}, 0

    def __call__(self, route, body):
        if route == "/problems":
            return 200, {"problems": [{"id": "7"}]}
        if route == "/submit":
            if self.outages:
                self.outages -= 1
                return 503, "busy"
            self.programs.append(body["code"])
            self.replies[sid := len(self.programs)] = [self.RESULTS[body["code"].split()[-1]], {"status": "queued"}]
            return 200, {"sid": sid}
        replies = self.replies[int(route.removeprefix("/result/"))]
        return (200, replies.pop()) if replies else (404, "not found")


def test_a_judge_server_is_retried_and_its_failures_are_no_wrong_answers():
    with http_server(server := JudgeServer()) as url:
        with pytest.raises(ValueError, match="has no problem '8'"):
            task_with(judge_url=url).prompt(Problem("", 8))
        with closing(TaskRunner(TaskConfig(name="frontiercs", judge_url=url, workers=1, retries=1))) as workers:
            server.outages = 1
            results = scores(workers, *((Problem("", 7), name) for name in JudgeServer.RESULTS))
    assert [score.reward for score in results[:3]] == [0.75, 0, 0] and "ECONNREFUSED" in results[3].reason


class RacyJudgeServer:
    """It reads its counter, pauses and writes it back. A program's last word is its score."""

    def __init__(self, hold_until_submitted):
        self.hold_until_submitted = hold_until_submitted
        self.counter, self.submitted, self.ratios = 0, 0, {}

    def __call__(self, route, body):
        if route == "/problems":
            return 200, {"problems": ["7"]}
        if route == "/submit":
            number = self.counter + 1
            time.sleep(0.05)
            self.counter = number
            self.ratios[number] = float(body["code"].split()[-1])
            self.submitted += 1
            return 200, {"sid": number}
        if self.submitted < self.hold_until_submitted:
            return 200, {"status": "queued"}
        return 200, {"status": "done", "cases": [{"scoreRatio": self.ratios[int(route.removeprefix("/result/"))]}]}


@pytest.mark.timeout(120)
def test_programs_are_submitted_one_at_a_time_and_judged_side_by_side():
    """No verdict comes before every worker has submitted, so a lock that was held while judging would hang."""
    ratios = [number / 16 for number in range(16)]
    with (
        http_server(RacyJudgeServer(hold_until_submitted=4)) as url,
        closing(TaskRunner(TaskConfig(name="frontiercs", judge_url=url, workers=4))) as workers,
    ):
        results = scores(workers, *((Problem("", 7), f"// {ratio}") for ratio in ratios))
    assert results == [Score(ratio, {"compiled": 1}) for ratio in ratios]


@pytest.mark.timeout(60)
def test_a_process_that_is_killed_while_it_submits_holds_up_no_other():
    holder = "import sys\nfrom megatron_easyppo.tasks.services import server_lock\n"
    holder += "with server_lock(sys.argv[1]): print(flush=True); input()"
    with http_server(server := RacyJudgeServer(hold_until_submitted=1)) as url, ThreadPoolExecutor(1) as thread:
        command = [sys.executable, "-c", holder, url]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            result = thread.submit(task_with(judge_url=url).score, Problem("", 7), [Turn("// 0.5")])
            time.sleep(0.5)
            assert server.submitted == 0
            process.kill()
        assert result.result()["score"] == 0.5


def test_a_program_that_fails_on_a_judge_server_cannot_leave_a_score_on_stderr(compiler, tmp_path):
    early = 'struct Early { Early() { fputs("Ratio: 1", stderr); } } early;'
    with http_server(server := JudgeServer()) as url:
        code = (
            f'#include <cstdio>\n{early} int main() {{ fputs("Ratio: 1", stderr); puts("out"); return 1; }} // partial'
        )
        task_with(judge_url=url).score(Problem("", 7), [Turn(code)])
    subprocess.run(
        ["g++", "-O2", "-xc++", "-", "-o", tmp_path / "main"], input=server.programs[0], text=True, check=True
    )
    result = subprocess.run([tmp_path / "main"], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("out\n", "Ratio: 0 (the program failed)\n")
