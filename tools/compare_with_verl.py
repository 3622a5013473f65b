"""The largest differences between our losses and estimators and verl's own, in float64 on random batches.

verl needs an older transformers, which this script does not use. So give it an environment of its own:

    pip install verl==0.9.1 && PYTHONPATH=. python tools/compare_with_verl.py
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor
from verl.trainer.ppo import core_algos as verl
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.workers.config import ActorConfig

from megatron_easyppo.batch import Batch
from megatron_easyppo.config import Config, load_config
from megatron_easyppo.losses.advantages import Targets, compute_targets
from megatron_easyppo.losses.objectives import Objective, PolicyTargets, critic_objective, policy_objective
from megatron_easyppo.losses.policy import kl_estimate

RESPONSES, GROUP, LIMIT, SEEDS = 16, 4, 24, 50
AVERAGING = {"token_mean": "token-mean", "sequence_mean": "seq-mean-token-mean", "constant": "seq-mean-token-sum-norm"}

Comparisons = Iterator[tuple[str, Tensor, Tensor]]


def configured(*settings: str) -> Config:
    return load_config(["model.path=unused", f"rollout.max_response_tokens={LIMIT}", *settings], "plan")


def noise(scale: float = 1) -> Tensor:
    return scale * torch.randn(RESPONSES, LIMIT)


def random_batch() -> tuple[Batch, Tensor]:
    """With verl's padded mask. Masks have gaps, one response has one token, and one group has equal rewards."""
    lengths = torch.randint(1, LIMIT + 1, (RESPONSES,)).index_fill(0, torch.tensor(0), 1)
    last = torch.arange(LIMIT) == lengths[:, None] - 1
    mask = (torch.arange(LIMIT) < lengths[:, None]) & (noise() < 1) | last
    scores = torch.rand(RESPONSES).index_fill(0, torch.arange(GROUP), 0.5)
    episodes, with_prompt = torch.arange(RESPONSES), torch.nn.functional.pad(mask, (1, 0)).flatten()
    return Batch(
        tokens=torch.zeros_like(with_prompt, dtype=torch.long),
        action_mask=with_prompt,
        segment_lengths=torch.full((RESPONSES,), LIMIT + 1),
        segment_episodes=episodes,
        rewards=(last * scores[:, None])[mask],
        sampler_logprobs=torch.empty(0),
        groups=episodes // GROUP,
        truncated=torch.zeros(RESPONSES, dtype=torch.bool),
    ), mask


def estimators(batch: Batch, mask: Tensor) -> Comparisons:
    scores, values, old, reference = noise(0).masked_scatter(mask, batch.rewards), noise(), noise(), noise()
    for name, coef in {"GAE": 0.0, "GAE with KL in the reward": 0.1}.items():
        config = configured("advantage.gamma=0.97", "advantage.lambda=0.9")
        ours = compute_targets(batch, values[mask], config, coef * (old - reference)[mask])
        rewards = verl.compute_rewards(scores, old, reference, coef)
        advantages, returns = verl.compute_gae_advantage_return(rewards, values, mask.double(), 0.97, 0.9)
        yield f"{name}, returns", ours.returns, returns[mask]
        yield f"{name}, whitened advantages", ours.advantages, advantages[mask]
    for name in ("grpo", "dr_grpo"):
        theirs, _ = verl.compute_grpo_outcome_advantage(scores, mask, batch.groups.numpy(), 1e-6, name == "grpo")
        yield (
            f"{name} advantages",
            compute_targets(batch, None, configured(f"algorithm/{name}")).advantages,
            theirs[mask],
        )
    yield "k3 KL", kl_estimate(old, reference), verl.kl_penalty(old, reference, "k3")


def value_and_gradient(name: str, ours: Objective, outputs: Tensor, theirs: Tensor, batch: Batch) -> Comparisons:
    loss = torch.stack([ours(outputs[span], index)["loss"] for index, span in enumerate(batch.segment_spans)]).sum()
    yield f"{name}, value", loss, theirs
    yield f"{name}, gradient", torch.autograd.grad(loss, outputs)[0], torch.autograd.grad(theirs, outputs)[0]


def policy_losses(batch: Batch, mask: Tensor) -> Comparisons:
    old, sampler, advantages = noise(), noise(), noise()
    moved = old + noise() * torch.rand(RESPONSES, 1)
    outputs = torch.stack([moved, noise()], -1)[mask].requires_grad_()
    targets = PolicyTargets(advantages[mask], sampler[mask], old[mask], None)
    cases = [("ppo", dual, mean) for dual, mean in product(("3", "null"), AVERAGING)]
    cases += [("gspo", "null", "sequence_mean"), ("sapo", "null", "sequence_mean")]
    for (loss, dual, averaging), cap in product(cases, ("null", "2")):
        settings = {"loss": loss, "dual_clip": dual, "averaging": averaging, "importance_cap": cap}
        config = configured(*(f"actor.{key}={value}" for key, value in settings.items()))
        options = ActorConfig(
            strategy="fsdp",
            rollout_n=GROUP,
            use_dynamic_bsz=True,
            clip_ratio_low=config.actor.clip_low,
            clip_ratio_high=config.actor.clip_high,
            clip_ratio_c=config.actor.dual_clip or 1e30,
        )
        weights = None if cap == "null" else compute_rollout_correction_weights(old - sampler, mask.double())[0]
        theirs, _ = verl.get_policy_loss_fn("vanilla" if loss == "ppo" else loss)(
            old, old.masked_scatter(mask, outputs[:, 0]), advantages, mask, AVERAGING[averaging], options, weights
        )
        ours = policy_objective(config, batch, batch.episode_mask(), targets)
        yield from value_and_gradient(f"{loss}, {averaging}", ours, outputs, theirs, batch)


def value_loss(batch: Batch, mask: Tensor) -> Comparisons:
    old, returns, outputs = noise(0.3), noise(0.3), noise(0.3)[mask][:, None].requires_grad_()
    unused, weights = torch.empty(0), torch.ones(len(outputs))
    ours = critic_objective(
        configured(), batch, batch.episode_mask(), Targets(unused, unused, old[mask], returns[mask], weights)
    )
    theirs, _ = verl.compute_value_loss(old.masked_scatter(mask, outputs), returns, old, mask, 0.2)
    yield from value_and_gradient("clipped MSE", ours, outputs, theirs, batch)


def main() -> None:
    torch.set_default_dtype(torch.float64)
    differences = defaultdict(list)
    for seed, compare in product(range(SEEDS), (estimators, policy_losses, value_loss)):
        torch.manual_seed(seed)
        for name, ours, theirs in compare(*random_batch()):
            differences[name].append((ours - theirs).detach().abs().max())
    for name, found in differences.items():
        print(f"| {name} | {torch.stack(found).max():.0e} |")


if __name__ == "__main__":
    main()
