"""The manual's commands, keys and links are real."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.reference import load_policy
from support.tiny import read_jsonl

from megatron_easyppo.commands import cli
from megatron_easyppo.config import Config, load_config
from megatron_easyppo.config.keys import KEYS
from megatron_easyppo.config.loading import names_settings
from megatron_easyppo.config.verl import counterpart

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def shell_blocks(text):
    return re.findall(r"^```sh\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def follow(page, tmp_path, model, cpu_environment):
    """Run a page's commands, but with a tiny model. Returns what they print."""
    script = "".join(shell_blocks(PAGES[ROOT / page]))
    script = script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model))
    environment = cpu_environment | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


def test_the_first_run_works_as_written(tmp_path, model, cpu_environment):
    follow("docs/first_run.md", tmp_path, model, cpu_environment)
    first, fork = (read_jsonl(tmp_path / f"runs/{name}/metrics.jsonl") for name in ("first", "grpo"))
    assert first[:3] == fork[:3] and "critic/loss" in first[4] and "critic/loss" not in fork[4]
    assert (tmp_path / "runs/first_eval/eval.json").exists() and "advantage.estimator" in (
        tmp_path / "report.html"
    ).read_text()
    assert load_policy(tmp_path / "exports/first").config.model_type == "qwen3"


def test_the_whole_experiment_works_as_written(tmp_path, model, cpu_environment):
    printed = follow("docs/experiment.md", tmp_path, model, cpu_environment)
    rows = read_jsonl((run := tmp_path / "runs/mixed") / "metrics.jsonl")
    assert [row["step"] for row in rows if "eval/test/differences/reward" in row] == [0, 3, 6, 8]
    assert {row["source/differences/prompt_fraction"] for row in rows[1:]} == {0.5}
    assert all(text in printed for text in ("epoch 2.00", "The best checkpoint is", "critic_best@8", "majority@8"))
    best = max((row for row in rows[1:] if "eval/test/reward" in row), key=lambda row: row["eval/test/reward"])
    assert json.loads((run / "eval.json").read_text())["model"] == str(run / f"checkpoints/step_{best['step']:06}")
    for export in (run / "exports/step_000004", run / "exports/step_000008", tmp_path / "exports/best"):
        assert load_policy(export).config.model_type == "qwen3"


def test_each_of_verls_keys_in_the_manual_is_answered_with_a_key_from_its_row():
    rows = re.findall(r"^\| (`.*?)\|(.*?)\|", PAGES[ROOT / "docs/verl.md"], re.MULTILINE)
    for theirs, ours in (row for row in rows if row[1].strip()):
        for key in set(re.findall("`(.*?)`", theirs.replace("…", "actor_rollout_ref"))) - set(KEYS):
            assert f"`{counterpart(key)}`" in ours, key


def documented_commands():
    for block in (block for text in PAGES.values() for block in shell_blocks(text)):
        for line in block.replace("\\\n", " ").splitlines():
            found = re.search(r"megatron-easyppo (.*)|launch/(train|eval|convert)\.sbatch(.*)", line)
            if found and not line.startswith(("docker", "enroot")):
                yield shlex.split(found[1] or found[2] + found[3], comments=True)


@pytest.mark.parametrize("words", documented_commands(), ids=" ".join)
def test_every_other_command_is_understood(words, tmp_path, monkeypatch):
    """Most name models and data that are too large to run here."""
    monkeypatch.chdir(tmp_path)
    for name in (word for word in words if word.endswith(".yaml")):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(yaml.dump({"model.path": "m", "data": {"train": "a", "eval": "b"}}))
    options = cli._parse(words)
    settings = getattr(options, "settings", [])
    if words[0] == "verify" and not any(map(names_settings, settings)):
        return
    assert not settings or isinstance(load_config(settings, words[0]), Config)


def test_every_key_that_the_manual_names_exists():
    sections, known = (
        "|".join(Config.model_fields),
        {*KEYS, *(f"critic.{key}" for key in KEYS if key.startswith("parallel."))},
    )
    known.add("actor.parameters")  # of plan's JSON
    for path, text in PAGES.items():
        if path.name == "verl.md":
            text = "".join(re.findall(r"^\|.*?\|(.*?)\|", text, re.MULTILINE))
        named = re.findall(rf"`((?:{sections})\.[a-z_.0-9]+)[`=:]", text)
        named = [
            key for key in named if not key.startswith(("task.args.", "data.template_args.", "data.weights."))
        ]  # the user's own
        assert [key for key in named if key not in known and not key.endswith((".json", ".py", ".sbatch"))] == []


def test_the_config_reference_is_that_of_the_schema():
    written = runpy.run_path(str(ROOT / "tools/config_reference.py"))["page"]()
    assert written == PAGES[ROOT / "docs/configuration.md"], "run tools/config_reference.py"


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", PAGES[path], re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{path.name}: {file}#{anchor}"
    assert all(f"(docs/{path.name})" in PAGES[ROOT / "README.md"] for path in ROOT.glob("docs/*.md"))
