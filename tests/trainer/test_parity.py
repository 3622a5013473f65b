"""The same batch in any layout gives the outputs, losses and gradients of a plain one-process model."""

import json
import random
from dataclasses import replace
from importlib.util import find_spec
from itertools import product

import pytest
import torch
from support import reference, tiny
from support.batches import make_response, to_batch, uneven_responses
from support.parity import (
    LAYOUTS,
    MODELS,
    MOONLIGHT,
    SOME_LAYERS_SLIDE,
    assert_bfloat16_is_close,
    assert_parity,
    run_steps,
)
from support.ranks import build_models, config_from, layout, on_ranks, rank_count


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: tiny.make_model(tmp_path_factory.mktemp(name), **options) for name, options in MODELS.items()}


def families_with_in_ci(*names):
    return [pytest.param(name, marks=[] if name in names else pytest.mark.slow) for name in MODELS]


def family_in_layout(family, parallel):
    """CI takes Qwen3 through every layout, every family through tp2-pp2, and every mixer through cp2."""
    mixers = ("qwen2", "mistral", "qwen3_5", "deepseek_v3")
    always = family == "qwen3" or parallel == "tp2-pp2" or (parallel == "cp2" and family in mixers)
    return pytest.param(family, parallel, marks=[] if always else pytest.mark.slow)


@pytest.mark.parametrize(("family", "parallel"), [family_in_layout(*case) for case in product(MODELS, LAYOUTS)])
def test_every_family_matches_transformers_in_every_layout(models, family, parallel):
    assert_parity(models[family], LAYOUTS[parallel] | {"model.micro_batch_tokens": 24})


@pytest.mark.parametrize("budget", [1, 150, 4096])
@pytest.mark.parametrize("parallel", ["one", "dp2", "tp2-pp2"])
def test_the_micro_batch_budget_changes_nothing(models, parallel, budget):
    whole_batches = {"actor.mini_batches": 1, "critic.mini_batches": 1}
    assert_parity(models["qwen3"], LAYOUTS[parallel] | whole_batches | {"model.micro_batch_tokens": budget})


def test_tied_embeddings_stay_tied_across_sharded_optimizers(models):
    assert_parity(models["qwen3"], layout(pipeline=2, data=2))


def test_tied_embeddings_skip_the_middle_stage(tmp_path):
    assert_parity(tiny.make_model(tmp_path, num_hidden_layers=3), layout(pipeline=3))


def test_pipeline_stages_may_be_uneven(tmp_path):
    types = ["linear_attention", "linear_attention", "full_attention"]
    folder = tiny.make_model(tmp_path, "qwen3_5", False, num_hidden_layers=3, layer_types=types)
    assert_parity(folder, layout(pipeline=2))


@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        ("qwen3_moe", layout(data=2, expert=2)),
        ("qwen3_moe", layout(context=2, pipeline=2, expert=2)),
        ("qwen3_5_moe", layout(tensor=2, data=2, expert=2)),
        ("qwen3_5_moe", layout(tensor=2, data=2, expert=4)),
        ("glm4_moe", layout(context=2, pipeline=2, expert=2)),  # whose first stage has no experts
        ("deepseek_v3", layout(tensor=2, data=2, expert=4)),
    ],
    ids=str,
)
def test_experts_may_be_spread_over_any_of_a_stages_ranks(models, family, parallel):
    assert_parity(models[family], parallel | {"model.micro_batch_tokens": 24})


def test_a_router_need_not_normalise_its_choices(tmp_path):
    assert_parity(tiny.make_model(tmp_path, "qwen3_moe", norm_topk_prob=False), {})


def test_a_router_may_choose_within_the_best_groups(tmp_path):
    groups = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4}
    assert_parity(tiny.make_model(tmp_path, "glm4_moe", **groups), {}, [uneven_responses()])


def test_latent_attention_may_project_its_queries_directly(tmp_path):
    assert_parity(tiny.make_model(tmp_path, **MOONLIGHT), layout(tensor=2), [uneven_responses()])


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3_moe"])
def test_a_qwen_config_may_ask_for_a_window(tmp_path, family):
    """The dense models have it from their second layer on, and the mixture in all layers."""
    assert_parity(tiny.make_model(tmp_path, family, **SOME_LAYERS_SLIDE), {}, [uneven_responses()])


