"""`check`, on a model that has no weights."""

import shutil
import socket

import pytest
from support import tiny

from megatron_easyppo.cli import main


@pytest.fixture
def check(tmp_path, model, capsys, monkeypatch):
    monkeypatch.setattr("megatron_easyppo.cli.show_on", lambda _: None)  # or it would take later tests' log messages
    shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.chdir(tmp_path)

    def check(*settings):
        try:
            main(["check", "model.path=model", "rollout.max_response_tokens=9", "task.workers=1", *settings])
        except SystemExit as error:
            assert error.code == 2
        return capsys.readouterr()

    return check


def test_it_reports_what_a_run_would_meet(check, tmp_path):
    rows = [{"prompt": "x" * length, "answer": length} for length in (1, 2, 2, 3, 99)]
    tiny.write_jsonl(tmp_path / "train.jsonl", rows)
    tiny.write_jsonl(tmp_path / "test.jsonl", [{"prompt": "y", "answer": 1}, {"prompt": " XXX", "answer": 1}])
    out, error = check("data.train=train.jsonl", "data.eval=test.jsonl", "data.max_prompt_tokens=50")
    expected = [
        "as the model sees it ---\n<s>[user]x[assistant]\n",
        "dropped: 1 longer",
        "shortest 19, median 20, 90% 21, 99% 21, longest 21",
        "warning: duplicates: 1, such as train:3",
        "references that earn full reward: 4 of 4",
        "warning: also in a training file: 1, such as test:2",
        "no faults found",
    ]
    assert [line for line in expected if line not in out] == [] and not error


def test_under_the_dapo_rule_it_states_references_in_that_form_and_finds_worked_solutions(check, tmp_path):
    answers = ["7", r"Add the two numbers to get \boxed{7}"]
    tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "3+4? Answer:", "answer": answer} for answer in answers])
    out, error = check("data.train=a.jsonl", "task.math_rule=dapo")
    assert "references that earn full reward: 2 of 2" in out and not error
    assert "warning: answers that are sentences: 1, such as a:2" in out


def test_it_finds_a_reward_that_fails_or_is_free(check, tmp_path):
    tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "x", "answer": answer} for answer in (0, 1, 2)])
    (tmp_path / "reward.py").write_text("def compute_score(ground_truth, **_): return 1 / ground_truth")
    out, error = check("data.eval=a.jsonl", "task.reward=reward.py")
    assert "the reward failed 2 times; for a:1: ZeroDivisionError" in error
    assert "warning: a:3 earns 0.5" in out and "warning: empty responses that do: 1 of 3, such as a:2" in out


def test_it_finds_a_reference_that_fails_its_tests(check, tmp_path, sandbox):
    row = {"prompt": "def one():\n", "test": "assert one() == 1", "entry_point": "one"}
    tiny.write_jsonl(tmp_path / "a.jsonl", [row | {"canonical_solution": f"    return {n}"} for n in (1, 2)])
    out, error = check("data.train=a.jsonl", "task.name=humaneval")
    assert "the sandbox runs Python 3" in out and "do not earn the highest reward (1): a:2 earns 0" in error


@pytest.mark.parametrize(("task", "key"), [("search", "retriever_url"), ("frontiercs", "judge_url")])
def test_it_finds_a_server_that_does_not_answer(check, task, key):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        _, error = check(
            "data.train=a.jsonl", f"task.name={task}", f"task.{key}=http://127.0.0.1:{unused.getsockname()[1]}"
        )
    assert f"the task {task} cannot start" in error and "did not answer" in error
