"""Agents in their real processes: their rewards, their failures, their limits, and whole runs that train them."""

import json
from pathlib import Path

import psutil
import pytest
from support import tiny
from support.agents import make_model_with_tools, scripted_sampler
from support.ranks import cli, layout, train, wait_for
from support.reports import PHONE, opened, shown_numbers
from support.tasks import http_server, manual_example
from support.tiny import overrides, read_jsonl
from support.updates import save_updates
from support.whole_runs import assert_trained_as_the_reference_does, batch_of

from megatron_easyppo.commands.check.command import check
from megatron_easyppo.commands.report.page import report
from megatron_easyppo.config import load_config
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.catalog import Tasks

openai = pytest.importorskip("openai")

AGENTS = Path(__file__).parents[1] / "support/toy_agents.py"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model_with_tools(tmp_path_factory.mktemp("model"))


def settings_for(folder, model, name, answers):
    rows = [{"prompt": "Go", "answer": answer} for answer in answers]
    return {
        "model.path": model,
        "data.train": tiny.write_jsonl(folder / "rows.jsonl", rows),
        "task.name": name if ":" in str(name) else f"{AGENTS}:{name}",
        "task.args.folder": folder,
        "rollout.max_response_tokens": 1000,
    }


def has_ended(note):
    pid = int(note.read_text())
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_each_kind_of_ending_gets_its_reward_and_leaves_no_process(tmp_path, model):
    expected = {
        "hangs": (0.25, True, None),
        "ignores_every_signal_and_error": (0, True, None),
        "finishes_but_leaves_a_daemon": (1, False, None),
        "crashes_once": (1, False, None),
        "hangs_in_a_sub_task": (0, True, None),
        "raises_at_the_limit": (0, True, None),
        "only_pays": (0.625, False, None),
        "keeps_its_key": (1, False, None),
        "raises": (0, False, "KeyError: 'a bug'"),
        "never_calls": (0, False, "did not call the model at all"),
        "returns_nothing": (0, False, "run returned no reward"),
        "returns_text": (0, False, "must be a finite number"),
    }
    settings = settings_for(tmp_path, model, "Unruly", expected) | {"task.max_calls": 4, "task.max_episode_seconds": 6}
    with scripted_sampler(settings, lambda _: "Yes") as sample:
        episodes = dict(zip(expected, sample(), strict=True))
        for name in list(expected)[:4]:
            wait_for(lambda name=name: has_ended(tmp_path / name), 30)
        url, key = (tmp_path / "keeps_its_key").read_text().split()
        with pytest.raises(openai.AuthenticationError, match="opens no episode"):
            openai.OpenAI(base_url=url, api_key=key).models.list()

    for name, (reward, truncated, error) in expected.items():
        episode = episodes[name]
        assert (name, episode.reward, episode.truncated, episode.is_left_out) == (name, reward, truncated, bool(error))
        assert error in episode.error if error else episode.error is None
    assert (tmp_path / "hangs.tidied").exists() and (tmp_path / "hangs_in_a_sub_task.tidied").exists()
    assert [episodes[name].turns for name in ("crashes_once", "raises_at_the_limit")] == [1, 4]
    assert episodes["only_pays"].segments[0].rewards.tolist() == [0.125, 0, 0, 0.5]


def test_an_agent_that_runs_away_earns_no_more_than_a_wrong_answer(tmp_path, model):
    settings = settings_for(tmp_path, model, "Unruly", ["raises_at_the_limit", "never_calls"])
    settings |= {"task.max_calls": 1, "task.reward_range": [-1, 1], "task.failure_reward": -1}
    with scripted_sampler(settings, lambda _: "Yes") as sample:
        runaway, silent = sample()
    assert runaway.reward == -1 and silent.is_left_out  # it has no action to be paid for


