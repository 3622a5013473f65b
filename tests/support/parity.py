"""A few updates on real ranks, whose gradients and optimizer steps are checked against the reference."""

from dataclasses import replace

import pytest
import torch

from megatron_easyppo.team import join_team
from support import reference, tiny
from support.batches import from_all_teams, share_of, to_batch, uneven_responses
from support.ranks import build_models, config_from, layout, on_ranks, prepare_step, rank_count
from support.updates import watch_updates

# Every loss term is large enough to show, and the rates are high enough that later mini-batches are clipped.
ALGORITHM = {
    "rollout.temperature": 0.7,
    "advantage.gamma": 0.97,
    "advantage.lambda": 0.9,
    "actor.lr": 5e-4,
    "actor.lr_warmup_steps": 0,
    "actor.mini_batches": 2,
    "actor.kl_coef": 0.3,
    "actor.entropy_coef": 0.1,
    "critic.lr": 5e-4,
    "critic.lr_warmup_steps": 0,
    "critic.mini_batches": 3,
    "critic.value_clip": 0.05,
}
MODELS = {
    "llama": {"family": "llama", "tied": False, "rope_parameters": tiny.LLAMA3_ROPE},
    "qwen2": {"family": "qwen2", "tied": True, "rope_parameters": tiny.YARN_ROPE},
    "qwen3": {"family": "qwen3", "tied": True, "pad_token_id": uneven_responses()[0].segments[0][0][1]},
    "mistral": {"family": "mistral", "tied": False, "sliding_window": 4},
    "qwen3_5": {"family": "qwen3_5", "tied": True},
    "qwen3_moe": {"family": "qwen3_moe", "tied": False, "norm_topk_prob": True},
    "qwen3_5_moe": {"family": "qwen3_5_moe", "tied": False},
    "glm4_moe": {"family": "glm4_moe", "tied": False, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v3": {
        "family": "deepseek_v3",
        "tied": False,
        "rope_parameters": tiny.YARN_ROPE | {"mscale": 0.7, "mscale_all_dim": 1.2},
    },
}
# As Moonlight is: its queries have no latent, and its other norms have another epsilon than the latent's.
MOONLIGHT = {"family": "deepseek_v3", "q_lora_rank": None, "rms_norm_eps": 1e-2, "n_shared_experts": 2, "n_group": 1}
MOONLIGHT |= {"tied": False}
SOME_LAYERS_SLIDE = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
LAYOUTS = {
    "one": layout(),
    "tp2": layout(tensor=2),
    "pp2": layout(pipeline=2),
    "dp2": layout(data=2),
    "cp2": layout(context=2),
    "tp2-pp2": layout(tensor=2, pipeline=2),
}


def run_steps(world, folder, config, batches):
    actor, critic = build_models(world, folder, config)
    outputs, metrics, updates = [], [], {"actor": [], "critic": []}
    for model in filter(None, (actor, critic)):
        watch_updates(model.optimizer, updates[model.optimizer.name].append)
    team = join_team(config, actor.network.groups.intra_dist_opt, world.device)
    for batch in (share_of(to_batch(responses), team) for responses in batches):
        logprobs, entropy = actor.network.forward(batch, batch.episode_mask()).unbind(-1)
        prepared = prepare_step(actor, critic, batch)
        targets = prepared.targets
        outputs.append({"logprobs": logprobs, "entropy": entropy, "values": targets.values})
        outputs[-1] = {
            name: from_all_teams(batch, own) if critic or name != "values" else own for name, own in outputs[-1].items()
        }
        for_actor, for_critic = (batch.episode_mask(part.filter_truncated) for part in (config.actor, config.critic))
        # What belongs to a filtered response must never be read.
        advantages = targets.advantages.masked_fill(~batch.for_each_action(for_actor), torch.nan)
        metrics.append(
            actor.update(batch, for_actor, replace(prepared, targets=replace(targets, advantages=advantages)))
        )
        if critic:
            outputs[-1]["returns"] = from_all_teams(batch, targets.returns)
            returns = targets.returns.masked_fill(~batch.for_each_action(for_critic), torch.nan)
            metrics[-1] |= critic.update(
                batch, for_critic, replace(prepared, targets=replace(targets, returns=returns))
            )
    return outputs, metrics, updates


def assert_same_outputs(found, expected, tolerance):
    torch.testing.assert_close({name: found[name] for name in expected}, expected, atol=tolerance, rtol=0)


def assert_matches_reference(result, folder, config, batches, tolerance=1e-4):
    outputs, metrics, updates = result
    trainer = reference.Trainer(folder, config, tiny.TOKENS, updates)
    for responses, output, report in zip(batches, outputs, metrics, strict=True):
        assert_same_outputs(output, trainer.outputs(responses), tolerance)
        expected = trainer.step(responses, returns=output.get("returns"), tolerance=tolerance)
        found = {name: report[name] for name in expected}
        assert found == pytest.approx(expected, abs=tolerance, rel=tolerance), f"{found} is not {expected}"
    trainer.assert_same_updates(tolerance)


def assert_parity(folder, settings, batches=None, tolerance=1e-4, gpus=False):
    config = config_from(ALGORITHM | settings)
    batches = batches or [uneven_responses(0), uneven_responses(1)]
    result = on_ranks(rank_count(config), run_steps, folder, config, batches, gpus=gpus)
    assert_matches_reference(result, folder, config, batches, tolerance)


def assert_bfloat16_is_close(folder, settings, gpus=False):
    config = config_from(ALGORITHM | settings | {"model.dtype": "bfloat16"})
    responses = uneven_responses()
    outputs, _, updates = on_ranks(rank_count(config), run_steps, folder, config, [responses], gpus=gpus)
    trainer = reference.Trainer(folder, config, tiny.TOKENS, updates)
    assert_same_outputs(outputs[0], trainer.outputs(responses), 0.08)
    trainer.step(responses)
    for name in ("actor", "critic"):
        for key, expected in trainer.gradients[name][0].items():
            assert (updates[name][0].gradient[key] - expected).norm() <= 0.1 * expected.norm(), key
