"""The report, as a browser with no network shows it."""

import json

import pytest
from support.curves import after, climbing
from support.ranks import cli
from support.reports import LAPTOP, PHONE, made_up_run, opened, table
from support.requirements import require_library
from support.tiny import overrides, read_jsonl, write_jsonl

from megatron_easyppo.commands.report.page import report
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.folder import RunFolder

AWKWARD = "\n</pre><script>document.title = 'run'</script><img src=x> &amp; {{ 1 + 1 }} $\\frac$ 答案 😀\n\t  end"


def test_a_real_run_shows_every_plot_and_its_responses(browser, unbroken, tmp_path):
    assert "Finished, at step 5" in cli("report", unbroken, "--output", tmp_path / "new/page.html").stdout
    with opened(browser, tmp_path / "new/page.html") as page:
        assert page.locator(".grid").first.locator("figcaption strong").all_inner_texts() == [
            *("Reward, all responses", "Reward, finished responses", "Truncated responses", "Evaluation, heldout"),
            *("Critic gradient norm", "Actor gradient norm", "Explained variance", "Entropy", "Calibration error"),
            *("Sampler gap", "Time per phase"),
        ]
        assert page.locator(".verdict").bounding_box()["y"] < page.locator("figure").first.bounding_box()["y"]
        assert page.locator("pre.prompt").last.inner_text().startswith("<s>[user]Say")
    batch, samples = (read_jsonl(unbroken / kind / "step_000005.jsonl") for kind in ("rollouts", "samples"))
    finished = [line["reward"] for line in batch if not line["truncated"]]
    assert [line["reward"] for line in samples[:2]] == [max(finished), min(finished)] and samples[2]["truncated"]


def test_any_text_is_shown_as_text_even_on_a_phone(browser, tmp_path):
    run = made_up_run(tmp_path / "<b>$x^$ 答案", climbing(3))
    texts = [AWKWARD, "a\x00b\x1b[0m\r\ud800\u202e" + "x" * 500]
    line = {"prompt_id": AWKWARD, "prompt": AWKWARD, "reward": 0, "truncated": False}
    write_jsonl(run / "samples/step_000003.jsonl", [line | {"text": text} for text in texts])
    probed = {"prompt_id": "<i>:7", "return_std": 0.5, "weight": 1, "actions": 3, "grad_norm": 2}
    write_jsonl(run / "probes/step_000002.jsonl", [probed, probed | {"prompt_id": "calm:1", "grad_norm": 1}])
    report([run], None)
    with opened(browser, run / "report.html", PHONE) as page:
        assert page.title() == run.name and not page.locator("script, b").count()
        assert page.locator("pre.response").all_text_contents() == [AWKWARD, r"a\x00b\x1b[0m\r\ud800\u202e" + "x" * 500]
        assert page.locator(".probe td").all_inner_texts()[:5] == ["<i>:7", run.name, "2", "0.5", "80%"]


def test_runs_overlay_by_their_settings_with_the_range_of_their_seeds(browser, tmp_path):
    for seed in range(3):
        made_up_run(
            tmp_path / f"easy_seed{seed}", climbing(reward=lambda *_, s=seed: 0.4 + s / 10), **{"run.seed": seed}
        )
    made_up_run(tmp_path / "plain", climbing(100, reward=after(80, lambda *_: 0)), overlay="ppo")
    report([tmp_path], None)
    with opened(browser, tmp_path / "report.html") as page:
        assert [key.strip() for key in page.locator(".key").all_inner_texts()] == ["easy (3 seeds)", "plain"]
        assert table(page, "finals")["Reward, all responses"] == ["0.5 (0.4 to 0.6)", "0"]
        assert table(page, "differences") == {
            "": ["easy", "plain"],
            "actor.filter_truncated": ["true", "false"],
            "critic.mini_batches": ["4", "1"],
            "critic.noise_normalize": ["true", "false"],
        }
        page.get_by_text("plain: Collapsed, from step 80").click()
        assert "First, from step 80, reward fell" in page.locator(".verdict.bad p").first.inner_text()


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_a_dozen_long_names_stay_apart(browser, dozen, width):
    with opened(browser, dozen, width) as page:
        assert len(set(page.locator(".bar-label").all_inner_texts())) == 12
        assert all(330 < own.bounding_box()["width"] < 490 for own in page.locator(".probe img").all())
        assert "samples/step_000001.jsonl" in page.locator("p.verdict").inner_text()


@pytest.fixture(scope="module")
def dozen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dozen")
    for index in range(12):
        rows = [row | {"time/step": 3, "time/rollout": 2, "time/actor": 1} for row in climbing(12, index)]
        run = made_up_run(folder / f"lr{index}_{'qwen3_8b_dapo_math_' * 4}", rows, **{"actor.lr": (1 + index) * 1e-6})
    probed = {"prompt_id": "p:7", "return_std": 0.5, "weight": 1, "actions": 3, "grad_norm": 2}
    write_jsonl(run / "probes/step_000002.jsonl", [probed])
    write_jsonl(run / "samples/step_000001.jsonl", [{"not": "a sample"}])
    report([folder], None)
    return folder / "report.html"


def test_a_live_run_is_read_while_it_is_written(tmp_path, capsys):
    run = RunFolder(made_up_run(tmp_path, climbing(7), **{"run.steps": 120}))
    with run.locked(), run.metrics.open("a") as file:
        print(json.dumps(climbing(8)[-1])[:30], end="", file=file, flush=True)
        report([tmp_path], None)
    assert "Running, at step 7 of 120" in capsys.readouterr().out
    run.metrics.unlink()
    report([tmp_path], None)
    assert "Not running, at step 0" in capsys.readouterr().out


def test_mistakes_are_named(tmp_path):
    run = made_up_run(tmp_path / "run", climbing(3))
    with pytest.raises(UserError, match="is not a run folder: it does not exist"):
        report([tmp_path / "absent"], None)
    with pytest.raises(UserError, match=r"must end in \.html"):
        report([run], run / "metrics.jsonl")


@pytest.mark.slow
def test_wandb_gets_every_step_of_every_job_under_one_id(settings, cpu_environment):
    require_library("wandb")
    offline = cpu_environment | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    settings |= {"run.wandb_project": "trial", "run.steps": 1, "eval.every": 0}
    cli("train", *overrides(settings), env=offline)
    cli("train", *overrides(settings | {"run.steps": 2}), env=offline)
    logs = sorted(settings["run.dir"].glob("wandb/offline-run-*/*.wandb"))
    assert [path.stem for path in logs] == [f"run-{(settings['run.dir'] / 'wandb_id').read_text()}"] * 2
    for path, row in zip(logs, read_jsonl(settings["run.dir"] / "metrics.jsonl"), strict=True):
        assert b"trial" in path.read_bytes() and json.dumps(row["critic/loss"]).encode() in path.read_bytes()
