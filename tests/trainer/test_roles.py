"""Roles that train only a part of their weights match transformers and peft in every layout, and share the rest."""

import random
from collections import Counter
from importlib.util import find_spec

import pytest
import torch
from support import tiny
from support.batches import make_response, to_batch, uneven_responses
from support.parity import ALGORITHM, LAYOUTS, MODELS, assert_bfloat16_is_close, assert_matches_reference, run_steps
from support.ranks import build_models, config_from, layout, on_ranks, prepare_step, rank_count

TRUNK = {"critic.own_layers": 1}
# The learning rates are high enough that B soon gives A a gradient far above the tolerance.
LORA_ACTOR = {"actor.lora_rank": 4, "actor.lora_alpha": 12, "actor.lr": 4e-3}
LORA_CRITIC = {"critic.lora_rank": 2, "critic.lora_alpha": 8, "critic.lr": 4e-3}
LORA = LORA_ACTOR | LORA_CRITIC
RECOMPUTING = {"model.recompute_activations": True}
MORE_LAYOUTS = {
    "tp2-cp2": layout(tensor=2, context=2),
    "dp2-pp2": layout(data=2, pipeline=2),
    "virtual": layout(pipeline=2, virtual_pipeline=2),
    "ep2": layout(data=2, expert=2),
    "tp2-ep4": layout(tensor=2, data=2, expert=4),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Of four layers, so that the trunk may end inside a pipeline stage, at its end or on an earlier one."""
    types = {"layer_types": ["linear_attention", "full_attention"] * 2}
    return {
        name: tiny.make_model(
            tmp_path_factory.mktemp(name), num_hidden_layers=4, **options, **(types if "qwen3_5" in name else {})
        )
        for name, options in MODELS.items()
    }


def assert_parity(folder, settings):
    config = config_from(ALGORITHM | {"model.micro_batch_tokens": 48} | settings)
    batches = [uneven_responses(0), uneven_responses(1)]
    result = on_ranks(rank_count(config), run_steps, folder, config, batches)
    assert_matches_reference(result, folder, config, batches)
    for name in (name for name, update in config.updates.items() if update.lora_rank):
        gradients = [pair for update in result[2][name] for pair in update.gradient.items()]
        assert max(tensor.abs().max() for key, tensor in gradients if "lora_A" in key) > 2e-3


def cases(*in_ci):
    """Every family in every layout that it allows. All but those `in_ci` are slow."""
    return [
        pytest.param(family, parallel, id=f"{family}-{name}", marks=[] if (family, name) in in_ci else pytest.mark.slow)
        for family in MODELS
        for name, parallel in (LAYOUTS | MORE_LAYOUTS).items()
        if "moe" in family or family == "deepseek_v3" or "parallel.expert" not in parallel
        if (family, name) in in_ci or family in ("qwen2", "qwen3_5", "qwen3_5_moe", "glm4_moe", "deepseek_v3")
        if not ("qwen3_5" in family and name == "tp2-cp2")  # their two key heads do not divide so far
    ]


@pytest.mark.parametrize(
    ("family", "parallel"),
    cases(
        ("qwen3", "one"),
        ("llama", "dp2-pp2"),
        ("qwen2", "tp2-cp2"),
        ("qwen3", "virtual"),
        ("qwen3_5_moe", "ep2"),
        ("glm4_moe", "one"),
        ("deepseek_v3", "pp2"),
    ),
)
def test_a_critic_over_a_shared_trunk_matches_transformers(models, family, parallel):
    assert_parity(models[family], parallel | TRUNK)


@pytest.mark.parametrize(
    ("family", "parallel"),
    cases(
        ("qwen2", "tp2-pp2"),
        ("qwen3_5", "cp2"),
        ("qwen3_moe", "one"),
        ("qwen3_5_moe", "tp2-ep4"),
        ("glm4_moe", "one"),
        ("deepseek_v3", "tp2"),
    ),
)
def test_lora_matches_peft(models, family, parallel):
    assert_parity(models[family], parallel | LORA)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"critic.own_layers": 0, "actor.kl_coef": 0, "model.offload": True}),
        ("qwen3", {"critic.own_layers": 4, "critic.epochs": 2}),
        ("qwen3", {"critic.own_layers": 3, "actor.kl_in_reward": True} | layout(pipeline=2) | RECOMPUTING),
        ("qwen3", {"critic.own_layers": 2, "critic.parallel.tensor": 2} | layout(pipeline=2)),
        *(
            pytest.param("qwen3", TRUNK | {"critic.loss": loss, "critic.value_clip": "null"}, marks=pytest.mark.slow)
            for loss in ("one_hot", "two_hot", "bernoulli")
        ),
        ("qwen3", TRUNK | {"critic.loss": "hl_gauss", "critic.value_clip": "null", "model.micro_batch_tokens": 4096}),
        ("qwen3_5", {"critic.freeze": "attention"} | layout(tensor=2)),
        ("qwen3", LORA | {"critic.own_layers": 2, "critic.freeze": "attention", "model.offload": True} | RECOMPUTING),
        ("llama", LORA_ACTOR | {"actor.lora_target_modules": "[q_proj,v_proj,up_proj]"} | layout(tensor=2, data=2)),
    ],
    ids=str,
)
def test_the_savings_combine(models, family, settings):
    assert_parity(models[family], settings)


def test_an_adapter_is_right_where_ranks_outnumber_the_key_value_heads(tmp_path):
    assert_parity(tiny.make_model(tmp_path, "qwen3_5", num_key_value_heads=1), LORA | layout(tensor=2))


def test_adapters_and_a_shared_trunk_are_close_in_bfloat16(models):
    assert_bfloat16_is_close(models["qwen3"], LORA_ACTOR | {"actor.lr": 5e-4} | TRUNK | {"model.offload": True})


def first_adapters(world, folder, config):
    return {
        name: updates[0].adapters for name, updates in run_steps(world, folder, config, [uneven_responses()])[2].items()
    }


def test_an_adapters_first_values_follow_from_the_seed_and_not_from_the_layout(models):
    configs = [config_from(LORA | more) for more in ({}, layout(tensor=2, pipeline=2, expert=2), {"run.seed": 1})]
    alone, spread, reseeded = (on_ranks(rank_count(c), first_adapters, models["qwen3_5_moe"], c) for c in configs)
    torch.testing.assert_close(spread, alone, atol=0, rtol=0)
    for name, tensor in alone["actor"].items():
        if "lora_B" in name:
            assert not tensor.any()
        else:  # uniform, within the bound that peft uses
            assert 0.9 < tensor.abs().max() * tensor.shape[1] ** 0.5 <= 1
            assert not torch.equal(tensor, reseeded["actor"][name])


def frozen_bytes(world, folder, config):
    actor, critic = build_models(world, folder, config)
    roles = filter(None, [actor.network, actor.reference, critic.network])
    frozen = [tensor for role in roles for tensor in role.modules[0].parameters() if not tensor.requires_grad]
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in frozen}.values())


@pytest.mark.parametrize("settings", [LORA, TRUNK, {"critic.freeze": "attention"}], ids=str)
def test_frozen_weights_exist_once(models, settings):
    reference_alone, shared = (on_ranks(1, frozen_bytes, models["qwen3"], config_from(s)) for s in ({}, settings))
    assert shared == reference_alone > 0


def tokens_through_each_layer(world, folder, config):
    from megatron_easyppo.algorithm.step import precompute

    actor, critic = build_models(world, folder, config)
    tokens = Counter()
    for role in (actor.reference, critic.network):
        for index, half in enumerate(role.modules[0].decoder.layers[1::2]):
            half.mlp.register_forward_pre_hook(lambda _, inputs, index=index: tokens.update({index: len(inputs[0])}))
    responses = uneven_responses()
    batch = to_batch(responses)
    early = precompute(actor, critic, to_batch(responses[:3]), actor_will_train=True)
    prepared = prepare_step(actor, critic, batch, [early])
    actor.update(batch, batch.episode_mask(), prepared)
    critic.probe(batch, batch.episode_mask(), prepared)
    critic.update(batch, batch.episode_mask(), prepared)
    return [tokens[index] / int((batch.segment_lengths - 1).sum()) for index in range(4)]


def test_the_lower_layers_run_once_for_the_reference_the_values_the_probe_and_every_epoch(models):
    config = config_from(TRUNK | {"critic.epochs": 2, "model.micro_batch_tokens": 1})
    assert on_ranks(1, tokens_through_each_layer, models["qwen3"], config) == [1, 1, 1, 5]


def owners_of_equal_responses(world, folder, config):
    _, critic = build_models(world, folder, config)
    rng = random.Random(0)
    batch = to_batch([make_response(rng, 0, 0.0, False, [3, 3]) for _ in range(64)])
    critic.predict_values(batch)
    halves = batch.mini_batches(batch.episode_mask(), 2)
    return [Counter(critic.network.lower_outputs.owners(batch, half).values()) for half in halves]


def test_no_mini_batch_of_equally_long_responses_falls_on_one_rank(models):
    for counts in on_ranks(2, owners_of_equal_responses, models["qwen3"], config_from(TRUNK | layout(data=2))):
        assert max(counts.values()) <= 24


def values_with_little_room(world, folder, config):
    from megatron_easyppo.trainer import lower_outputs

    _, critic = build_models(world, folder, config)
    batch, found = to_batch(uneven_responses()), []
    for room in (2**30, 4096):
        lower_outputs.LOWER_OUTPUT_DEVICE_BYTES = room
        critic.forget_lower_outputs()
        values, _ = critic.predict_values(batch)
        found.append((values, {columns.device.type for columns in critic.network.lower_outputs._columns.values()}))
    return found


@pytest.mark.gpu
def test_lower_outputs_that_the_gpu_has_no_room_for_go_to_the_host(models):
    found = on_ranks(1, values_with_little_room, models["qwen3"], config_from(TRUNK), gpus=True)
    (expected, roomy), (values, cramped) = found
    assert roomy == {"cuda"} and "cpu" in cramped
    torch.testing.assert_close(values, expected, atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("transformer_engine", [False, True])
@pytest.mark.parametrize("options", [{}, {"family": "qwen3_moe", "num_experts_per_tok": 4}], ids=str)
def test_adapters_and_a_shared_trunk_are_close_on_a_gpu(tmp_path, options, transformer_engine):
    """Every token takes all four experts, since rounding would change a router's choices."""
    if transformer_engine and not find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    settings = {"model.transformer_engine": transformer_engine, "model.offload": True}
    assert_bfloat16_is_close(tiny.make_model(tmp_path, **options), LORA | TRUNK | settings, gpus=True)
