"""What a release offered still works, and what it stored still opens. The fixtures are never regenerated."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from support import reference, tiny
from support.ranks import cli as command
from support.ranks import layout, train
from support.runs import saved_steps, without_times
from support.tiny import read_jsonl
from torch.distributed.checkpoint.metadata import TensorProperties

import megatron_easyppo
from megatron_easyppo.commands import cli
from megatron_easyppo.commands.report.page import report
from megatron_easyppo.config import flatten, load_config
from megatron_easyppo.config.loading import SHIPPED
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.runs.last_save import require_last_save
from megatron_easyppo.runs.resume import ResumePoint
from megatron_easyppo.weights.convert import convert
from megatron_easyppo.weights.folder import ModelFolder
from megatron_easyppo.weights.storage import MegatronWeights
from megatron_easyppo.weights.table import EMBEDDING

NODES = "--nodes=2 --node-rank=1 --head=a"
COMMANDS = [
    f"train a.yaml run.steps=1 {NODES} --deadline=1 --stop-file=b",
    f"eval a.yaml {NODES}",
    f"verify folder {NODES}",
    "check a.yaml --rows=1",
    "plan a.yaml --gpu=h100 --gpus=8 --gpus-per-node=4 --json",
    "convert a b --critic --to=hf --verify",
    "report a b --output=c.html",
]
RECIPES = "aime frontiercs llama3_1_70b one_gpu quickstart qwen3_30b_a3b qwen3_5_27b search_r1"
METHODS = """a2c abc_grpo dapo dr_grpo dual_clip easyppo easyppo_hl_gauss flash_reinforce grpo gspo hl_gauss impala ppo
ppo_actor_filter ppo_joint_filter sapo vapo"""


def test_the_commands_names_and_shipped_configs_remain():
    assert all(cli._parse(line.split()).command for line in COMMANDS)
    assert set(megatron_easyppo.__all__) >= {"Observation", "Problem", "Task", "Turn"}
    assert {path.stem for path in SHIPPED.glob("*.yaml")} >= set(RECIPES.split())
    assert {path.stem for path in SHIPPED.glob("algorithm/*.yaml")} >= set(METHODS.split())


def copy_of(fixture, tmp_path):
    """Return a stored run folder, moved to where the test runs. Its config.yaml has every key of its time."""
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / fixture, tmp_path / "stored", symlinks=True)
    config = folder / "run/config.yaml"
    config.write_text(config.read_text().replace("/tmp/fixture", str(folder)))
    return folder / "run"


@pytest.fixture
def stored(tmp_path):
    return copy_of("format_1", tmp_path)


@pytest.fixture
def extended(tmp_path):
    """A run with format 1's optional parts: checksums, LoRA adapters, a replay buffer, values and an evaluation."""
    return copy_of("format_1_extended", tmp_path)


def settings_of(run):
    return {
        key: "null" if value is None else value for key, value in flatten(load_config([f"{run}/config.yaml"])).items()
    }


def test_its_checkpoint_and_batches_give_its_metrics_again(stored, tmp_path):
    replay = {"run.fork": stored / "checkpoints/step_000004", "run.replay": stored / "alarms/step_000006"}
    rows = without_times(train(settings_of(stored) | replay | layout(tensor=2) | {"run.dir": tmp_path / "replay"}))
    for ours, theirs in zip(rows[5:], without_times(read_jsonl(stored / "metrics.jsonl"))[5:], strict=True):
        names = [name for name in theirs if not name.startswith(("eval/", "critic/explained"))]
        assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names], abs=1e-4, rel=1e-3)


def test_it_resumes_and_keeps_its_pin(stored):
    before = read_jsonl(stored / "metrics.jsonl")
    rows = train(settings_of(stored) | {"run.steps": 9, "run.keep_last": 1, "run.keep_best": False})
    assert rows[:7] == before and set(rows[9]) >= set(before[6]) and rows[7]["actor/lr"] == 0.01
    assert saved_steps(stored) == ["step_000004", "step_000009"]


def assert_sampled_by(export, batch):
    model = reference.load_policy(export)
    for response in reference.saved_responses(read_jsonl(batch), 4):
        logprobs, _ = reference.logprobs_and_entropy(model, response, 8)
        torch.testing.assert_close(logprobs.detach(), torch.tensor(response.sampler_logprobs), atol=1e-5, rtol=0)


