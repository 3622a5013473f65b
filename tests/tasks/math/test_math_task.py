"""The math reward in its real processes, and its agreement with published verdicts."""

from contextlib import closing

import pytest
from support.math_verdicts import scores
from support.tiny import read_jsonl

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.tasks.runner import TaskRunner
from megatron_easyppo.tasks.scores import Score


@pytest.fixture(scope="module")
def math_pool():
    with closing(TaskRunner(TaskConfig(reward_range=[-1.0, 1.0]))) as pool:
        yield pool


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        ("3 + 4 = 7", 7, 1),
        ("3 + 4 = 8", 7, -1),
        ("", 0, -1),
        ("Try 3, then 4.\nAnswer: 25\nThat took 2 tries.", "025", 1),
        ("#### 1,200\nCheck it with 48.", 1200, 1),
        ("She sold 1,200 clips.", "48 * 25 = <<48*25=1200>>1200\n#### 1,200", 1),
        ("She sold 48.", "48 * 25 = 1200\n#### 1200", -1),
        (r"So \boxed{0.5}, as 2 halves make 1.", r"\frac{1}{2}", 1),
        (r"\boxed{25}", "025", 1),
        ("To find the answer, we add 3 and 15. So the total is 18.", "18.", 1),
        ("To find the answer, we add 3 and 15. So the total is 18.", 3, -1),
        ("The answer is 18, as 3 and 15 show.", 18, 1),
        (r"The final answer is $17$. I hope so. No: \boxed{17} is wrong, so \boxed{18}.", 18, 1),
        (r"\boxed{18}, or rather \boxed{17}", 18, -1),
        (r"\boxed{x+1}", r"Add 2 and subtract 1 to get $\boxed{1+x}$.", 1),
        (r"\boxed{0.00002}", 2e-5, 1),
        (r"\boxed{0.00002}", "2e-05", 1),
        (r"\boxed{1234567}", "1 234 567", 1),
        (r"Answer: 2\sqrt{3}", r"\sqrt{12}", 1),
        (r"**Answer:** 2\sqrt{3} metres.", 2, -1),
        ("The answer is 2^{10}.", 1024, 1),
        ("Answer: 7 or 8", 7, -1),
        ("Answer: 18 apples", 18, 1),
    ],
)
def test_the_math_reward(math_pool, response, answer, reward):
    assert scores(math_pool, (response, answer)) == [Score(reward)]


def test_every_math_500_answer_is_recognised_after_a_colon(math_pool, public_data):
    answers = [row["answer"] for row in read_jsonl(public_data / "math/math500.jsonl")]
    results = scores(math_pool, *((f"Answer: {answer}", answer) for answer in answers))
    assert not [answer for answer, score in zip(answers, results, strict=True) if score.reward < 1]


def test_the_math_reward_agrees_with_published_verdicts(math_pool, public_data):
    cases = []
    for row in read_jsonl(public_data / "verdicts/gsm8k_model_solutions.jsonl"):
        answer = row["ground_truth"].rpartition("A:")[2]
        cases += [(v["solution"], answer, v["is_correct"]) for v in row.values() if isinstance(v, dict)]
    for row in read_jsonl(public_data / "verdicts/math_model_solutions.jsonl"):
        cases += [
            (response, row["answer"], right) for response, right in zip(row["response"], row["score"], strict=True)
        ]
    results = scores(math_pool, *(case[:2] for case in cases))
    disagreements = [case for case, score in zip(cases, results, strict=True) if (score.reward > 0) != case[2]]
    # The published grader wrongly rejects all eight answers to one problem, which spell the same time of day.
    mistakes = [case for case in cases if case[1] == r"\text{4:30 p.m.}" and r"\boxed{4:30 \text{ p.m.}}" in case[0]]
    assert (len(cases), len(mistakes)) == (2000, 8) and disagreements == mistakes
