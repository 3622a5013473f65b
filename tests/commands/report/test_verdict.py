"""A sick run is never called healthy, and a healthy one is."""

import math
import shlex
from types import SimpleNamespace

import pytest
from support.curves import after, climbing, noisy
from support.ranks import cli
from support.reports import made_up_run
from support.tiny import overrides

from megatron_easyppo.commands.report.page import report
from megatron_easyppo.commands.report.runs import read_runs
from megatron_easyppo.commands.report.verdict import judge
from megatron_easyppo.episodes.metrics import evaluation_metrics
from megatron_easyppo.errors import Stopped, UserError
from megatron_easyppo.runs.folder import RunFolder


def verdict_on(folder):
    return judge(read_runs([folder])[0])


def evaluated(rows, scores, name="aime", error=0.02):
    """At even distances, up to the last step."""
    for index, score in enumerate(scores, 1):
        row = rows[index * len(rows) // len(scores) - 1]
        row |= {f"eval/{name}/reward": score} | ({f"eval/{name}/standard_error": error} if error else {})
    return rows


def in_step(step, value):
    return lambda usual, at: value if at == step else usual


RISING = [0.3, 0.4, 0.47, 0.5]
CASES = {
    "empty": ([], "unsure", "Ended after step 0 of 120, with no reason recorded. Too early to tell"),
    "warm-up": (climbing(20), "unsure", "Only the critic has trained so far"),
    "healthy": (evaluated(climbing(), RISING), "good", "Learning, with no sign of collapse"),
    "a dip within noise": (evaluated(climbing(), [0.3, 0.47, 0.42]), "good", "Learning"),
    "solved": (noisy(300, lambda step: min(1, step / 50), 0), "good", "Reward has risen to the top of its range"),
    "no gain": (noisy(120, lambda _: 0.35), "unsure", "No gain in reward beyond noise"),
    "score falls": (
        evaluated(climbing(), [0.3, 0.47, 0.2, 0.08]),
        "bad",
        "The score on aime fell from 0.47 in step 60",
    ),
    "so on few problems": (
        evaluated(climbing(), [0.47 - 0.039 * index for index in range(11)], error=0.091),
        "unsure",
        "Reward has risen, but the score on aime may be falling, from 0.47",
    ),
    "a stricter reward": (
        [
            row | {"reward/comparable_since": 61} if row["step"] > 60 else row
            for row in evaluated(climbing(), [0.5, 0.6, 0.1, 0.2])
        ],
        "good",
        "Learning",
    ),
    "so in an old run": (evaluated(climbing(), [0.47, 0.08], error=None), "bad", "The score on aime fell from 0.47"),
    "one source's score": (
        evaluated(evaluated(climbing(), RISING), [0.8, 0.65], "aime/geometry"),
        "unsure",
        "The score on aime/geometry fell from 0.8 in step 60 to 0.65. Reward has risen",
    ),
    "one source's reward": (
        [row | {"source/code/reward": 0.6 - row["step"] / 300} for row in climbing()],
        "bad",
        "The reward on code fell",
    ),
    "gamed": (evaluated(climbing(), [0.3] * 4), "unsure", "Reward has risen, but no evaluation score has"),
    "slide": (
        noisy(200, lambda step: min(0.2 + 0.006 * step, 0.96 - 0.0016 * step), 0.02),
        "unsure",
        "Reward has slid from 0.7",
    ),
    "plateau": (
        noisy(3000, lambda step: min(0.6, 0.2 + step / 250)),
        "unsure",
        "Reward rose, but has been flat at 0.6",
    ),
    "late plateau": (noisy(600, lambda step: min(0.6, 0.2 + step / 1000)), "unsure", "Reward rose, but has been flat"),
    "danger": (climbing(sampler_gap=after(100, lambda *_: 5e-4)), "bad", "In danger, from step 100"),
    "spike": (climbing(critic_gradient=in_step(50, 500)), "unsure", "Calm again after an alarm in step 50"),
    "one NaN": (climbing(reward=in_step(50, math.nan)), "unsure", "NaN or infinite: reward/mean in step 50"),
    "lasting infinity": (
        climbing(critic_gradient=after(90, lambda *_: math.inf)),
        "bad",
        "NaN or infinite: critic/grad_norm in step 90",
    ),
    "no finite reward": (climbing(reward=lambda *_: math.nan), "bad", "NaN or infinite: reward/mean in step 1"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_headline_says_what_happened(tmp_path, case):
    rows, tone, headline = CASES[case]
    verdict = verdict_on(made_up_run(tmp_path, rows))
    assert (verdict.tone, verdict.headline[: len(headline)]) == (tone, headline)


def test_runs_that_learn_steadily_are_called_healthy(tmp_path):
    tones = [verdict_on(made_up_run(tmp_path, climbing(seed=seed))).tone for seed in range(40)]
    assert tones.count("good") >= 38


def test_a_run_too_short_for_the_guard_is_not_called_sound(tmp_path):
    run = made_up_run(tmp_path, climbing(6, reward=lambda _, step: 0.9 * (step < 6)), overlay="grpo")
    assert verdict_on(run).headline == "Too early to tell"


def test_a_source_of_one_problem_has_a_large_standard_error():
    row = SimpleNamespace(
        reward=1, group=0, source=None, is_left_out=False, error=None, truncated=False, action_count=1
    )
    assert evaluation_metrics("rare", [row], [0, 1])["eval/rare/standard_error"] == 0.5


def test_a_refused_resume_leaves_the_verdict_and_an_error_in_training_does_not(tmp_path):
    run = RunFolder(made_up_run(tmp_path, climbing()))
    with pytest.raises(UserError), run.recording_the_ending():
        raise UserError("cannot resume")
    assert verdict_on(tmp_path).tone == "good"
    run.begin_job()
    with pytest.raises(UserError), run.recording_the_ending():
        raise UserError("a reward is out of range")
    assert verdict_on(tmp_path).headline.endswith("a reward is out of range")


def test_an_unfinished_run_is_healthy_only_while_it_runs(tmp_path):
    run = RunFolder(made_up_run(tmp_path, climbing(), **{"run.steps": 200}))
    with run.locked():
        assert verdict_on(tmp_path).tone == "good"
    assert verdict_on(tmp_path).headline == "Ended after step 120 of 200, with no reason recorded. Reward has risen"
    with pytest.raises(Stopped), run.recording_the_ending():
        raise Stopped("stopped on request")
    assert verdict_on(tmp_path).headline == "Stopped after step 120 of 200. Reward has risen"


def test_a_collapse_comes_with_the_command_that_goes_back(tmp_path):
    run = RunFolder(made_up_run(tmp_path / "my run", climbing(reward=after(80, lambda *_: 0))))
    for path in (run.checkpoint(70), run.checkpoint(80), tmp_path / "my run_fork"):
        path.mkdir(parents=True)
    expected = ["train", str(run.config), f"run.fork={run.checkpoint(70)}", f"run.dir={run.path}_fork2"]
    assert shlex.split(verdict_on(run.path).way_back) == ["megatron-easyppo", *expected]


def test_a_crash_and_a_damaged_run_are_named_among_many(settings, unbroken, cpu_environment, tmp_path, capsys):
    fork = {"run.fork": unbroken, "run.steps": 12, "critic.lr": 1e18, "run.dir": tmp_path / "all/crashed"}
    failure = cli("train", *overrides(settings | fork), env=cpu_environment, status=1).stderr
    made_up_run(tmp_path / "all/healthy", climbing())
    made_up_run(tmp_path / "all/with_text", [{"step": 1, "reward/mean": "high"}])
    (made_up_run(tmp_path / "all/torn", climbing(3)) / "metrics.jsonl").write_text('{"step": 1}\n[\n')
    (made_up_run(tmp_path / "all/unconfigured", climbing(3)) / "config.yaml").unlink()
    report([tmp_path / "all"], None)
    crashed, healthy, torn, unconfigured, with_text, _ = capsys.readouterr().out.splitlines()
    assert (
        crashed.startswith("crashed: Failed after step")
        and crashed.partition(" of 12: ")[2] in failure
        and "nan" in crashed
    )
    assert healthy == "healthy: Learning, with no sign of collapse"
    assert "Cannot be read" in torn and "line 2, is damaged" in torn and "config.yaml is missing" in unconfigured
    assert "reward/mean is not a number in step 1" in with_text
    with pytest.raises(UserError, match="line 2, is damaged"):
        report([tmp_path / "all/torn"], None)
