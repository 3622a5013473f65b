"""`check`, on a model that has no weights."""

import shutil
import socket
from pathlib import Path

import pytest
from support import tiny
from transformers import GPT2Config

from megatron_easyppo.commands.cli import main


@pytest.fixture
def check(tmp_path, model, capsys, monkeypatch):
    # It would take later tests' log messages.
    monkeypatch.setattr("megatron_easyppo.commands.cli.show_on", lambda _: None)
    shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.chdir(tmp_path)

    def check(*settings, model="model"):
        try:
            main(["check", f"model.path={model}", "rollout.max_response_tokens=9", "task.workers=1", *settings])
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


def test_under_the_dapo_rule_it_states_references_in_that_form(check, tmp_path):
    answers = ["7", r"\frac{14}{2}"]
    tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "3+4? Answer:", "answer": answer} for answer in answers])
    out, error = check("data.train=a.jsonl", "task.math_rule=dapo")
    assert "references that earn full reward: 2 of 2" in out and not error


def test_it_finds_a_reward_that_fails_or_is_free(check, tmp_path):
    tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "x", "answer": answer} for answer in (0, 1, 2)])
    (tmp_path / "reward.py").write_text("def compute_score(ground_truth, **_): return 1 / ground_truth")
    out, error = check("data.eval=a.jsonl", "task.reward=reward.py")
    assert "the reward failed 2 times; for a:1: ZeroDivisionError" in error
    assert (
        "warning: a:3 earns 0.5" in out
        and "warning: empty responses that earn the top reward: 1 of 2, such as a:2" in out
    )


def test_a_reward_that_always_fails_is_not_said_to_reject_the_references(check, tmp_path):
    tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "x", "answer": 0}])
    (tmp_path / "reward.py").write_text("def compute_score(ground_truth, **_): return 1 / ground_truth")
    out, error = check("data.eval=a.jsonl", "task.reward=reward.py")
    assert "ZeroDivisionError" in error and "no response could be scored" in out and "references that earn" not in out


@pytest.mark.parametrize(
    ("reward", "found", "right_range"),
    [("1 if '7' in solution_str else -1", "-1", "[-1, 1]"), ("10 * (solution_str == '7')", "10", "[0, 10]")],
)
def test_it_finds_a_reward_outside_its_range(check, tmp_path, reward, found, right_range):
    tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "3+4?", "answer": 7}])
    (tmp_path / "reward.py").write_text(f"def compute_score(solution_str): return {reward}")
    settings = ["data.train=a.jsonl", "task.reward=reward.py"]
    assert f"a reward of {found}, for a:1, lies outside task.reward_range" in check(*settings).err
    assert "no faults found" in check(*settings, f"task.reward_range={right_range}").out


def test_it_takes_a_run_folder_as_eval_does(check):
    stored = Path(__file__).parents[1] / "fixtures/format_1"
    settings = [f"data.eval={stored / 'prompts.jsonl'}", f"task.reward={stored / 'reward.py'}"]
    assert "no faults found" in check(*settings, model=stored / "run").out


def test_only_a_check_for_eval_takes_a_family_that_cannot_be_trained(check, tmp_path):
    GPT2Config(vocab_size=300, n_embd=8, n_head=1, n_layer=1).save_pretrained(tmp_path / "model")
    tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "3+4?", "answer": 7}])
    assert "no faults found" in check("data.eval=a.jsonl").out
    assert "gpt2" in check("data.train=a.jsonl").err


def test_a_prompt_cannot_command_the_terminal(check, tmp_path):
    tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "\x1b[2J3+4?", "answer": 7}])
    out, _ = check("data.train=a.jsonl")
    assert "\\x1b[2J3+4?" in out and "\x1b" not in out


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
