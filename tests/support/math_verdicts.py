"""The math task's verdict on a response, in this process or in a task process."""

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.conversation import Problem, Turn
from megatron_easyppo.tasks.catalog import Tasks
from support import tasks

MATH = Tasks(TaskConfig()).of("")


def verdict(response, answer, rendered_prompt=""):
    return MATH.score(Problem("", answer, rendered_prompt=rendered_prompt), [Turn(response)])


def scores(pool, *pairs):
    return tasks.scores(pool, *((Problem("", answer, "source", {"id": 4}), response) for response, answer in pairs))
