"""A resume refuses another method, reward, task or model, and a run folder that has lost a checkpoint."""

import itertools
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.classifiers import make_classifier
from support.launching import refusal_of
from support.ranks import OVERLAYS, RankFailed, config_from, layout, train
from support.runs import SCHEDULE, STEPS
from transformers import AutoModelForCausalLM

from megatron_easyppo.cluster.parallel_map import on_threads
from megatron_easyppo.config import flatten
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.changes import find_changes
from megatron_easyppo.runs.fingerprints import take_fingerprints
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.runs.last_save import record_last_save, require_last_save
from megatron_easyppo.runs.resume import ResumePoint
from megatron_easyppo.runs.sources import read_sources
from megatron_easyppo.weights.convert import convert
from megatron_easyppo.weights.fingerprint import weights_fingerprint
from megatron_easyppo.weights.folder import ModelFolder


@pytest.fixture
def resumable(settings, unbroken):
    """A copy of a finished run. Its reward's file has moved, unchanged."""
    shutil.copytree(unbroken, settings["run.dir"])
    return settings | SCHEDULE | {"run.steps": STEPS + 1}


def find(settings):
    return ResumePoint.find(config_from(settings), ModelFolder(settings["model.path"]))


def manifest_of(settings):
    """Return the entries of a manifest that `find_changes` reads."""
    saved = flatten(config_from(settings))
    return {"config": saved, "sources": read_sources(saved)}


def other_experiment(manifest, settings):
    """Return the changed keys that make the run another experiment."""
    return [change.key for change in find_changes(manifest, config_from(settings)) if change.part]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("actor.loss", "sapo"),
        ("actor.averaging", "constant"),
        ("actor.filter_truncated", False),
        ("actor.kl_coef", 0.0),
        ("critic.filter_truncated", True),
        ("critic.noise_normalize", False),
        ("critic.value_clip", "null"),
        ("advantage.estimator", "vapo"),
        ("advantage.overlong_buffer_fraction", 0.2),
        ("rollout.dynamic_sampling", True),
        ("task.name", "math_python"),
        ("task.by_source", "{nq: search}"),
        ("task.reward", "null"),
        ("task.math_rule", "dapo"),
        ("task.truncated_reward", 0.0),
        ("task.max_turns", 2),
        ("data.apply_chat_template", False),
        ("data.template_args", "{enable_thinking: false}"),
    ],
)
def test_another_method_reward_or_task_needs_the_setting_that_the_refusal_gives_or_a_fork(resumable, key, value):
    changed = resumable | {key: value, "run.seed": 7, "run.accept_changes": "[run.seed]"}
    with pytest.raises(UserError, match=rf"{key} was .* another (method|reward|task)") as refusal:
        find(changed)
    accepted = re.search(r"'run.accept_changes=(.*)'", str(refusal.value))[1]
    assert accepted == f"[run.seed, {key}]"
    fork = {"run.fork": resumable["run.dir"], "run.dir": resumable["run.dir"].parent / "fork"}
    for way in ({"run.accept_changes": accepted}, fork):
        assert any(change.startswith(key) for change in find(changed | way).changes)


def test_tuning_is_only_reported(resumable):
    tuning = {"actor.lr": 0.5, "actor.kl_coef": 0.1, "actor.clip_high": 0.5, "rollout.max_response_tokens": 20}
    assert tuning.keys() <= {change.split()[0] for change in find(resumable | tuning).changes}


def test_the_shipped_methods_are_told_apart():
    manifests = {name: manifest_of({"overlay": name}) for name in OVERLAYS}
    pairs = itertools.combinations(OVERLAYS, 2)
    alike = [pair for pair in pairs if not other_experiment(manifests[pair[0]], {"overlay": pair[1]})]
    assert alike == [("dual_clip", "ppo")]  # PPO has the dual clip by default, so these differ only in their tuning


