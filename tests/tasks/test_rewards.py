"""Rewards in their real processes, called as an episode worker calls them."""

from contextlib import closing

import pytest
from support import tasks

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.conversation import Observation, Problem, Turn
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.interface import Task
from megatron_easyppo.tasks.reward_function import RewardFunction
from megatron_easyppo.tasks.runner import TaskRunner
from megatron_easyppo.tasks.scores import Score

OBEDIENT = """
import multiprocessing, os, time
import numpy

async def score(data_source, solution_str, ground_truth, extra_info=None):
    return eval(solution_str)

def refused():
    raise ConnectionRefusedError

def count_call(folder):
    os.mkdir(f"{folder}/{time.time_ns()}")
    return len(os.listdir(folder))

def in_a_process():
    child = multiprocessing.get_context("fork").Process(target=os._exit, args=[3])
    child.start()
    child.join()
    return child.exitcode
"""


def scores(pool, *pairs):
    return tasks.scores(pool, *((Problem("", answer, "source", {"id": 4}), response) for response, answer in pairs))


@pytest.fixture(scope="module")
def own_pool(tmp_path_factory):
    (path := tmp_path_factory.mktemp("reward") / "my reward.py").write_text(OBEDIENT)
    with closing(TaskRunner(TaskConfig(reward=f"{path}:score", timeout_seconds=2.0, workers=2, retries=1))) as pool:
        yield pool


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("ground_truth + extra_info['id'] + len(data_source)", Score(12)),
        ("numpy.bool_(True)", Score(1)),
        ("{'score': numpy.float32(0.5), 'acc': True, 'pred': 'x'}", Score(0.5, {"acc": 1})),
        ("in_a_process()", Score(3)),
    ],
)
def test_a_reward_with_verls_signature(own_pool, code, expected):
    assert scores(own_pool, (code, 2)) == [expected]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("float('nan')", "finite number"),
        ("None", "not None"),
        ("{'reward': 1}", "under 'score'"),
        ("os._exit(1)", "its process crashed"),
    ],
)
def test_a_failure_is_told_apart_from_a_wrong_answer_and_later_answers_still_score(own_pool, code, reason):
    failed, wrong, right = scores(own_pool, (code, 0), ("0", 0), ("1", 0))
    assert reason in failed.reason
    assert (wrong, right) == (Score(0), Score(1))


def test_more_endless_jobs_than_workers_are_all_killed(own_pool):
    *endless, right = scores(own_pool, *[("[0 for _ in iter(int, 1) if 0]", 0)] * 3, ("1", 0))
    assert all("task.timeout_seconds" in score.reason for score in endless) and right == Score(1)


@pytest.mark.parametrize(
    ("failure", "calls"), [("os._exit(1)", 2), ("refused()", 2), ("1 / 0", 1)], ids=["crash", "outage", "bug"]
)
def test_only_what_may_pass_is_tried_again(own_pool, tmp_path, failure, calls):
    (score,) = scores(own_pool, (f"1 if count_call({str(tmp_path)!r}) > 1 else {failure}", 0))
    assert len(list(tmp_path.iterdir())) == calls and (score == Score(1)) == (calls == 2)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "is not a Python file"),
        ("def other(): pass", "has no function score"),
        ("import no_such_module", "ModuleNotFoundError"),
        ("def score(response, answer): pass", "missing a required argument: 'response'.*any of data_source"),
        ("def score(ground_truth, response=''): pass", "would not see the response"),
    ],
)
def test_a_reward_that_cannot_be_called_is_refused_at_the_start(tmp_path, source, message):
    if source:
        (tmp_path / "reward.py").write_text(source)
    with pytest.raises(UserError, match=f"task.reward .*{message}"):
        TaskRunner(TaskConfig(reward=f"{tmp_path / 'reward.py'}:score"))


SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "6 times 7?"}
VERLS = {"data_source": "tables", "solution_str": "41\n42", "ground_truth": 42, "extra_info": {"id": 3, "num_turns": 4}}


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        (
            "solution_str, ground_truth, method='strict'",
            {"solution_str": "41\n42", "ground_truth": 42, "method": "strict"},
        ),
        ("model_output", {"model_output": "41\n42"}),
        ("*, prompt, solution_str", {"prompt": "<s>6 times 7?", "solution_str": "41\n42"}),
        ("**others", {"others": VERLS}),
        ("prompt, **others", {"prompt": "<s>6 times 7?", "others": VERLS}),
        (
            "messages",
            {
                "messages": [
                    SYSTEM,
                    QUESTION,
                    {"role": "assistant", "content": "41"},
                    {"role": "tool", "content": "No."},
                    {"role": "assistant", "content": "42"},
                ]
            },
        ),
    ],
)
def test_a_reward_gets_the_arguments_that_it_names(tmp_path, parameters, expected):
    (tmp_path / "reward.py").write_text(f"def compute_score({parameters}): return locals()")
    problem = Problem([SYSTEM, QUESTION], 42, "tables", {"id": 3}, rendered_prompt="<s>6 times 7?")
    turns = [Turn("41", Observation("No.")), Turn("42")]
    assert RewardFunction(str(tmp_path / "reward.py"))(Task(TaskConfig()), problem, turns) == expected
    assert (problem.prompt, problem.extra_info) == ([SYSTEM, QUESTION], {"id": 3})


@pytest.mark.parametrize(("extra_info", "expected"), [({}, 2), ({"num_turns": 9}, 9)])
def test_one_turn_counts_as_two_as_in_verl_unless_the_row_has_its_own_count(tmp_path, extra_info, expected):
    (tmp_path / "reward.py").write_text("def compute_score(solution_str, extra_info): return extra_info['num_turns']")
    reward = RewardFunction(str(tmp_path / "reward.py"))
    assert reward(Task(TaskConfig()), Problem("?", extra_info=extra_info), [Turn("!")]) == expected


@pytest.mark.parametrize("edited", ["reward.py", "scale.py"])
def test_a_restarted_worker_does_not_go_on_with_edited_code(tmp_path, edited):
    (tmp_path / "scale.py").write_text("FULL = 1\n")
    (tmp_path / "reward.py").write_text(
        "import os\nfrom scale import FULL\n"
        "def compute_score(solution_str): return os._exit(1) if solution_str == 'crash' else FULL\n"
    )
    with closing(TaskRunner(TaskConfig(reward=str(tmp_path / "reward.py"), workers=1, retries=0))) as pool:
        assert scores(pool, ("crash", 0))[0].reason and scores(pool, ("a", 0)) == [Score(1)]
        with (tmp_path / edited).open("a") as file:
            file.write("FULL = 0.5\n")
        assert scores(pool, ("a", 0)) == [Score(1)] and scores(pool, ("crash", 0))[0].reason
        with pytest.raises(UserError, match=f"{edited} was edited while the job ran"):
            scores(pool, ("a", 0))
