"""Rewards that are all the same, or outside their range, end a run with its finished steps saved."""

import pytest
from support.ranks import RankFailed, cli, config_from, train
from support.runs import saved_steps
from support.tiny import overrides, read_jsonl

from megatron_easyppo.guard.identical_rewards import IdenticalRewards
from megatron_easyppo.runs.folder import RunFolder


def rows_of(*extremes, **others):
    return [
        {"step": step, "reward/mean": (low + high) / 2, "reward/min": low, "reward/max": high} | others
        for step, (low, high) in enumerate(extremes, 1)
    ]


@pytest.mark.parametrize(
    ("rows", "settings", "stops"),
    [
        (rows_of((0, 0)), {}, False),
        (rows_of((0, 0), (0, 0)), {}, True),
        ([{"step": 0, "eval/a/reward": 0.5}, *rows_of((1, 1), (1, 1))], {}, True),
        (rows_of((0, 0), **{"rollout/refills": 1}), {}, True),
        (rows_of((0, 0), (1, 1)), {}, False),
        (rows_of((0, 1), (0, 0), (0, 0), (0, 0)), {}, False),
        (rows_of((0, 0), (0, 0)), {"task.max_identical_rewards": "null"}, False),
    ],
)
def test_a_thousand_identical_rewards_from_the_start_stop_a_run_of_512_a_step(tmp_path, rows, settings, stops):
    assert bool(IdenticalRewards(config_from(settings), RunFolder(tmp_path)).review(rows)) == stops


def test_identical_rewards_are_reported_early_and_then_end_the_run(settings, cpu_environment, tmp_path):
    (tmp_path / "reward.py").write_text("def compute_score(solution_str): return 0")
    settings |= {"run.steps": 40, "task.max_identical_rewards": 40, "eval.every": 0}
    result, run = cli("train", *overrides(settings), status=2, env=cpu_environment), settings["run.dir"]
    assert result.stdout.count("every reward has been the same: all 24 responses") == 1
    assert "all 40 responses" in result.stderr and saved_steps(run) == ["step_000005"]
    assert repr(read_jsonl(run / "samples/step_000005.jsonl")[-1]["text"]) in result.stderr


@pytest.mark.parametrize("occasion", ["training", "evaluation"])
def test_a_reward_outside_its_range_ends_the_run(settings, tmp_path, occasion):
    """Only once step 1 has been sampled does the reward leave its range."""
    run = settings["run.dir"]
    (tmp_path / "reward.py").write_text(
        "import os\n"
        "def compute_score(solution_str):\n"
        f"    return -1 if os.path.exists({str(run / 'rollouts/step_000001.jsonl')!r}) else len(solution_str) % 10 / 10"
    )
    with pytest.raises(RankFailed, match=r"(?s)a reward of -1, .* outside task\.reward_range.*Step 1 is saved"):
        train(settings | {"eval.every": int(occasion == "evaluation")})
    assert saved_steps(run) == ["step_000001"]
    assert read_jsonl(run / "metrics.jsonl")[-1]["reward/min"] >= 0
