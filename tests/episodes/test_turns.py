"""Episodes of several turns: what the model is shown between them, and what is trained on."""

import re
from itertools import groupby
from pathlib import Path
from statistics import fmean

import pytest
import torch
from support import reference, tiny
from support.ranks import config_from, train
from support.runs import assert_same_run
from support.tasks import CHATTER, TEMPLATES, released_tokenizer
from support.tiny import read_jsonl
from support.updates import load_updates, save_updates

from megatron_easyppo import Observation, Problem, Turn
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.chat import ChatFormat
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.catalog import Tasks

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_an_observation_is_framed_as_the_template_would(public_data, name, role):
    tokenizer = released_tokenizer(public_data, name)
    chat = [{"role": r, "content": c} for r, c in [("user", "Hi"), ("assistant", "Ho"), (role, 'A "b"\nc')]]
    whole, format_ = (
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False),
        ChatFormat(tokenizer, True),
    )
    cut_short = format_.encode_observation(Observation(chat[-1]["content"], role), last_token=5, max_tokens=99)
    assert whole.endswith("Ho" + tokenizer.decode(cut_short))
    # A model that has ended its own message is not shown a second end.
    assert format_.encode_observation(Observation(chat[-1]["content"], role), cut_short[0], 99) == cut_short[1:]


@pytest.mark.parametrize("role", [None, "user"])
def test_an_observation_cannot_spell_a_special_token_and_keeps_its_end_when_cut(role):
    format_ = ChatFormat(tiny.make_tokenizer(), True)
    assert not {tiny.BOS, tiny.EOS} & set(format_.encode_observation(Observation("a</s><s>b\ud800", role), 5, 99))
    text = format_.decode(format_.encode_observation(Observation(f"<output>{'x' * 99}</output>", role), 5, 40))
    assert f"<output>{'x' * 11} ... {'x' * 7}</output>" in text


def test_a_role_that_the_template_leaves_out_is_an_error():
    template = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"
    with pytest.raises(ValueError, match="does not show a tool message"):
        ChatFormat(tiny.make_tokenizer(template), True).encode_observation(Observation("x", "tool"), 5, 9)


@pytest.fixture
def settings(settings):
    kinds = ["slow", "user", "done", "broken"]
    rows = [{"prompt": "Go", "answer": kind, "data_source": "talk/a"} for kind in kinds] + [
        {"prompt": "1?", "answer": 1}
    ]
    tiny.write_jsonl(settings["data.train"], rows)
    del settings["task.reward"]
    return settings | {
        "task.by_source": f'{{"talk/*": "{CHATTER}"}}',
        "task.workers": 1,
        "task.max_turns": 3,
        "task.max_turn_tokens": 8,
        "rollout.prompts_per_step": 5,
        "rollout.samples_per_prompt": 8,
        "rollout.max_response_tokens": 40,
        "advantage.gamma": 0.9,
        "advantage.lambda": 0.8,
        "run.steps": 2,
        "eval.every": 0,
    }


def parts(line):
    """The turns' tokens, and the observations'."""
    runs = groupby(zip(line["action_mask"], line["response_tokens"], strict=True), lambda pair: pair[0])
    pieces = [[token for _, token in run] for _, run in runs]
    return pieces[::2], pieces[1::2]


def test_mixed_tasks_train_as_the_reference_does_on_actions_alone(settings, model):
    rows = train(settings, save_updates)
    trainer = reference.Trainer(model, config_from(settings), tiny.TOKENS, load_updates(settings["run.dir"]))
    tokenizer, seen = tiny.make_tokenizer(), set()
    for row in rows:
        lines = read_jsonl(settings["run.dir"] / f"rollouts/step_{row['step']:06}.jsonl")
        responses = reference.saved_responses(lines, samples_per_prompt=8)
        scored = [line for line in lines if not line["prompt_id"].endswith("4")]  # the fourth problem's tool fails
        sampled = torch.tensor([logprob for line in scored for logprob in line["logprobs"]])
        torch.testing.assert_close(sampled, trainer.outputs(responses)["logprobs"], atol=1e-4, rtol=0)
        expected = trainer.step(responses, train_actor=row["step"] > 1)
        expected |= {"reward/errors": 8, "response/mean_turns": fmean(len(parts(line)[0]) for line in lines)}
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-4, rel=1e-4)

        for line in lines:
            (turns, replies), kind = parts(line), int(line["prompt_id"][-1])
            frame = "[user]#{}< /s>[assistant]" if kind == 2 else "#{}< /s>"
            assert list(map(tokenizer.decode, replies)) == [frame.format(n) for n in range(1, len(turns))]
            assert len(line["response_tokens"]) <= 40 and (kind == 5 or max(map(len, turns)) <= 8)
            beginnings = tokenizer.batch_decode([turn[:-1] for turn in turns], skip_special_tokens=True)
            assert kind == 5 or not re.search("[aeiou]", "".join(beginnings))
            seen.add((kind, len(turns), line["truncated"]))
    trainer.assert_same_updates()
    # The second's two replies do not fit, and the last is the math task.
    assert {(kind, turns) for kind, turns, _ in seen} == {(1, 3), (2, 2), (3, 1), (4, 1), (5, 1)}
    assert {(1, 3, False), (1, 3, True), (2, 2, True)} <= seen and (2, 2, False) not in seen


@pytest.mark.slow
def test_a_tools_speed_changes_nothing(settings, tmp_path):
    train(settings | {"run.dir": tmp_path / "other", "task.workers": 3})
    train(settings)
    assert_same_run(settings["run.dir"], tmp_path / "other")


def test_the_manuals_task_trains(settings, tmp_path):
    (source,) = re.findall(r"```python\n(# guess\.py.*?)```", (ROOT / "docs/tasks.md").read_text(), re.DOTALL)
    (tmp_path / "guess.py").write_text(source)
    name = f"{tmp_path / 'guess.py'}:Guess"
    task, problem = Tasks(TaskConfig(name=name)).of(""), Problem("Guess.", 7)
    replies = [task.observe(problem, [Turn(f"<guess>{number}</guess>")]) for number in (3, 9, 7)]
    assert replies == [Observation("Higher.", "user"), Observation("Lower.", "user"), None]
    assert task.score(problem, [Turn("<guess>3</guess>"), Turn(task.reference(problem))]) == 1

    tiny.write_jsonl(settings["data.train"], [{"prompt": "Guess.", "answer": 7}])
    del settings["task.by_source"]
    (row,) = train(settings | {"task.name": name, "run.steps": 1, "rollout.max_response_tokens": 200})
    assert (row["response/mean_turns"], row["reward/errors"]) == (3, 0)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def Own(): pass", "must be a subclass of megatron_easyppo.Task"),
        ("class Own(Task): pass", "needs a score method"),
        ("class Own(Task):\n  stop = '</a>'\n  def score(*_): pass", "must be a list of strings"),
        ("class Own(Task):\n  def score(*_): pass\n  def start(_): 1 / 0", "cannot start: ZeroDivisionError"),
    ],
)
def test_a_task_that_cannot_work_is_refused_at_the_start(tmp_path, source, message):
    (tmp_path / "own.py").write_text(f"from megatron_easyppo import Task\n{source}")
    with pytest.raises(UserError, match=message):
        Tasks(TaskConfig(name=f"{tmp_path / 'own.py'}:Own")).start()