def test_its_export_is_the_model_that_sampled_the_next_batch(stored, tmp_path):
    convert(ModelFolder(stored / "checkpoints/step_000004"), tmp_path / "export")
    assert_sampled_by(tmp_path / "export", stored / "rollouts/step_000005.jsonl")


def test_an_index_that_a_later_torch_wrote_is_read(stored, monkeypatch):
    """As torch 2.16 writes it, with strides."""
    checkpoint = stored / "checkpoints/step_000004"
    before = MegatronWeights(checkpoint / "actor").read(EMBEDDING)
    index, own = pickle.loads((checkpoint / "actor/.metadata").read_bytes()), TensorProperties.__getstate__
    monkeypatch.setattr(TensorProperties, "__getstate__", lambda properties: (*own(properties), (1,)))
    (checkpoint / "actor/.metadata").write_bytes(pickle.dumps(index))
    assert torch.equal(MegatronWeights(checkpoint / "actor").read(EMBEDDING), before)


def test_eval_with_its_config_says_that_this_is_the_untrained_model(stored, cpu_environment):
    assert f"add model.path={stored}" in command("eval", stored / "config.yaml", env=cpu_environment).stdout


def test_it_has_a_report(stored):
    report([stored], None)
    page = (stored / "report.html").read_text()
    assert all(text in page for text in ("Collapsed, from step 6", 'class="response"', "Prompts that dom", "(pinned)"))


def test_it_is_known_by_what_it_did_record(stored, tmp_path):
    """It has no checksums, no hash of all weights, no record of its reward's source and no `last_save.json`."""
    config, model = load_config([f"{stored}/config.yaml"]), ModelFolder(stored.parent / "model")
    assert ResumePoint.find(config, model).progress.step == 6
    require_last_save(RunFolder(stored))
    with pytest.raises(UserError, match="began from another model"):
        ResumePoint.find(config, ModelFolder(tiny.make_model(tmp_path / "other")))
    for change in ("task.math_rule=dapo", "data.template_args={a: 1}", f"task.reward={tmp_path}/other.py"):
        with pytest.raises(UserError, match=rf"accept_changes=\[{change.partition('=')[0]}\]"):
            ResumePoint.find(load_config([f"{stored}/config.yaml", change]), model)

    shutil.rmtree(stored / "checkpoints/step_000006")
    with pytest.raises(UserError, match="lost its checkpoint of step 6"):
        require_last_save(RunFolder(stored))
    (stored / "checkpoints/step_000006.partial").mkdir()  # as a kill during the save leaves it
    require_last_save(RunFolder(stored))


def test_a_password_that_it_recorded_is_not_shown(stored):
    path = stored / "checkpoints/step_000006/checkpoint.json"
    path.write_text(path.read_text().replace('"task.judge_url": null', '"task.judge_url": "http://me:hunter2@old"'))
    config = load_config([f"{stored}/config.yaml", "task.judge_url=http://me:hunter3@new"])
    (change,) = (c for c in ResumePoint.find(config, ModelFolder(stored.parent / "model")).changes if "judge" in c)
    assert "@old" in change and "hunter" not in change


def test_stored_adapters_and_replay_buffer_give_the_stored_metrics_again(extended, tmp_path):
    replay = {"run.fork": extended / "checkpoints/step_000003", "run.replay": extended, "run.dir": tmp_path / "replay"}
    rows = without_times(train(settings_of(extended) | replay))
    for ours, theirs in zip(rows[4:], without_times(read_jsonl(extended / "metrics.jsonl"))[4:], strict=True):
        names = [name for name in theirs if name.startswith(("actor/", "critic/", "replay"))]
        assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names], abs=1e-4, rel=1e-3)


def test_the_extended_run_resumes_with_a_base_that_has_moved(extended):
    before = read_jsonl(extended / "metrics.jsonl")
    rows = train(settings_of(extended) | {"run.steps": 6})
    assert rows[:6] == before and "reward/comparable_since" not in rows[6] and rows[6]["actor/kl"] > 0


def test_the_export_of_stored_adapters_is_the_model_that_sampled_the_next_batch(extended, tmp_path, cpu_environment):
    base = f"--base={extended.parent / 'model'}"
    command("convert", extended / "checkpoints/step_000003", tmp_path / "export", base, env=cpu_environment)
    assert_sampled_by(tmp_path / "export", extended / "rollouts/step_000004.jsonl")


def test_the_extended_runs_report_shows_its_values_and_its_best_checkpoint(extended):
    report([extended], None)
    assert all(text in (extended / "report.html").read_text() for text in ("Inside the critic", "step_000005"))