@pytest.mark.parametrize("family", families_with_in_ci("qwen3", "qwen3_5_moe"))
def test_virtual_pipeline_stages_change_nothing(tmp_path, family):
    """Five layers in four stages, and mini-batches that do not fill the pipeline."""
    types = {"layer_types": (["linear_attention", "full_attention"] * 3)[:5]} if "qwen3_5" in family else {}
    folder = tiny.make_model(tmp_path, num_hidden_layers=5, **MODELS[family], **types)
    settings = layout(pipeline=2, virtual_pipeline=2) | {"model.micro_batch_tokens": 24}
    assert_parity(folder, settings, [uneven_responses()])


@pytest.mark.parametrize("family", families_with_in_ci("qwen2", "qwen3_5"))
def test_ranks_may_outnumber_the_key_value_heads(tmp_path, family):
    if family == "deepseek_v3":
        pytest.skip("latent attention has as many key-value heads as query heads")
    folder = tiny.make_model(tmp_path, num_key_value_heads=1, **MODELS[family])
    assert_parity(folder, layout(tensor=2), [uneven_responses()])


@pytest.mark.parametrize(
    "parallel", [layout(context=4), layout(tensor=2, context=2), layout(data=2, context=2)], ids=str
)
def test_each_length_ends_on_the_right_context_rank(models, parallel):
    """The gradients hold the rewards' places and the whitened advantages."""
    rng = random.Random(0)
    responses = [make_response(rng, length % 3, rng.random(), False, [1, length]) for length in range(1, 18)]
    assert_parity(models["qwen3"], parallel | {"model.micro_batch_tokens": 64}, [responses])


def values_as_each_token_changes(world, folder, config):
    _, critic = build_models(world, folder, config)
    batch = to_batch([make_response(random.Random(0), 0, 0.0, False, [1, 17])])
    changed = [replace(batch, tokens=batch.tokens + (torch.arange(18) == t)) for t in range(1, 18)]
    return critic.predict_values(batch)[0], [critic.predict_values(other)[0] for other in changed]


@pytest.mark.parametrize("context", [1, 2, 4])
def test_a_value_never_sees_its_own_action(models, context):
    config = config_from(layout(context=context))
    values, others = on_ranks(context, values_as_each_token_changes, models["qwen3"], config)
    for action, changed in enumerate(others):
        assert torch.equal(changed != values, torch.arange(17) > action)


@pytest.mark.parametrize(
    ("actor", "critic"),
    [(layout(pipeline=2), "{tensor: 2}"), (layout(tensor=2, data=2), "{pipeline: 2, context: 2, expert: 2}")],
    ids=str,
)
def test_the_critic_may_be_a_smaller_model_in_another_layout(models, tmp_path, actor, critic):
    smaller = tiny.make_model(tmp_path, "qwen3_moe", hidden_size=32, seed=1)
    assert_parity(models["qwen3"], actor | {"critic.parallel": critic, "critic.path": smaller})


def test_offloading_the_optimizer_and_activations_changes_nothing(models):
    offloading = {"model.offload_optimizer": True, "model.offload_activations": True}
    assert_parity(models["qwen3_5_moe"], layout(data=2, pipeline=2, expert=2) | offloading)


def test_a_rank_may_hold_nothing_but_padding_of_the_vocabulary(models):
    assert_parity(models["llama"], layout(tensor=4))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_recomputing_activations_changes_nothing(models, family):
    """In one pack, so any state that one sequence left to the next would show."""
    assert_parity(models[family], LAYOUTS["tp2-pp2"] | {"model.recompute_activations": True})


def test_the_padding_for_fp8_changes_nothing(models):
    """Without the launcher's check, the plain layers get the recipe's micro-batches and ignore the rest of it."""
    padding = {"model.fp8": "blockwise", "model.micro_batch_tokens": 24, "actor.importance_cap": "null"}
    assert_parity(models["qwen3"], LAYOUTS["tp2-pp2"] | padding)


def test_a_rank_with_nothing_to_train_on_takes_part(models):
    responses = [replace(response, truncated=index != 3) for index, response in enumerate(uneven_responses())]
    assert_parity(models["qwen3"], layout(tensor=2, data=2), [responses])


@pytest.mark.parametrize(
    "switches",
    [
        {"actor.filter_truncated": False},
        {"critic.filter_truncated": True},
        {"critic.noise_normalize": False},
        {"critic.value_clip": "null", "actor.dual_clip": "null", "critic.std_floor": 0.01},
    ],
    ids=str,
)
def test_each_fix_has_its_own_switch(models, switches):
    assert_parity(models["qwen3"], switches)


