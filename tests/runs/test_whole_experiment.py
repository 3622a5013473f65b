"""Schedules, epochs, data mixes, the best checkpoint and exports, in real runs."""

import json
import math
import shutil
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from support import reference
from support.ranks import RankFailed, cli, config_from, launch_of, layout, on_ranks, train
from support.runs import assert_same_run, saved_steps
from support.tiny import TOKENS, overrides, read_jsonl, write_jsonl
from support.whole_runs import batch_of, request_a_shutdown

from megatron_easyppo.episodes.episode import Episode, Segment
from megatron_easyppo.runs.best import best_checkpoint
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.weights.convert import convert
from megatron_easyppo.weights.folder import ModelFolder


def mixed_rows(counts):
    return [
        {"prompt": f"{source} {n}", "answer": n, "data_source": source}
        for source, count in counts.items()
        for n in range(count)
    ]


def test_a_mixed_run_with_schedules_follows_the_formulas_also_across_a_resume(settings, tmp_path):
    settings |= {
        "data.train": write_jsonl(tmp_path / "mixed.jsonl", mixed_rows({"math": 2, "code": 6, "unused": 4})),
        "data.eval": write_jsonl(tmp_path / "test.jsonl", mixed_rows({"math": 1, "code": 2})),
        "data.weights": "{math: 3, code: 1, unused: 0}",
        "rollout.prompts_per_step": 4,
        "run.epochs": 2.75,
        "eval.every": 4,
        "actor.lr_schedule": "cosine",
        "actor.lr_floor": 0.1,
        "critic.lr_schedule": "linear",
        "critic.lr_warmup_steps": 2,
    }
    rows, run = train(settings), settings["run.dir"]
    assert [row["data/epoch"] for row in rows[1:]] == [0.5, 1, 1.5, 2, 2.5, 3]
    cosine = [1e-4 + 9e-4 * (1 + math.cos(math.pi * step / 5)) / 2 for step in range(5)]
    assert [row["actor/lr"] for row in rows[2:]] == pytest.approx(cosine)
    assert [row["critic/lr"] for row in rows[1:]] == pytest.approx([0, 5e-4, 1e-3, 7.5e-4, 5e-4, 2.5e-4])

    for row in rows[1:]:
        lines = batch_of(run, row["step"])
        of_math = [line["reward"] for line in lines if line["prompt_id"] in ("mixed:1", "mixed:2")]
        assert len(of_math) == 12 and row["source/math/prompt_fraction"] == 0.75
        assert row["source/math/reward"] == pytest.approx(sum(of_math) / 12) and "source/unused/reward" not in row
    assert [row["step"] for row in rows if "eval/test/reward" in row] == [0, 4, 6]
    by_source = (rows[6]["eval/test/math/reward"] + 2 * rows[6]["eval/test/code/reward"]) / 3
    assert rows[6]["eval/test/reward"] == pytest.approx(by_source)

    resumed = settings | {"run.dir": tmp_path / "resumed"}
    with pytest.raises(RankFailed, match="stopped on request"):
        train(resumed, partial(request_a_shutdown, 3))
    train(resumed)
    assert_same_run(tmp_path / "resumed", run)

    del settings["run.epochs"]
    replayed = train(settings | {"run.dir": tmp_path / "replay", "run.replay": run, "run.steps": 3})
    assert [row["actor/lr"] for row in replayed[1:]] == pytest.approx(cosine[:2])


