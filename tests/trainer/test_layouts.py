"""Layouts and critics that cannot work are refused before any process starts, with one that would."""

import re
import shutil

import pytest
import torch
from support import reference, tiny
from support.ranks import check_model, config_from, layout, train
from support.runs import assert_same_run
from support.tiny import read_jsonl

from megatron_easyppo.config import dump_config, load_config
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.checkpoints import find_model
from megatron_easyppo.runs.resume import ResumePoint
from megatron_easyppo.weights.convert import convert


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (layout(tensor=3), "use one of [1, 2, 4, 8]"),
        (layout(pipeline=4), "only 2 layers: use parallel.pipeline=2 parallel.virtual_pipeline=1"),
        (layout(pipeline=2, virtual_pipeline=2), "use parallel.pipeline=2 parallel.virtual_pipeline=1"),
        (layout(virtual_pipeline=2), "parallel.virtual_pipeline needs a pipeline"),
        (layout(data=2, expert=2), "be 1 for a model without experts"),
        ({"rollout.tensor_parallel": 3}, "rollout.tensor_parallel is 3"),
        ({"critic.parallel.tensor": 3}, "critic.parallel.tensor is 3"),
        ({"critic.parallel.tensor": 0}, "critic.parallel.tensor = 0"),
        ({"critic.parallel.tenser": 2}, "did you mean critic.parallel.tensor?"),
        ({"critic.parallel": 2}, "critic.parallel = 2"),
        (layout(data=3) | {"critic.parallel.tensor": 2}, "a multiple of 2: use parallel.data=4"),
        (layout(data=2) | {"critic.parallel.data": 4}, "set critic.parallel.data=null"),
        ({"model.fp8": "delayed", "critic.parallel.tensor": 2}, "or model.fp8=tensorwise"),
    ],
    ids=str,
)
def test_a_dense_models_limits(model, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        check_model(model, settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (layout(tensor=4), "linear_num_key_heads (2)"),
        (layout(tensor=2, context=2), "parallel.context is 2, but must divide the 1 key heads"),
        (layout(data=3, expert=3), "use one of [1, 2, 4]"),
        (layout(tensor=2, expert=4), "a multiple of 4: use parallel.data=2"),
    ],
    ids=str,
)
def test_the_limits_of_experts_and_gated_delta_net(hybrid, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        check_model(hybrid, settings)


def test_the_critics_layout_merges_key_by_key_and_survives_the_saved_config(tmp_path):
    (tmp_path / "a.yaml").write_text("critic: {parallel: {tensor: 2, pipeline: 2}}")
    words = [str(tmp_path / "a.yaml"), "model.path=m", "data.train=d"]
    config = load_config([*words, "critic.parallel.pipeline=4"])
    assert (config.critic.parallel.tensor, config.critic.parallel.pipeline) == (2, 4)
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert load_config([str(tmp_path / "saved.yaml")]) == config
    assert load_config([*words, "critic.parallel=null"]).critic.parallel is None


def test_a_critic_must_read_the_actors_tokens_to_their_end(tmp_path, model, hybrid):
    other = tiny.make_model(tmp_path / "other")
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.model = type(tokenizer.backend_tokenizer.model)({"a": 0}, [])
    tokenizer.save_pretrained(other)
    with pytest.raises(UserError, match="has another tokenizer"):
        check_model(model, {"critic.path": other})
    with pytest.raises(UserError, match="max_position_embeddings of 64"):
        check_model(model, {"critic.path": tiny.make_model(tmp_path / "short", max_position_embeddings=64)})
    with pytest.raises(UserError, match="so the critic has the actor's layout"):
        check_model(model, layout(tensor=4) | {"critic.path": hybrid})


def test_a_separate_critic_lives_on_in_checkpoints_exports_and_later_runs(tmp_path, settings, model, monkeypatch):
    smaller = tiny.make_model(tmp_path / "smaller", "qwen3_5", hidden_size=32)
    settings |= layout(pipeline=2) | {"critic.path": smaller, "critic.parallel.tensor": 2}
    run = settings["run.dir"]
    train(settings | {"run.dir": tmp_path / "unbroken"})
    train(settings | {"run.steps": 2})
    shutil.rmtree(smaller)
    train(settings)
    monkeypatch.chdir(tmp_path)
    relative = config_from(settings | {"critic.path": "smaller"})
    assert not [c for c in ResumePoint.find(relative, find_model(str(model))).changes if "path" in c]
    assert_same_run(run, tmp_path / "unbroken")

    convert(find_model(str(run), critic=True), export := tmp_path / "export")
    critic = reference.load_exported_critic(export)
    for source in (run, export):
        later = settings | layout() | {"run.dir": tmp_path / f"from_{source.name}", "critic.path": source}
        _, first = train(later | {"run.steps": 1, "critic.parallel.tensor": 1, "critic.mini_batches": 1})
        responses = reference.saved_responses(read_jsonl(later["run.dir"] / "rollouts/step_000001.jsonl"), 4)
        with torch.no_grad():
            errors = torch.cat([reference.values_of(critic, response) - response.reward for response in responses])
        returns = torch.cat([torch.full((response.actions,), response.reward) for response in responses])
        assert first["critic/explained_variance"] == pytest.approx(float(1 - errors.var() / returns.var()), rel=1e-3)


def test_a_resume_does_not_pretend_to_take_another_critic(settings, unbroken, model):
    with pytest.raises(UserError, match="would go on with its saved critic"):
        ResumePoint.find(config_from(settings | {"critic.path": model, "run.dir": unbroken}), find_model(str(model)))