def test_the_optimizer_follows_each_models_settings(models):
    actor = {"actor.adam_beta1": 0.5, "actor.adam_beta2": 0.9, "actor.weight_decay": 0.3, "actor.max_grad_norm": 8}
    critic = {"critic.lr": 2e-4, "critic.adam_beta1": 0.7, "critic.weight_decay": 0, "critic.max_grad_norm": 0.01}
    assert_parity(models["qwen3"], actor | critic)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_rope_in_the_older_config_spelling(tmp_path, family):
    folder = tiny.make_model(tmp_path, **MODELS[family])
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    rope["type"] = rope.pop("rope_type")
    (folder / "config.json").write_text(
        json.dumps(config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope})
    )
    assert reference.load_policy(folder).config.rope_parameters.items() >= MODELS[family]["rope_parameters"].items()
    assert_parity(folder, {}, [uneven_responses()])


def first_outputs(folder, settings):
    config = config_from(settings)
    return on_ranks(rank_count(config), run_steps, folder, config, [uneven_responses()])[0][0]


def test_temperature_moves_logprobs_but_not_values(models):
    cold, warm = (first_outputs(models["qwen3"], {"rollout.temperature": t}) for t in (0.5, 1.0))
    assert torch.equal(cold["values"], warm["values"])
    assert (cold["logprobs"] - warm["logprobs"]).abs().mean() > 0.1


def test_a_head_of_zero_deviation_predicts_exactly_zero(models):
    assert not first_outputs(models["qwen3"], layout(tensor=2) | {"critic.head_init_std": 0})["values"].any()


@pytest.mark.parametrize("parallel", ["dp2", "tp2-pp2"])
def test_bfloat16_is_close_to_float32(models, parallel):
    assert_bfloat16_is_close(models["qwen3"], LAYOUTS[parallel])


@pytest.mark.parametrize(
    "parallel",
    [
        pytest.param(name, marks=pytest.mark.gpu(count=rank_count(config_from(sizes))))
        for name, sizes in LAYOUTS.items()
    ],
)
def test_gpus_match_transformers(models, parallel):
    assert_parity(models["qwen3"], LAYOUTS[parallel], tolerance=1e-3, gpus=True)
    assert_bfloat16_is_close(models["qwen3"], LAYOUTS[parallel], gpus=True)


@pytest.mark.gpu
def test_flash_linear_attention_keeps_packed_sequences_apart(tmp_path):
    pytest.importorskip("fla")
    folder = tiny.make_model(tmp_path, "qwen3_5", linear_key_head_dim=64, linear_value_head_dim=64)
    assert_bfloat16_is_close(folder, {}, gpus=True)


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize(
    "settings",
    [layout(data=2, expert=2), layout(context=2), {"model.offload_optimizer": True, "model.offload_activations": True}],
    ids=str,
)
def test_experts_contexts_and_offloading_on_gpus(tmp_path, settings):
    """Every token takes both experts, so that rounding cannot change its route."""
    folder = tiny.make_model(tmp_path, "qwen3_moe", num_experts=2)
    assert_parity(folder, settings, tolerance=1e-3, gpus=True)
    fused = {"model.transformer_engine": bool(find_spec("transformer_engine"))}  # with its grouped GEMM
    assert_bfloat16_is_close(folder, settings | fused, gpus=True)


@pytest.mark.parametrize("family", ["mistral", "glm4_moe", "deepseek_v3"])
@pytest.mark.parametrize(
    "context", [pytest.param(1, marks=pytest.mark.gpu), pytest.param(2, marks=pytest.mark.gpu(count=2))]
)
def test_windows_and_latent_attention_on_gpus(tmp_path, family, context):
    """As above, every token takes both experts."""
    experts = {} if family == "mistral" else {"n_routed_experts": 2, "n_group": 1}
    folder = tiny.make_model(tmp_path, **MODELS[family], **experts)
    assert_parity(folder, layout(context=context), tolerance=1e-3, gpus=True)
    for fused in {False, bool(find_spec("transformer_engine"))}:
        assert_bfloat16_is_close(folder, layout(context=context) | {"model.transformer_engine": fused}, gpus=True)
