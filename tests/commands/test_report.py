"""The report, as a browser with no network shows it."""

import json
import shutil
from contextlib import contextmanager

import pytest
from conftest import require_library, unavailable
from support.curves import after, climbing
from support.ranks import cli, config_from
from support.tiny import overrides, read_jsonl, write_jsonl

from megatron_easyppo.commands.report.page import report
from megatron_easyppo.commands.report.runs import read_runs
from megatron_easyppo.commands.report.verdict import judge
from megatron_easyppo.config import dump_config
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.folder import RunFolder

AWKWARD = "\n</pre><script>document.title = 'run'</script><img src=x> &amp; {{ 1 + 1 }} $\\frac$ 答案 😀\n\t  end"


@pytest.fixture(scope="module")
def browser():
    require_library("playwright")
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        unavailable("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@contextmanager
def opened(browser, path, width=1300):
    page, requests, errors = browser.new_page(offline=True, viewport={"width": width, "height": 900}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.goto(path.as_uri())
    yield page
    assert all(page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth > 0)"))
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()] and not errors


def made_up_run(folder, rows, **settings):
    write_jsonl(folder / "metrics.jsonl", rows)
    (folder / "config.yaml").write_text(dump_config(config_from({"run.dir": folder, "run.steps": 120} | settings)))
    return folder


def table(page, name):
    rows = page.locator(f"#{name} tr").evaluate_all("rows => rows.map(row => [...row.cells].map(c => c.innerText))")
    return {name: cells for name, *cells in rows}


def test_a_real_run_shows_every_plot_and_its_responses(browser, unbroken, tmp_path):
    assert "Finished, at step 5" in cli("report", unbroken, "--output", tmp_path / "new/page.html").stdout
    with opened(browser, tmp_path / "new/page.html") as page:
        assert page.locator("figcaption strong").all_inner_texts() == [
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
    with opened(browser, run / "report.html", width=390) as page:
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
        assert "First, from step 80, reward fell" in page.locator(".verdict.bad p").inner_text()


@pytest.mark.parametrize(
    ("rows", "headline"),
    [
        ([], "Too early to tell"),
        (climbing(20), "Only the critic has trained so far"),
        (climbing(), "Learning, with no sign of collapse"),
        (climbing(reward=lambda _, step: 0.3 + step % 2 / 10), "No gain beyond noise, and no sign of collapse"),
        (climbing(reward=lambda _, step: 0.9 - step / 1000), "Reward has fallen, though too little for an alarm"),
        (climbing(sampler_gap=after(100, lambda *_: 5e-4)), "In danger, from step 100"),
        (
            climbing(critic_gradient=lambda norm, step: 500 if step == 50 else norm),
            "Learning, after an alarm in step 50",
        ),
    ],
)
def test_the_verdict(tmp_path, rows, headline):
    assert judge(read_runs([made_up_run(tmp_path, rows)])[0]).headline == headline


def test_a_run_too_short_for_the_guard_is_not_called_sound(tmp_path):
    run = made_up_run(tmp_path, climbing(6, reward=lambda _, step: 0.9 * (step < 6)), overlay="grpo")
    assert judge(read_runs([run])[0]).headline == "Too early to tell"


def test_a_live_run_is_read_while_it_is_written(tmp_path, capsys):
    run = RunFolder(made_up_run(tmp_path, climbing(7)))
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
    (run / "metrics.jsonl").write_text('{"step": 1}\n[\n')
    with pytest.raises(UserError, match="line 2, is damaged"):
        report([run], None)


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
