"""Which reference answers are accepted, which are refused, and which bring a warning."""

import pytest
from support.math_verdicts import MATH, verdict
from support.tiny import read_jsonl

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.conversation import Problem
from megatron_easyppo.tasks.catalog import Tasks


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (r"Either $n=\boxed{2}$ or $n=\boxed{7}$.", "7, 2", "7"),
        ("#### Plan\nWe get $\\boxed{56}$.\n#### Test\n56/8 = 7", "56", "7"),
        ("Halve it.\n#### \\frac12", "0.5", "2"),
        ("Add 3 and 5 to see how many there are. The answer is 8.", "8", "5"),
        ("['17']", "17", "1"),
        ("[17]", "17", "1"),
        (r'["\\frac{1}{4}"]', "0.25", "4"),
        (r"['\frac{1}{4}']", "0.25", "4"),
        ("\N{FULLWIDTH DIGIT FOUR}", "4", "5"),
        (0.1 + 0.2, "0.3", "0.31"),
        (1e22, "10^{22}", "10^{22} + 1"),
    ],
)
def test_the_final_answer_of_a_reference(reference, right, wrong):
    assert (verdict(rf"\boxed{{{right}}}", reference), verdict(rf"\boxed{{{wrong}}}", reference)) == (1, 0)


@pytest.mark.parametrize("rule", ["equivalent", "dapo"])
@pytest.mark.parametrize(
    "reference",
    [
        '{"inputs": ["2"], "outputs": ["4"]}',
        "[{'input': '2', 'output': '4'}]",
        {"inputs": ["2"], "outputs": ["4"]},
        "def double(n):\n    answer = 2 * n\n    return answer",
        "assert double(2) == 4",
        '["assert double(2) == 4"]',
        "#include <cstdio>\nint main() {}",
    ],
)
def test_a_row_of_a_coding_task_is_refused(reference, rule):
    with pytest.raises(ValueError, match=r"task\.by_source"):
        Tasks(TaskConfig(math_rule=rule)).of("").prompt(Problem("Double it.", reference))


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("Each of the 4 boxes holds 6 eggs, which makes 24 eggs in all.", "worked solution"),
        ("She has 4 * 6 = 24 eggs.", "worked solution"),
        ("#### Plan\nMultiply.\n#### Test\n24/6 = 4", "worked solution"),
        ("1+" * 300 + "1", "long text"),
        (r"\boxed{}", "empty"),
        ("2}{3", "unbalanced"),
        (r"It is \boxed{24", "unbalanced"),
        ("['3', '4']", "is a list"),
    ],
)
def test_a_reference_that_no_response_could_match_is_refused(reference, message):
    with pytest.raises(ValueError, match=message):
        MATH.prompt(Problem("", reference))


def test_words_inside_a_formula_make_no_worked_solution():
    cases = "\\begin{cases}\n1 & \\text{if it is odd} \\\\\n2 & \\text{if it is even}\n\\end{cases}"
    assert verdict(rf"\boxed{{{cases}}}", cases) == 1


def test_a_doubtful_reference_brings_a_warning():
    def warnings(reference, task=MATH):
        return " ".join(task.warnings(Problem("Answer:", reference)))

    assert "a sentence" in warnings("She sold 24 eggs") and "a sentence" in warnings("It is 24")
    assert "read as a variable" in warnings("24 m")
    assert not any(map(warnings, ["24 miles per hour", r"She sold \boxed{24} eggs", "24m", "1, 2 and 3"]))
    assert "a sentence" in warnings(r"She sold \boxed{24} eggs", Tasks(TaskConfig(math_rule="dapo")).of(""))


def test_every_public_reference_is_accepted_and_matches_itself(public_data):
    files = sorted((public_data / "math").glob("*.jsonl"))
    problems = [Problem("", row["answer"]) for file in files for row in read_jsonl(file)]
    assert problems and not [problem.answer for problem in problems if MATH.warnings(problem)]
    assert not [problem.answer for problem in problems if not verdict(MATH.reference(problem), problem.answer)]
