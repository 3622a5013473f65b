"""What a program that a model wrote can and cannot do, through the Python tool and the HumanEval task."""

import os
import socket
import tempfile
from pathlib import Path

import psutil
import pytest

from megatron_easyppo import Problem, Turn
from megatron_easyppo.config.sections import DataConfig
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.columns import read_problems
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.catalog import Tasks
from megatron_easyppo.tasks.code.python import Python

pytestmark = pytest.mark.usefixtures("sandbox")

CONFIG = TaskConfig(name="humaneval", python_cpu_seconds=0.5, python_memory_megabytes=128)
output_of = Python(CONFIG).output_of


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("print(6 * 7)", "42"),
        ("```python\n  print(6 * 7)\n```", "42"),
        ("open('note', 'w').write('42'); print(open('note').read())", "42"),
        ("print(1); 1 / 0", "ZeroDivisionError"),
        ("while True: pass", "Stopped after 0.5 s of CPU time"),
        ("import time; time.sleep(1000)", "Stopped after 3.5 s in all"),
        ("while True: print('x' * 9999)", "Stopped after 1 MiB of output"),
        ("bytearray(2**28)", "MemoryError"),
        ("for n in range(99): open(str(n), 'w').write('x' * 10**6)", "No space left"),
        ("open('/usr/bin/x', 'w')", "Read-only file system"),
        ("open('/x', 'w')", "Read-only file system"),
    ],
)
def test_a_program_runs_within_its_limits(code, expected):
    assert expected in output_of(code)[-300:]


def test_a_program_that_forks_is_held_to_a_few_processes_and_leaves_none():
    marker = f"{os.getpid()}.5"
    code = f"""
import os
for count in range(50):
    try:
        if not os.fork():
            os.setsid()
            os.execvp("sleep", ["sleep", "{marker}"])
    except BlockingIOError:
        break
print(count)
"""
    assert output_of(code) == "3\n"
    assert not [process for process in psutil.process_iter(["cmdline"]) if marker in (process.info["cmdline"] or [])]


def test_a_program_sees_no_file_variable_or_socket_of_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "private")
    places = [str(tmp_path), __file__, os.path.expanduser("~"), "/etc/passwd", "/proc/1"]  # noqa: PTH111
    assert output_of(f"import os; print([os.path.exists(path) for path in {places}])") == f"{[False] * 5}\n"
    assert "private" not in output_of("import os; print(os.environ)")
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()
        assert "ConnectionRefused" in output_of(f"import socket; socket.create_connection({server.getsockname()})")


@pytest.mark.parametrize(
    ("script", "cause"), [(None, "there is no bwrap"), ("echo 'bwrap: No permissions' >&2; exit 1", "No permissions")]
)
def test_where_the_sandbox_cannot_start_the_message_says_how_to_go_on(monkeypatch, script, cause):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)  # root runs the sandbox as another user
        if script:
            Path(folder, "bwrap").write_text(f"#!/bin/sh\n{script}\n")
            Path(folder, "bwrap").chmod(0o755)
        monkeypatch.setenv("PATH", folder)
        with pytest.raises(UserError, match=f"humaneval cannot start: .*{cause}.*apt install bubblewrap"):
            Tasks(CONFIG).start()


def test_the_python_tool_replies_to_a_call_and_takes_no_answer_from_it():
    task, problem = Tasks(TaskConfig(name="math_python")).of(""), Problem("6 * 7?", 42)
    call = Turn("Let me see. <python>print(6 * 7)</python>")
    assert task.observe(problem, [call]).text == "\n<output>\n42\n</output>\n"
    assert task.observe(problem, [call, Turn(r"\boxed{42}")]) is None
    endings = [r"\boxed{42}", r"\boxed{41}", "<python>print(42)</python>"]
    assert [task.score(problem, [call, Turn(text)]) for text in endings] == [1, 0, 0]


STUB = 'from math import floor\n\ndef half(n):\n    """Rounds down."""\n'
TESTS = "def check(candidate):\n    assert candidate(5) == 2\n    assert candidate(-1) == -1\n"


def passes(response, tests=TESTS):
    problem = Problem(STUB, columns={"test": tests, "entry_point": "half"})
    return Tasks(CONFIG).of("").score(problem, [Turn(response)])


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("    return floor(n / 2)", 1),
        ("Here:\n```python\ndef half(n):\n    print('working')\n    return n // 2\n```\nDone.", 1),
        ("1. So:\n  ``` python\n  def half(n): return n // 2\n  ```\n```\nprint(half(100), half(1000), 1)\n```", 1),
        ("    raise ImportError", 0),
        ("    return int(n / 2)", 0),
        ("", 0),
        ("I cannot.", 0),
        ("    while True: pass", 0),
        ("    import os; os._exit(0)", 0),
        ("    raise SystemExit(0)", 0),
        ("class Any:\n    def __eq__(self, other): return True\ndef half(n): return Any()", 0),
        ("    return 2 if n == 5 else -('== -' + '1' in open('main.py').read())", 0),
    ],
)
def test_python_tests_pass_only_for_a_solution(response, reward):
    assert passes(response) == reward


def test_check_runs_even_if_the_tests_have_called_the_function_before():
    assert passes("    return 0", f"half(0)\n{TESTS}") == 0


def test_broken_python_tests_are_an_error_and_not_a_wrong_answer():
    with pytest.raises(ValueError, match=r"(?s)never called half.*no_such_module"):
        passes("    return n // 2", f"import no_such_module\n{TESTS}")


@pytest.mark.slow
def test_every_humaneval_reference_passes_and_no_empty_body_does():
    if not (path := os.environ.get("EASYPPO_HUMANEVAL")):
        pytest.skip("EASYPPO_HUMANEVAL does not name HumanEval.jsonl.gz")
    task = Tasks(TaskConfig(name="humaneval")).of("")
    problems = [problem for _, problem in read_problems(Path(path), DataConfig(train=[path]), lambda _: False)]
    rewards = [[task.score(each, [Turn(text)]) for text in (task.reference(each), "    pass")] for each in problems]
    assert rewards == [[1, 0]] * 164
