"""The verdicts of `task.math_rule=dapo`."""

from contextlib import closing

import pytest
from support.math_verdicts import scores

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.conversation import Problem, Turn
from megatron_easyppo.tasks.catalog import Tasks
from megatron_easyppo.tasks.runner import TaskRunner
from megatron_easyppo.tasks.scores import Score


@pytest.fixture(scope="module")
def dapo_pool():
    with closing(TaskRunner(TaskConfig(math_rule="dapo", reward_range=[-1.0, 1.0], workers=1))) as pool:
        yield pool


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        ("Two pairs make four.\nAnswer: 4", "4", 1),
        ("Answer: 5", "4", -1),
        pytest.param(r"It is \boxed{4}.", "4", -1, id="a box alone"),
        pytest.param("So far we have 4", "4", -1, id="a lucky last number"),
        ("The answer is 4", "4", -1),
        ("final ANSWER :\n\n4\nThat took 2 tries.", "4", 1),
        ("Answer: 3\nNo, wait.\nAnswer: 4", "4", 1),
        ("Answer: 4\nNo, wait.\nAnswer: 3", "4", -1),
        pytest.param("Answer: 3. Answer: 4", "4", -1, id="the first label of a line takes the whole line"),
        pytest.param("Answer: 4\n".ljust(300, "z"), "4", 1, id="within the last 300 characters"),
        pytest.param("Answer: 4\n".ljust(301, "z"), "4", -1, id="before them"),
        ("Answer: 4.", "4", -1),
        ("**Answer:** 4", "4", -1),
        ("Answer: 4.0", "4", -1),
        ("Answer: 25", "025", -1),
        ("Answer: 0.5", r"\frac{1}{2}", -1),
        (r"Answer: $\boxed{4}$, I think", "4", 1),
        (r"Answer: \(4\)", "4", -1),
        ("Answer: $4.$", "4", 1),
        ("Answer: n = 2 + 2 = 4", "k=4", 1),
        ("Answer: 4 square feet", "4", 1),
        ("Answer: 4 apples", "4", -1),
        (r"Answer: 4\ \mbox{m}", r"4^\circ", 1),
        (r"Answer: \$1,200", "1{,}200", 1),
        ("Answer: -1,200", "-1200", -1),
        (r"Answer: \frac12 + \sqrt3", r"\frac{1}{2}+\sqrt{3}", 1),
        (r"Answer: \textbf{a circle}", r"\text{circle}", 1),
        (r"Answer: 1 \text{ and } x", "1,x", 1),
        ("Answer: 4", r"\boxed{4}", 1),
        ("Answer: 4", 4, 1),
        ("Answer: 4", 4.0, 1),
        ("Answer: 0.00002", 2e-5, 1),
    ],
)
def test_the_dapo_rule(dapo_pool, response, answer, reward):
    assert scores(dapo_pool, (response, answer)) == [Score(reward)]


@pytest.mark.parametrize(
    ("text", "reward"),
    [
        ("Answer: 4", 1),
        (r"\boxed{4}", 0),
        ("<python>\n# Answer: 4\n</python>", 0),
        (f"Answer: 4\n<python>{'#' * 300}</python>", 1),
    ],
)
def test_the_dapo_rule_reads_the_last_turn_outside_its_programs(text, reward):
    task = Tasks(TaskConfig(name="math_python", math_rule="dapo")).of("")
    assert task.score(Problem("", "4"), [Turn("Answer: 4"), Turn(text)]) == reward
