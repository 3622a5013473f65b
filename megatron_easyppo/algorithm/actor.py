"""The policy, its frozen reference and its update."""

from statistics import fmean

import torch
from torch import Tensor

from megatron_easyppo.batch import Batch
from megatron_easyppo.config import Config
from megatron_easyppo.losses.diagnostics import quadrant_metrics
from megatron_easyppo.losses.objectives import PolicyTargets, add_up, policy_objective
from megatron_easyppo.losses.policy import kl_estimate, ratio_of
from megatron_easyppo.trainer.groups import Groups
from megatron_easyppo.trainer.heads import PolicyHead
from megatron_easyppo.trainer.network import Network
from megatron_easyppo.trainer.optimizer import Optimizer
from megatron_easyppo.weights.folder import ModelFolder


class Actor:
    def __init__(self, folder: ModelFolder, config: Config, groups: Groups) -> None:
        head = PolicyHead(folder.vocab_size, config.rollout.temperature)
        self.config = config
        self.network = Network(folder, head, config.model, groups)
        self.optimizer = Optimizer("actor", self.network, config.actor)
        self.reference = Network(folder, head, config.model, groups, trainable=False) if config.actor.kl_coef else None

    def look_ahead(self, part: Batch, will_train: bool) -> None:
        """The passes that these episodes will need, whichever others join them."""
        options = self.config.actor
        self.importance_ratios(part)
        if self.reference and options.kl_in_reward:
            self.kl_penalties(part, keep=True)
        elif will_train:
            needed = [self.reference, self.network if options.mini_batches * options.epochs > 1 else None]
            for network in filter(None, needed):
                network.forward(part, part.episode_mask(options.filter_truncated), keep=True)

    def kl_penalties(self, batch: Batch, keep: bool = False) -> tuple[Tensor | None, dict[str, float]]:
        """What each action's reward loses, if the KL term is in the reward."""
        if not (self.reference and self.config.actor.kl_in_reward):
            return None, {}
        if not self.optimizer.adam_steps:  # the actor is still its reference
            return None, {"actor/kl": 0.0}
        own = self.network.forward(batch, batch.episode_mask(), keep=True)[:, 0]  # an update's old log-probs
        reference = self.reference.forward(batch, batch.episode_mask(), keep)[:, 0]
        return self.config.actor.kl_coef * (own - reference), {"actor/kl": float(kl_estimate(own, reference).mean())}

    def importance_ratios(self, batch: Batch) -> Tensor | None:
        """Each action's probability over the sampler's, if the estimator needs them. Not 1 even with equal weights."""
        if self.config.advantage.estimator != "vtrace":
            return None
        return ratio_of(self.network.forward(batch, batch.episode_mask(), keep=True)[:, 0], batch.sampler_logprobs)

    def update(self, batch: Batch, episodes: Tensor, advantages: Tensor) -> dict[str, float]:
        """In each epoch, one optimizer step for each mini-batch of the selected episodes. The others cost no pass."""
        options, device = self.config.actor, self.network.device
        mini_batches = batch.mini_batches(episodes, options.mini_batches) * options.epochs
        reference = old = None
        if self.reference and not options.kl_in_reward:
            reference = self.reference.forward(batch, episodes)[:, 0].to(device)
        reports, sums = [], []
        with self.optimizer.on_device():
            if len(mini_batches) > 1:
                old = self.network.forward(batch, episodes)[:, 0].to(device)
            targets = PolicyTargets(advantages.to(device), batch.sampler_logprobs.to(device), old, reference)
            for mini_batch in mini_batches:
                terms = self.network.forward_backward(
                    batch, mini_batch, policy_objective(self.config, batch, mini_batch, targets)
                )
                loss, actions = float(terms["loss"]), batch.episode_action_counts[mini_batch].sum()
                means = {name: float(terms[name] / actions) for name in ("entropy", "kl") if name in terms}
                reports.append(means | {"loss": loss, "grad_norm": self.optimizer.step(loss), "lr": self.optimizer.lr})
                sums.append(terms | {"actions": actions})
        self.optimizer.updates += 1
        totals = add_up(sums)
        return {
            **{f"actor/{name}": fmean(report[name] for report in reports) for name in reports[0]},
            **quadrant_metrics(totals),
            "actor/clip_fraction": float(totals["clips"] / totals["actions"]),
            "rollout/logprob_gap": float(totals["logprob_gap"] / totals["actions"]),
        }

    def compare_with_sampler(self, batch: Batch) -> dict[str, float]:
        """For a step with no update. One prompt's responses are enough to expose wrong weights."""
        return {"rollout/logprob_gap": self.largest_sampler_gap(batch, batch.groups == batch.groups[0])}

    def largest_sampler_gap(self, batch: Batch, episodes: Tensor) -> float:
        """Of the selected groups' means."""
        gaps = torch.abs(self.network.forward(batch, episodes)[:, 0] - batch.sampler_logprobs)
        groups = batch.for_each_action(batch.groups)
        return float(torch.stack([gaps[groups == group].mean() for group in batch.groups[episodes].unique()]).max())
