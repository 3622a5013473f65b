"""The commands as a user types them: exit statuses, messages, and the processes that they leave behind."""

import json
import os
import pty
import re
import subprocess
import sys
import tomllib
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from support.ranks import cli, layout, processes_of, started
from support.tiny import overrides, read_jsonl

from megatron_easyppo.config import load_config

ROOT = Path(__file__).parents[2]


def test_train_resume_from_the_saved_config_and_export(settings, cpu_environment, tmp_path):
    run = settings["run.dir"]
    del settings["model.dtype"], settings["rollout.engine"]
    first = cli("train", *overrides(settings), env=cpu_environment)
    assert "in float32" in first.stdout and "rollouts from transformers" in first.stdout
    assert "step 3/3 | epoch 1.20 | reward" in first.stdout and "\x1b" not in first.stdout and "\r" not in first.stdout
    assert re.search(r"critic memory: measured [\d.]+ GiB of growth, predicted [\d.]+ GiB", first.stdout)
    assert not first.stderr and not processes_of(run)
    assert load_config([str(run / "config.yaml")]).rollout.engine == "transformers"

    assert "already at step 3" in cli("train", run / "config.yaml", env=cpu_environment).stdout
    resumed = cli("train", run / "config.yaml", "run.steps=4", "parallel.pipeline=2", env=cpu_environment)
    assert "parallel.pipeline was 1 and is now 2" in resumed.stdout
    assert [row["step"] for row in read_jsonl(run / "metrics.jsonl")] == [0, 1, 2, 3, 4]
    assert "step_000004" in cli("convert", run, tmp_path / "critic", "--critic").stdout


def test_a_terminal_shows_the_phase_and_nothing_that_libraries_print(settings, cpu_environment):
    screen, terminal = pty.openpty()
    environment, shown = cpu_environment | {"TERM": "xterm"}, b""
    with started("train", *overrides(settings), stdout=terminal, env=environment) as launcher:
        os.close(terminal)
        with os.fdopen(screen, "rb", 0) as reader, suppress(OSError):  # raised once no process has the terminal
            while chunk := reader.read(4096):
                shown += chunk
        assert launcher.wait(60) == 0
    text = re.sub(r"\x1b\[[?\d;]*\w", "", shown.decode())
    lines = [line for line in text.splitlines() if line]
    phases = {line[2:] for line in lines if line[0] in "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"}
    assert {"rollout", "critic", "actor"} <= phases
    assert [line for line in lines if line[2:] not in phases and not re.match(r"\d\d:\d\d:\d\d ", line)] == []
    assert "UserWarning" in (settings["run.dir"] / "logs/rank_0.log").read_text()


def test_a_mistake_that_a_rank_finds_exits_with_2_and_one_line(settings, cpu_environment):
    with settings["data.train"].open("a") as file:
        file.write("{broken\n")
    result = cli("train", *overrides(settings | layout(data=2)), env=cpu_environment, status=2)
    assert result.stderr.startswith(f"error: {settings['data.train']}, line 6") and result.stderr.count("\n") == 1
    assert not processes_of(settings["run.dir"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data.train": "absent.jsonl"}, "absent.jsonl does not exist"),
        ({"model.path": "/absent/model"}, "/absent/model is not a folder"),
        ({"parallel.tensor": 3}, "parallel.tensor is 3"),
        ({"model.fp8": "delayed"}, "model.fp8 needs Transformer Engine, but there is no GPU"),
    ],
)
def test_a_mistake_that_the_launcher_finds_creates_nothing(settings, cpu_environment, change, message):
    assert message in cli("train", *overrides(settings | change), env=cpu_environment, status=2).stderr
    assert not settings["run.dir"].exists()


def test_eval_scores_a_checkpoint_as_training_did(settings, unbroken, cpu_environment):
    del settings["data.train"]
    settings |= {"model.path": unbroken / "checkpoints/step_000004", "parallel.pipeline": 2}
    assert "eval/heldout/reward" in cli("eval", *overrides(settings), env=cpu_environment).stdout
    logged = {name: value for name, value in read_jsonl(unbroken / "metrics.jsonl")[4].items() if "eval/" in name}
    result = json.loads((settings["run.dir"] / "eval.json").read_text())
    scores, problems = result.pop("scores")["heldout"], read_jsonl(settings["run.dir"] / "eval/heldout.jsonl")
    assert scores["avg@2"]["mean"] == pytest.approx(logged["eval/heldout/reward"])
    assert scores["avg@2"]["mean"] == pytest.approx(sum(sum(problem["rewards"]) for problem in problems) / 4)
    assert [(problem["prompt_id"], problem["answer"]) for problem in problems] == [("heldout:1", 0), ("heldout:2", 1)]
    assert result == logged | {"model": str(settings["model.path"])}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "train a model, or resume a run"),
        (["train", "quickstart", "--run.steps=3"], "as in run.steps=10"),
        (["eval", "model.path=m"], "data.eval is required"),
        (["train", "quickstart", "--nodes=2", "--node-rank=1"], "need --head"),
        (["train", "quickstart", "--nodes=2", "--head=a"], "its own --node-rank"),
        (["verify", "--node-rank=1"], "its own --node-rank"),
    ],
)
def test_incomplete_commands_are_refused(words, message):
    assert message in cli(*words, status=2).stderr


def test_the_wheel_runs_the_quick_start_in_an_empty_folder(tmp_path, model, cpu_environment):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (empty := tmp_path / "empty").mkdir()
    options = {"cwd": empty, "env": cpu_environment | {"PYTHONPATH": str(tmp_path / "site")}}
    code = "from megatron_easyppo.config.loading import SHIPPED; print(SHIPPED)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, **options).startswith(str(tmp_path))
    cli("train", "quickstart", f"model.path={model}", "run.steps=1", **options)
    assert [row["step"] for row in read_jsonl(empty / "runs/quickstart/metrics.jsonl")] == [0, 1]


@pytest.mark.parametrize("name", ["megatron-core", "torch", "transformers"])
def test_pip_takes_no_later_release_than_the_one_that_is_tested(name):
    declared = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (allowed,) = (requirement.specifier for requirement in declared if requirement.name == name)
    locked = Version(re.search(rf"^{name}==(\S+)", (ROOT / "requirements.lock").read_text(), re.MULTILINE)[1])
    assert locked in allowed and f"{locked.major}.{locked.minor + 1}" not in allowed


def test_the_lock_file_leaves_out_what_only_uv_may_override():
    """pip does not read the override, so such a line would contradict torch's own requirement."""
    (override,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["uv"]["override-dependencies"]
    assert f"\n{Requirement(override).name}==" not in (ROOT / "requirements.lock").read_text()
    assert f"pip install {override}`" in (ROOT / "docs/precision.md").read_text()
