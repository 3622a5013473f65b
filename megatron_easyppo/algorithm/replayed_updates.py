"""Each model's further update in a step, on episodes from the replay buffer. Every rank calls these."""

from dataclasses import replace
from statistics import fmean

import torch

from megatron_easyppo.algorithm.actor import Actor
from megatron_easyppo.algorithm.critic import Critic
from megatron_easyppo.algorithm.replay_buffer import Draw
from megatron_easyppo.algorithm.step import prepare_step


def update_actor_again(actor: Actor, critic: Critic | None, draw: Draw) -> dict[str, float]:
    """Update the actor on the drawn episodes, after the step's own batch. Importance weights scale the advantages."""
    batch = draw.batch
    if not (episodes := batch.episode_mask(without_truncated=actor.config.actor.filter_truncated)).any():
        return {}
    prepared, _ = prepare_step(actor, critic, batch, is_replayed=True)
    advantages = prepared.targets.advantages * batch.for_each_action(draw.importance_weights)
    actor.optimizer.continue_update()
    metrics = actor.update(batch, episodes, replace(prepared, targets=replace(prepared.targets, advantages=advantages)))
    return {
        "replay_buffer/actor_loss": metrics["actor/loss"],
        "replay_buffer/logprob_gap": metrics["rollout/logprob_gap"],
    }


def update_critic_again(actor: Actor, critic: Critic, draw: Draw, step: int) -> dict[str, float]:
    """Update the critic on the drawn episodes, after the step's own batch, towards the present policy's returns."""
    batch = draw.batch
    if not (episodes := batch.episode_mask(without_truncated=critic.config.critic.filter_truncated)).any():
        return {}
    prepared, _ = prepare_step(actor, critic, batch, is_replayed=True)
    weights = draw.importance_weights * torch.tensor([entry.noise_weight for entry in draw.entries])
    targets = replace(prepared.targets, critic_weights=batch.for_each_action(weights))
    critic.optimizer.continue_update()
    metrics = critic.update(batch, episodes, replace(prepared, targets=targets))
    draw.record_errors(targets)
    return {
        "replay_buffer/critic_loss": metrics["critic/loss"],
        "replay_buffer/explained_variance": metrics["critic/explained_variance"],
        "replay_buffer/mean_age": fmean(step - entry.step for entry in draw.entries),
        "replay_buffer/mean_importance_weight": float(draw.importance_weights.mean()),
    }