USER_FILES = {
    "code/main.py": (
        "import importlib, json, sys\nimport helper\nfrom package.inner import name\n"
        "sys.path.insert(0, str(Path(__file__).parents[1] / 'library'))\nimport far\n"
        "def own():\n    import lazy\n    importlib.import_module('by_name')\n"
    ),
    "code/helper.py": "import main, indirect",
    "code/package/__init__.py": "",
    "code/package/inner.py": "from . import sibling",
    **dict.fromkeys(["code/indirect.py", "code/lazy.py", "code/by_name.py", "code/package/sibling.py"], ""),
    "library/far.py": "",
}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize("key", ["task.reward", "task.name", "task.by_source", "actor.loss", "advantage.estimator"])
def test_code_may_move_but_no_file_that_it_imports_may_change(tmp_path, key):
    def naming(folder, function="own"):
        name = f"{tmp_path}/{folder}/code/main.py:{function}"
        return {key: f"{{gsm8k: '{name}'}}" if key == "task.by_source" else name}

    write_files(tmp_path / "first", USER_FILES | {"code/unused.py": ""})
    manifest = manifest_of(naming("first"))
    (tmp_path / "first/code/unused.py").write_text("edited = True")
    assert find_changes(manifest, config_from(naming("first"))) == []
    assert other_experiment(manifest, naming("first", "another")) == [key]
    for name, text in USER_FILES.items():
        write_files(tmp_path / "first", USER_FILES | {name: f"{text}\nedited = True"})
        (change,) = find_changes(manifest, config_from(naming("first")))
        assert change.part and change.description == f"the source of {key} has changed, in {tmp_path}/first/{name}"
    write_files(tmp_path / "moved", USER_FILES)
    assert other_experiment(manifest, naming("moved")) == []


def test_a_reward_in_a_package_is_followed_without_being_imported(tmp_path, monkeypatch):
    files = {"__init__.py": "raise SystemExit", "math.py": "from own_rewards.text import clean", "text.py": ""}
    write_files(tmp_path / "own_rewards", files)
    monkeypatch.syspath_prepend(tmp_path)
    manifest = manifest_of(settings := {"task.reward": "own_rewards.math:score"})
    assert other_experiment(manifest, settings) == []
    (tmp_path / "own_rewards/text.py").write_text("edited = True")
    assert other_experiment(manifest, settings) == ["task.reward"]


def test_a_folder_that_a_reward_puts_on_the_path_is_followed(tmp_path):
    main = "import sys\nROOT = Path(__file__).parents[2] / 'lib'\nsys.path.insert(0, str(ROOT))\nimport shared_rules"
    write_files(tmp_path, {"a/b/main.py": main, "lib/shared_rules.py": ""})
    manifest = manifest_of(settings := {"task.reward": tmp_path / "a/b/main.py"})
    (tmp_path / "lib/shared_rules.py").write_text("edited = True")
    assert other_experiment(manifest, settings) == ["task.reward"]


def test_a_server_may_move_but_not_take_the_place_of_local_files():
    first, second = ({"task.judge_url": f"http://{node}"} for node in ("node1", "node2"))
    assert other_experiment(manifest_of(first), second) == []
    assert other_experiment(manifest_of({}), second) == ["task.judge_url"]


def test_problems_may_move_but_not_change(resumable, model, tmp_path):
    def judging(name, answer):
        write_files(tmp_path / name, {"1/config.yaml": "", "1/testdata/1.ans": answer})
        config = config_from(resumable | {"task.name": "frontiercs", "task.problems_dir": tmp_path / name})
        return config, take_fingerprints(config, ModelFolder(model), on_threads)

    point = find(resumable)
    point.manifest["problems"] = judging("first", "7")[1]["problems"]
    assert point.review_fingerprints(*judging("moved", "7")) == []
    with pytest.raises(UserError, match=r"accept_changes=\[task.problems_dir\]"):
        point.review_fingerprints(*judging("first", "8"))


def edit_the_reward(job):
    Path(job.config.task.reward.rpartition(":")[0]).write_text(tiny.REWARD + "edited = True\n")


def test_a_reward_that_was_edited_under_a_job_is_refused_by_the_next(settings):
    train(settings | {"run.steps": 1, "eval.every": 0}, edit_the_reward)
    error = refusal_of(settings)
    assert "the source of task.reward has changed" in error and "'run.accept_changes=[task.reward]'" in error


def test_a_corpus_may_move_but_not_change(resumable, model, tmp_path):
    def searching(name, text):
        corpus = tiny.write_jsonl(tmp_path / name, [{"contents": text}])
        config = config_from(resumable | {"task.name": "search", "task.corpus": corpus})
        return config, take_fingerprints(config, ModelFolder(model), on_threads)

    point = find(resumable)
    point.manifest["corpus"] = searching("first.jsonl", "a passage")[1]["corpus"]
    assert point.review_fingerprints(*searching("moved.jsonl", "a passage")) == []
    with pytest.raises(UserError, match=r"accept_changes=\[task.corpus\]"):
        point.review_fingerprints(*searching("first.jsonl", "a massage"))


