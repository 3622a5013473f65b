"""Runs in which only a part of a model trains: their checkpoints, and all that starts from those."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import reference, tiny
from support.ranks import RankFailed, check_model, cli, layout, train
from support.runs import SCHEDULE, assert_same_run, without_times
from support.tiny import overrides
from support.updates import save_updates
from support.whole_runs import assert_trained_as_the_reference_does

from megatron_easyppo.commands.convert import convert_adapter, convert_model
from megatron_easyppo.errors import UserError
from megatron_easyppo.weights.folder import ModelFolder
from megatron_easyppo.weights.lora import Adapter
from megatron_easyppo.weights.table import Row
from megatron_easyppo.weights.tensor_index import read_index

SAVINGS = {"actor.lora_rank": 8, "actor.lora_alpha": 16, "critic.own_layers": 1, "critic.freeze": "attention"}
TOKENS = torch.arange(40)[None]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model):
    """The settings and the metrics of a run that has saved every step."""
    settings = tiny.run_settings(tmp_path_factory.mktemp("finished"), model) | SAVINGS | SCHEDULE
    settings |= {"run.save_every": 1, "run.keep_last": 5, "critic.probe_every": 2}
    return settings, train(settings)


def export(source, destination, critic=False, base=None):
    convert_model(str(source), destination, critic, None, False, base and str(base))
    return load_file(destination / "model.safetensors")


def test_a_checkpoint_holds_only_what_trains_and_names_its_base(finished, model):
    checkpoint = finished[0]["run.dir"] / "checkpoints/step_000005"
    actor, critic = (
        {key for key in read_index(checkpoint / name / ".metadata") if "optimizer" not in key and "common" not in key}
        for name in ("actor", "critic")
    )
    assert len(actor) == 16 and all(key.endswith((".lora_a", ".lora_b")) for key in actor)
    assert critic == {
        "decoder.layers.2.self_attention.linear_qkv.layer_norm_weight",
        *(
            f"decoder.layers.3.mlp.{name}"
            for name in ("linear_fc1.layer_norm_weight", "linear_fc1.weight", "linear_fc2.weight")
        ),
        *("decoder.final_norm.weight", "output_layer.weight", "output_layer.bias"),
    }
    bases = json.loads((checkpoint / "checkpoint.json").read_text())["bases"]
    assert bases["actor"]["path"] == bases["critic"]["path"] == str(model)


def test_an_exported_critic_has_the_frozen_weights_of_its_base(finished, model, tmp_path):
    exported, base = (
        export(finished[0]["run.dir"], tmp_path / "critic", critic=True),
        load_file(model / "model.safetensors"),
    )
    changed = {name for name in base if not torch.equal(base[name], exported[name])}
    assert changed == {name for name in base if name == "model.norm.weight" or (".1." in name and "attn" not in name)}


@pytest.mark.parametrize(("parallel", "tolerance"), [({}, 0), (layout(tensor=2, pipeline=2), 1e-4)], ids=str)
def test_a_fork_in_any_layout_repeats_its_parent(finished, tmp_path, parallel, tolerance):
    settings, rows = finished
    fork = {"run.dir": tmp_path / "fork", "run.fork": settings["run.dir"] / "checkpoints/step_000003"}
    forked = train(settings | fork | parallel)
    assert without_times(forked) == [pytest.approx(row, abs=tolerance, rel=tolerance) for row in without_times(rows)]


@pytest.mark.parametrize("change", [{"actor.lora_rank": 0}, {"actor.lora_alpha": 8}, {"critic.own_layers": 2}], ids=str)
def test_a_fork_cannot_change_which_weights_train(finished, tmp_path, change):
    settings, (key,) = finished[0], change
    fork = {"run.dir": tmp_path / "fork", "run.fork": settings["run.dir"], "run.accept_changes": f"[{key}]"}
    with pytest.raises(RankFailed, match=f"trains other weights .*: {key} was .* convert"):
        train(settings | fork | change)


def test_a_new_run_and_an_evaluation_start_from_the_merged_weights(finished, tmp_path, cpu_environment):
    settings, rows = finished
    checkpoint, name = settings["run.dir"] / "checkpoints/step_000004", "eval/heldout/reward"
    whole = tiny.run_settings(tmp_path, checkpoint) | {"critic.path": checkpoint, "run.steps": 1}
    export(checkpoint, tmp_path / "export")
    from_export = whole | {"model.path": tmp_path / "export", "run.dir": tmp_path / "from_export"}
    assert without_times(train(whole)) == without_times(train(from_export))
    scoring = {"model.path": checkpoint, "run.dir": tmp_path / "scored", "replay_buffer.steps": 2}
    cli("eval", *overrides(settings | scoring), env=cpu_environment)
    scores = json.loads((tmp_path / "scored/eval.json").read_text())["scores"]["heldout"]
    assert scores["avg@2"]["mean"] == pytest.approx(rows[4][name])


def test_a_base_that_has_moved_or_changed_is_named_and_can_be_given(settings, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    train(settings | SAVINGS | {"model.path": base, "run.steps": 2})
    run, expected = settings["run.dir"], export(settings["run.dir"], tmp_path / "before")
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=f"no longer at {base}.*--base"):
        export(run, tmp_path / "after")
    convert_adapter(str(run), tmp_path / "adapter")
    tiny.make_model(base, seed=1)
    with pytest.raises(UserError, match="does not hold the frozen weights"):
        export(run, tmp_path / "after")
    torch.testing.assert_close(export(run, tmp_path / "after", base=moved), expected, atol=0, rtol=0)
    train(settings | SAVINGS | {"model.path": moved})
    assert ModelFolder(run / "checkpoints/step_000003").base.path == str(moved)


def test_a_critic_with_adapters_over_a_model_of_its_own_resumes_only_over_that_model(settings, tmp_path):
    settings |= {"critic.path": tiny.make_model(tmp_path / "critic", "llama", seed=1), "critic.lora_rank": 4}
    settings |= {"critic.own_layers": 1}
    unbroken = settings | {"run.dir": tmp_path / "unbroken"}
    assert_trained_as_the_reference_does(unbroken, train(unbroken, save_updates)[1:])
    train(settings | {"run.steps": 1})
    train(settings)
    assert_same_run(settings["run.dir"], unbroken["run.dir"])
    (tmp_path / "critic").rename(tmp_path / "moved")
    train(settings | {"run.steps": 4, "critic.path": tmp_path / "moved"})
    tiny.make_model(tmp_path / "critic", "llama", seed=2)
    with pytest.raises(RankFailed, match="trained over other frozen weights"):
        train(settings | {"run.steps": 5})


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "qwen3_5_moe"])
@torch.no_grad()
def test_the_merged_export_and_the_adapter_in_peft_are_the_trained_policy(tmp_path, family):
    import peft

    base = tiny.make_model(tmp_path / "model", family)
    settings = tiny.run_settings(tmp_path, base) | {"overlay": "grpo", "actor.lora_rank": 8, "actor.lr": 2e-3}
    del settings["critic.only_steps"]
    train(settings | {"run.save_every": 1, "run.keep_last": 3})
    checkpoint = settings["run.dir"] / "checkpoints/step_000002"
    convert_model(str(checkpoint), tmp_path / "merged", False, None, False)
    convert_adapter(str(checkpoint), tmp_path / "adapter")
    sampled = reference.saved_responses(tiny.read_jsonl(settings["run.dir"] / "rollouts/step_000003.jsonl"), 4)

    def gap(policy):
        found = torch.cat([reference.logprobs_and_entropy(policy, r, tiny.TOKENS)[0] for r in sampled])
        return (found - torch.tensor([logprob for r in sampled for logprob in r.sampler_logprobs])).abs().max()

    assert gap(reference.load_policy(base)) > 0.1
    assert gap(reference.load_policy(tmp_path / "merged")) < 1e-4
    assert gap(peft.PeftModel.from_pretrained(reference.load_policy(base), tmp_path / "adapter")) < 1e-4


def test_a_merge_in_bfloat16_keeps_an_update_that_rounding_to_the_nearest_would_lose():
    generator = torch.Generator().manual_seed(0)
    weight = (
        (1 + torch.rand(512, 512, generator=generator)) * torch.randn(512, 512, generator=generator).sign()
    ).bfloat16()
    adapter = Adapter(Row("linear_fc2.weight", {"down_proj.weight": (512, 512)}), ("down_proj.weight",), 1, 2**-12)
    a, b = (torch.randn(shape, generator=generator).sign() for shape in adapter.shapes)
    update = adapter.scale * b @ a  # a thirty-second of the gap between two of these weights
    assert ((weight + update).bfloat16() != weight).float().mean() < 0.01
    merged = adapter.merge(weight, a, b, torch.bfloat16)
    kept = ((merged.float() - weight.float()) * update).sum() / update.square().sum()
    assert kept == pytest.approx(1, abs=0.05) and (merged.float() - weight.float()).abs().max() <= 2**-6
    assert torch.equal(adapter.merge(weight, a, b, torch.bfloat16), merged)
    assert torch.equal(adapter.merge(weight, a, 0 * b, torch.bfloat16), weight)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("qwen3", {"critic.own_layers": 3}, "has only 2 layers"),
        ("qwen3", {"actor.lora_rank": 4, "actor.lora_target_modules": "linear_qkv"}, "list of these: q_proj, k_proj"),
        ("qwen3", {"critic.lora_rank": 4, "critic.own_layers": 0}, "leave none of critic.lora_target_modules"),
        ("qwen3_moe", {"actor.lora_rank": 4, "actor.lora_target_modules": "up_proj"}, "only as a whole"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused(tmp_path, family, change, message):
    with pytest.raises(UserError, match=message):
        check_model(tiny.make_model(tmp_path, family), change)


def test_frozen_weights_are_not_left_in_a_checkpoint_that_another_run_may_delete(unbroken, model):
    with pytest.raises(UserError, match=r"may delete.* FOLDER --critic`, and set critic.path"):
        check_model(model, {"critic.path": unbroken, "critic.own_layers": 1})
    with pytest.raises(UserError, match=r"may delete.* FOLDER`, and set model.path"):
        check_model(unbroken / "checkpoints/step_000002", {"actor.lora_rank": 4})


def test_a_whole_checkpoint_has_no_adapter_to_export(unbroken, tmp_path):
    assert "has no adapter" in cli("convert", "--adapter", unbroken, tmp_path / "out", status=2).stderr