def test_blocking_agents_with_global_keys_keep_to_their_own_episodes_behind_a_proxy(tmp_path, model, monkeypatch):
    for name in ("no_proxy", "NO_PROXY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    settings = settings_for(tmp_path, model, "Unruly", ["blocks_with_a_global_key"])
    with http_server(lambda *_: (403, {})) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        with scripted_sampler(settings | {"task.concurrency": 3}, lambda _: "Yes") as sample:
            episodes = sample(8)
    assert [(episode.error, episode.turns) for episode in episodes] == [(None, 1)] * 8
    assert all(f"{int(episode.extras['key']):08x}</s>" in episode.text for episode in episodes)


def test_a_thread_that_outlives_its_episode_cannot_sample_into_the_next(tmp_path, model):
    settings = settings_for(tmp_path, model, "Unruly", ["leaves_a_thread"]) | {"task.concurrency": 1}
    with scripted_sampler(settings, lambda _: "Yes") as sample:
        assert [episode.turns for episode in sample(3)] == [1, 1, 1]


def test_the_default_loop_can_be_part_of_a_run_and_the_usual_scoring_sees_every_turn(tmp_path, model):
    with scripted_sampler(settings_for(tmp_path, model, "Wrapping", ["fine", "broken"]), lambda _: "Yes") as sample:
        fine, broken = sample()
    assert (fine.reward, fine.turns) == (0.125 + 3 / 4, 3) and "the tool is broken" in broken.error
    assert fine.text.endswith("[user]Go</s>[assistant]Yes</s>[user]More</s>[assistant]Yes</s>")


def test_a_returned_reward_comes_before_the_configs_with_one_warning(tmp_path, model, caplog):
    (tmp_path / "reward.py").write_text("def compute_score(solution_str): return len(solution_str) / 4")
    settings = settings_for(tmp_path, model, "Unruly", ["keeps_its_key", "returns_nothing"])
    with scripted_sampler(
        settings | {"task.reward": tmp_path / "reward.py", "task.workers": 2}, lambda _: "Yes"
    ) as sample:
        assert [episode.reward for episode in sample(2)] == [1, 1, 0.75, 0.75]
    assert sum("returns a reward, which is used" in record.message for record in caplog.records) == 1


@pytest.mark.parametrize("method", ["def run(self, problem, session): pass", "async def run(self, code): pass"])
def test_a_run_of_another_form_is_refused(tmp_path, method):
    (tmp_path / "own.py").write_text(f"from megatron_easyppo import Task\nclass Own(Task):\n  {method}")
    with pytest.raises(UserError, match=r"must be `async def run\(self, problem, session\)`"):
        Tasks(TaskConfig(name=f"{tmp_path / 'own.py'}:Own"))


@pytest.fixture
def branching(settings):
    del settings["task.reward"]
    return settings | {
        "task.name": f"{AGENTS}:Branching",
        "task.concurrency": 3,  # fewer than a batch has episodes, for which the engine must not wait
        "rollout.prompts_per_step": 5,
        "rollout.samples_per_prompt": 2,
        "rollout.max_response_tokens": 200,
        "advantage.gamma": 0.9,
        "advantage.lambda": 0.8,
        "actor.lr": 3e-4,
        "run.steps": 2,
    }


def test_trees_of_calls_train_as_the_reference_does_and_replay_in_another_layout(branching, tmp_path, browser):
    rows, run = train(branching, save_updates)[1:], branching["run.dir"]
    assert_trained_as_the_reference_does(branching, rows)
    lines = [line for line in batch_of(run, 2) if line["reward"] is not None]
    trees = {tuple(part["parent"] for part in [line, *line["later_segments"]]) for line in lines}
    assert trees == {(None, 0, 0, 0)} and len(lines) == 8
    assert (rows[-1]["response/extending_calls_fraction"], rows[-1]["reward/errors"]) == (pytest.approx(3 / 7), 2)
    assert rows[-1]["eval/heldout/reward"] > 0.25

    replayed = branching | layout(2, data=2) | {"run.dir": tmp_path / "again", "run.replay": run, "eval.every": 0}
    again = train(replayed | {"model.micro_batch_tokens": 64}, save_updates)
    assert_trained_as_the_reference_does(replayed, again)
    assert batch_of(tmp_path / "again", 2) == [with_approximate_rewards(line) for line in batch_of(run, 2)]

    report([run], None)
    with opened(browser, run / "report.html", PHONE) as page:
        assert "segment 0: turns 1, 6;" in page.content() and "segment 3, under segment 0: turn 7;" in page.content()
        episode = page.locator(".episode").first
        assert episode.locator(".segment").count() == 4 and episode.locator("pre.response").count() == 7
        actions = {sum(len(part["rewards"]) for part in [line, *line["later_segments"]]) for line in lines}
        assert len(shown_numbers(episode)) in actions
        label = "turn => getComputedStyle(turn, '::before').content"
        labels = [episode.locator(f"pre.{kind}").first.evaluate(label) for kind in ("response", "reply")]
        assert labels == ['"Model"', '"Tool or environment"']


def with_approximate_rewards(line):
    """A replay adds up an episode's rewards again."""
    parts = [part | {"rewards": pytest.approx(part["rewards"])} for part in [line, *line["later_segments"]]]
    return parts[0] | {"later_segments": parts[1:], "reward": pytest.approx(line["reward"])}


def test_eval_scores_an_agent_and_keeps_its_trees(branching, cpu_environment):
    cli("eval", *overrides(branching), env=cpu_environment)
    scores = json.loads((branching["run.dir"] / "eval.json").read_text())["scores"]["heldout"]
    (path,) = branching["run.dir"].glob("eval*/heldout.jsonl")
    failed, played = read_jsonl(path)
    assert (scores["errors"], failed["rewards"]) == (2, [None, None]) and min(played["rewards"]) > 0.25
    assert all("segment 2, under segment 0" in response for response in played["responses"])


@pytest.mark.parametrize(
    ("file", "name", "shown"),
    [
        ("my_task.py", "MyAgent", ["| [tool]1.0</s>[assistant]", "1 of 2 calls", "earned 1"]),
        ("sdk_task.py", "Delegating", ["    segment 1, under segment 0: turn 2;", "1 of 3 calls", "earned 1"]),
        ("revise.py", "Revise", ["  model | 42</s>", "1 of 2 calls", "earned 1"]),
    ],
)
def test_check_plays_the_manuals_agents(tmp_path, model, capsys, file, name, shown):
    manual_example(tmp_path, "my_agent.py")
    settings = settings_for(tmp_path, model, f"{manual_example(tmp_path, file)}:{name}", [42])
    check(load_config(overrides(settings), "check"), rows=1)
    output = capsys.readouterr().out
    assert [text for text in [*shown, "no faults found"] if text not in output] == [], output
    assert "truncated" not in output


def test_check_warns_if_the_length_limit_cuts_off_the_tool_call(tmp_path, model, capsys):
    manual_example(tmp_path, "my_agent.py")
    settings = settings_for(tmp_path, model, f"{manual_example(tmp_path, 'my_task.py')}:MyAgent", [42])
    check(load_config(overrides(settings | {"rollout.max_response_tokens": 8}), "check"), rows=1)
    output = capsys.readouterr().out
    assert "[tool]" not in output and "warning: the episode was truncated" in output


def test_check_reports_an_agent_that_fails(tmp_path, model):
    config = load_config(overrides(settings_for(tmp_path, model, "Unruly", ["never_calls"])), "check")
    with pytest.raises(UserError, match=r"the episode of rows:1 failed: .* give it session\.base_url"):
        check(config, rows=1)
