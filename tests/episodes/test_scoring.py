"""Rewards that see a whole group, a task's own settings, and reward models, in whole runs."""

from collections import Counter
from contextlib import closing
from itertools import batched

import pytest
from support import classifiers, tiny
from support.ranks import cli, layout, train
from support.tasks import manual_example
from support.tiny import overrides, read_jsonl
from support.whole_runs import batch_of

from megatron_easyppo import Problem, Turn, event_loop
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.tasks.runner import TaskRunner
from megatron_easyppo.tasks.scores import Score

RANKS_BY_LENGTH = """
from megatron_easyppo import Observation, Task

class Ranked(Task):
    def observe(self, problem, turns):
        if len(turns[-1].text) % 4 == 0:
            raise ValueError("the tool broke")
        return Observation("Go on.", reward=self.args["for_a_turn"])

    async def score_group(self, problem, episodes):
        lengths = [sum(len(turn.text) for turn in turns) for turns in episodes]
        return [{"score": sorted(lengths).index(own), "size": len(episodes), "length": own} for own in lengths]
"""


def test_a_group_is_ranked_without_the_episodes_whose_tool_failed(settings, tmp_path):
    (tmp_path / "ranked.py").write_text(RANKS_BY_LENGTH)
    del settings["task.reward"]
    settings |= {"task.name": f"{tmp_path / 'ranked.py'}:Ranked", "task.args.for_a_turn": 0.5, "task.workers": 1}
    settings |= {"task.reward_range": [0, 6], "task.max_turns": 2, "task.max_turn_tokens": 6, "run.steps": 1}
    settings |= {"rollout.prompts_per_step": 4, "rollout.samples_per_prompt": 6, "rollout.max_response_tokens": 40}
    rows = train(settings | {"task.max_error_fraction": 1.0})
    for group in batched(batch_of(settings["run.dir"], 1), 6):
        scored = [line for line in group if line["error"] is None]
        lengths = [line["extras"]["length"] for line in scored]
        assert lengths == [len(line["text"]) - len("Go on.") for line in scored]
        assert [line["reward"] for line in scored] == [0.5 + sum(other < own for other in lengths) for own in lengths]
        assert all(line["extras"]["size"] == len(scored) for line in scored)
    assert 0 < rows[1]["reward/errors"] < 20


def test_the_manuals_majority_vote(tmp_path):
    texts = ["Answer: 4", "So Answer: 5", "I think Answer: 5 ", "No idea"]
    with closing(TaskRunner(TaskConfig(name=f"{manual_example(tmp_path, 'vote.py')}:Vote", workers=1))) as runner:
        scores = event_loop.run(runner.score(Problem("?"), [[Turn(text)] for text in texts]))
    assert scores == [Score(0), Score(1), Score(1), Score(0)]


def test_a_group_reward_that_returns_the_wrong_thing_fails_the_episodes_concerned(tmp_path):
    source = "from megatron_easyppo import Task\nimport numpy\nclass Own(Task):\n"
    (tmp_path / "own.py").write_text(
        source + "    def score_group(self, problem, episodes): return eval(problem.prompt)"
    )
    with closing(TaskRunner(TaskConfig(name=f"{tmp_path / 'own.py'}:Own", workers=1))) as runner:

        def scores(code):
            return event_loop.run(runner.score(Problem(code), [[Turn("a")], [Turn("b")]]))

        assert scores("numpy.array([1, 0.5])") == [Score(1), Score(0.5)]
        right, missing = scores("[1, None]")
        assert right == Score(1) and "finite number" in missing.reason
        for code in ("[1]", "1", "{'score': 1, 'other': 0}", "[1, 0, 1]"):
            assert Counter("a list of 2 rewards" in failure.reason for failure in scores(code)) == {True: 2}


@pytest.fixture
def rlhf(settings, tmp_path):
    del settings["task.reward"]
    reward_model = classifiers.make_classifier(tmp_path / "reward_model")
    prompts = [{"prompt": f"Say {'la' * n}"} for n in range(5)]  # with no answers
    tiny.write_jsonl(settings["data.train"], prompts), tiny.write_jsonl(settings["data.eval"], prompts[:2])
    return settings | {"task.reward_model": reward_model, "run.steps": 2}


def scores_of(reward_model, prompt_ids, texts):
    questions = [f"Say {'la' * (int(name.rpartition(':')[2]) - 1)}" for name in prompt_ids]
    return classifiers.plain_scores(reward_model, list(map(classifiers.exchange, questions, texts)))


@pytest.mark.parametrize(
    "changes",
    [
        layout(tensor=2) | {"overlay": "dapo", "advantage.overlong_buffer_fraction": 0},
        layout(pipeline=2) | {"overlay": "impala", "rollout.placement": "separate", "rollout.max_staleness_steps": 1},
    ],
    ids=["dynamic sampling", "asynchronous"],
)
def test_a_run_trains_on_the_reward_models_scores(rlhf, changes):
    rows = train(rlhf | changes)
    lines = [*batch_of(rlhf["run.dir"], 1), *batch_of(rlhf["run.dir"], 2)]
    expected = scores_of(
        rlhf["task.reward_model"], *zip(*((line["prompt_id"], line["text"]) for line in lines), strict=True)
    )
    assert [line["reward"] for line in lines] == pytest.approx(expected, abs=1e-4)
    assert max(expected) - min(expected) > 1 and rows[-1]["eval/heldout/errors"] == 0


def test_check_and_eval_take_a_reward_model(rlhf, cpu_environment):
    assert "no faults found" in cli("check", *overrides(rlhf)).stdout
    cli("eval", *overrides(rlhf), env=cpu_environment)
    for result in read_jsonl(rlhf["run.dir"] / "eval/heldout.jsonl"):
        expected = scores_of(rlhf["task.reward_model"], [result["prompt_id"]] * 2, result["responses"])
        assert result["rewards"] == pytest.approx(expected, abs=1e-4)
    assert (
        "causal" in cli("check", *overrides(rlhf | {"task.reward_model": rlhf["model.path"]}), status=2).stderr.lower()
    )