def test_files_are_mixed_by_name_and_a_wrong_name_is_refused(settings, tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", mixed_rows({"a": 2, "b": 2}))
    settings |= {"data.train": f"[{settings['data.train']}, {other}]", "rollout.prompts_per_step": 4, "run.steps": 1}
    with pytest.raises(RankFailed, match=r"data.weights names trian, other, but must name .* \(train, other\)"):
        train(settings | {"data.weights": "{trian: 1, other: 3}"})
    row = train(settings | {"data.weights": "{train.jsonl: 1, other: 3}"})[-1]
    files = Counter(line["prompt_id"].partition(":")[0] for line in batch_of(settings["run.dir"], 1))
    assert files == {"train": 4, "other": 12} and row["source/other/prompt_fraction"] == 0.75


def test_with_dynamic_sampling_an_epoch_counts_every_prompt_that_is_drawn(settings, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def compute_score(solution_str, ground_truth, **_):\n"
        "    return sum(map(ord, solution_str)) % 7 / 7 if ground_truth % 2 else 0\n"
    )
    rows = train(settings | {"run.epochs": 4, "rollout.dynamic_sampling": True, "eval.every": 100})
    assert rows[-2]["data/epoch"] < 4 <= rows[-1]["data/epoch"] and rows[-1]["step"] < 10
    assert "eval/heldout/reward" in rows[-1] and saved_steps(settings["run.dir"])[-1].endswith(str(rows[-1]["step"]))


def score_best_in_step_3(job):
    job.sampling.evaluation.run = lambda step, *_: {"eval/heldout/reward": 1 - abs(step - 3) / 10}


def test_the_best_checkpoint_and_the_exports_outlast_the_latest(settings, tmp_path, cpu_environment):
    settings |= {"run.steps": 5, "run.save_every": 0, "run.keep_last": 1, "run.export_every": 2, "eval.every": 1}
    del settings["run.keep_best"]
    train(settings | layout(tensor=2), score_best_in_step_3)
    run = settings["run.dir"]
    assert saved_steps(run) == ["step_000003", "step_000005"]
    assert sorted(path.name for path in (run / "exports").iterdir()) == ["step_000002", "step_000004", "step_000005"]
    cli("convert", run, tmp_path / "best", "--best")
    assert "The best checkpoint is step_000003, with a score of 1." in cli("report", run).stdout
    # The weights that a step leaves are those that the next one samples from.
    for folder, step in ((run / "exports/step_000002", 3), (tmp_path / "best", 4), (run / "exports/step_000004", 5)):
        policy, (response, *_) = reference.load_policy(folder), reference.saved_responses(batch_of(run, step), 4)
        logprobs = reference.logprobs_and_entropy(policy, response, TOKENS)[0]
        torch.testing.assert_close(logprobs, torch.tensor(response.sampler_logprobs), atol=1e-4, rtol=0)

    shutil.rmtree(run / "exports/step_000005")  # as if the job had been killed after its last save
    cli("train", *overrides(settings), env=cpu_environment)
    assert (run / "exports/step_000005/config.json").exists()

    # Scores at another temperature are not compared with those before, however much higher those were.
    fork = {"run.dir": tmp_path / "fork", "run.fork": run / "checkpoints/step_000003", "eval.temperature": 0.5}
    train(settings | fork | {"run.export_every": 0}, score_best_in_step_3)
    assert best_checkpoint(RunFolder(tmp_path / "fork")).endswith("step_000004")

    longer = settings | {"run.steps": 6, "run.export_every": 0, "run.keep_best": False, "actor.lr_schedule": "linear"}
    printed = cli("train", *overrides(longer), env=cpu_environment).stdout
    assert "linear schedule now ends in step 6 instead of 5" in printed and saved_steps(run) == ["step_000006"]


def score_less_in_every_step(job):
    job.sampling.evaluation.run = lambda step, *_: {"eval/heldout/reward": 1 - step / 10}


def test_scores_from_before_an_edit_to_an_evaluation_file_are_not_compared_with_later_ones(settings, tmp_path):
    settings |= {"run.save_every": 0, "run.keep_last": 1, "run.keep_best": True, "eval.every": 1}
    run, rows = settings["run.dir"], read_jsonl(settings["data.eval"])
    train(settings | {"run.steps": 2}, score_less_in_every_step)

    settings["data.eval"] = write_jsonl(tmp_path / "moved/heldout.jsonl", rows)
    assert "reward/comparable_since" not in train(settings | {"run.steps": 3}, score_less_in_every_step)[-1]

    # The edit is noticed even if a job that evaluates nothing comes between.
    write_jsonl(settings["data.eval"], [row | {"answer": 77} for row in rows])
    train(settings | {"run.steps": 4, "eval.every": 0})
    assert train(settings | {"run.steps": 7}, score_less_in_every_step)[-1]["reward/comparable_since"] == 5
    assert saved_steps(run) == ["step_000002", "step_000004", "step_000007"]
    assert best_checkpoint(RunFolder(run)).endswith("step_000004")  # which the last job has scored on the edited file


def test_eval_lets_the_critic_choose_and_keeps_earlier_results(settings, unbroken, tmp_path, cpu_environment):
    (run := settings["run.dir"]).mkdir()
    (run / "eval.json").write_text("as the first release wrote it")
    choice = {"model.path": unbroken, "eval.critic": unbroken, "eval.samples_per_prompt": 4}
    cli("eval", *overrides(settings | choice | layout(tensor=2)), env=cpu_environment)
    assert (run / "evals/001_earlier/eval.json").read_text() == "as the first release wrote it"
    assert (run / "eval.json").resolve() == run / "evals/002_step_000005/eval.json"

    problems = read_jsonl(run / "eval/heldout.jsonl")
    chosen = [problem["rewards"][problem["values"].index(max(problem["values"]))] for problem in problems]
    scores = json.loads((run / "eval.json").read_text())["scores"]["heldout"]
    assert scores["critic_best@4"]["mean"] == pytest.approx(sum(chosen) / 2)


def judge_lines(world, launch, lines):
    from megatron_easyppo.commands.evaluate.critic import Judge

    episodes = []
    for line in lines if world.is_leader else ():
        tokens, actions = np.array(line["prompt_tokens"] + line["response_tokens"], np.int32), len(line["rewards"])
        mask, numbers = np.arange(len(tokens)) >= len(tokens) - actions, np.zeros(actions)
        episodes.append(Episode("p", 0, [Segment(tokens, mask, numbers, numbers, numbers.astype(int))], False, ""))
    return Judge(launch, world).final_values(episodes)


def test_the_choice_goes_by_the_exported_critics_value_of_the_last_token(settings, unbroken, tmp_path):
    convert(ModelFolder(unbroken / "checkpoints/step_000005", critic=True), tmp_path / "critic")
    critic, lines = reference.load_exported_critic(tmp_path / "critic"), batch_of(unbroken, 5)
    expected = [reference.values_of(critic, own)[-1].item() for own in reference.saved_responses(lines, 4)]
    config = config_from(settings | layout(pipeline=2, data=2) | {"critic.path": tmp_path / "critic"})
    assert on_ranks(4, judge_lines, launch_of(config, tmp_path), lines) == pytest.approx(expected, abs=1e-4)