def test_other_weights_in_the_reward_models_folder_are_refused(resumable, model, tmp_path):
    def rewarded_by(seed):
        folder = make_classifier(tmp_path / "reward_model", seed=seed)
        config = config_from(resumable | {"task.reward": "null", "task.reward_model": folder})
        return config, take_fingerprints(config, ModelFolder(model), on_threads)

    point = find(resumable)
    point.manifest["reward_model"] = rewarded_by(seed=0)[1]["reward_model"]
    assert point.review_fingerprints(*rewarded_by(seed=0)) == []
    with pytest.raises(UserError, match=r"(?s)another reward.*accept_changes=\[task.reward_model\]"):
        point.review_fingerprints(*rewarded_by(seed=1))


def with_one_number_changed(model, name, folder):
    tensors = load_file(model / "model.safetensors")
    tensors[name].view(-1)[-1:].view(torch.int32).bitwise_xor_(1)
    save_file(tensors, shutil.copytree(model, folder, dirs_exist_ok=True) / "model.safetensors")
    return folder


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_the_fingerprint_follows_the_last_bit_of_every_tensor(tmp_path, family):
    model = tiny.make_model(tmp_path / "model", family, tied=False)
    names = list(load_file(model / "model.safetensors"))
    changed = [weights_fingerprint(ModelFolder(with_one_number_changed(model, n, tmp_path / "other"))) for n in names]
    assert len({weights_fingerprint(ModelFolder(model)), *changed}) == 1 + len(names)


def test_the_fingerprint_does_not_follow_the_format(tmp_path, settings):
    model = tiny.make_model(tmp_path / "model", dtype=torch.bfloat16)
    AutoModelForCausalLM.from_pretrained(model).float().save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    convert(ModelFolder(model), tmp_path / "converted")
    settings |= layout(tensor=2) | {"model.path": model, "model.dtype": "bfloat16", "run.steps": 2, "eval.every": 0}
    train(settings | {"run.save_every": 1})
    untrained, trained = map(RunFolder(settings["run.dir"]).checkpoint, (1, 2))
    convert(ModelFolder(trained), tmp_path / "export")

    def fingerprints(*folders):
        return {weights_fingerprint(ModelFolder(folder)) for folder in folders}

    recorded_by_two_ranks = ModelFolder(trained).manifest["base_weights"]
    assert fingerprints(model, tmp_path / "sharded", tmp_path / "converted", untrained) == {recorded_by_two_ranks}
    assert len(fingerprints(trained, tmp_path / "export") - {recorded_by_two_ranks}) == 1


def test_the_fingerprint_of_a_given_model_never_changes():
    model = ModelFolder(Path(__file__).parents[1] / "fixtures/format_1/model")
    assert weights_fingerprint(model) == "dd96883f5fa123fc783524765043f144"


def test_a_model_with_one_other_number_is_refused_before_any_rank_starts(resumable, model, tmp_path):
    resumable["model.path"] = with_one_number_changed(model, "model.layers.1.mlp.down_proj.weight", tmp_path / "other")
    assert "began from another model" in refusal_of(resumable)


@pytest.mark.parametrize(("lost", "offer"), [("checkpoints", "start again"), ("checkpoints/step_000005", "to step 4")])
@pytest.mark.parametrize("has_record", [True, False])
def test_a_lost_checkpoint_is_refused_until_the_user_gives_it_up(resumable, lost, offer, has_record):
    run = RunFolder(resumable["run.dir"])
    shutil.rmtree(run.path / lost)
    if not has_record:
        run.last_save.unlink()
    error = refusal_of(resumable)
    assert "lost its checkpoint of step 5" in error and offer in error
    subprocess.run(error.splitlines()[-1], shell=True, check=True)
    require_last_save(run)


def fail_to_save(job):
    job.checkpoints.save = None


def test_a_job_that_ended_just_before_its_first_save_may_start_again(settings):
    with pytest.raises(RankFailed, match="not callable"):
        train(settings | {"run.save_every": 1, "eval.every": 0}, fail_to_save)
    run = RunFolder(settings["run.dir"])
    require_last_save(run)
    record_last_save(run, 1)
    with pytest.raises(UserError, match="has metrics up to step 1"):
        require_last_save(run)
