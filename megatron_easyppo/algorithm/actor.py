"""The policy, its frozen reference and its update."""

from collections.abc import Callable
from statistics import fmean

import torch
from torch import Tensor

from megatron_easyppo.algorithm.records import PreparedStep, forward_unless_known
from megatron_easyppo.batch import Batch
from megatron_easyppo.config import Config
from megatron_easyppo.losses.diagnostics import quadrant_metrics
from megatron_easyppo.losses.objectives import PolicyTargets, add_up, policy_objective
from megatron_easyppo.trainer.heads import PolicyHead
from megatron_easyppo.trainer.lower_outputs import LowerOutputs
from megatron_easyppo.trainer.network import Network
from megatron_easyppo.trainer.optimizer import Optimizer
from megatron_easyppo.trainer.routing import RoutingCounts
from megatron_easyppo.trainer.trunk import Trunk
from megatron_easyppo.weights.trainable import Trainable


class Actor:
    def __init__(self, trunk: Trunk, config: Config, lower_outputs: LowerOutputs | None = None) -> None:
        """`lower_outputs` is the cache of the frozen lower layers, if the reference shares that with a critic."""
        head = PolicyHead(trunk.folder.vocab_size, config.rollout.temperature)
        trainable = Trainable.of("actor", config, trunk.folder.architecture)
        self.config = config
        self.network = Network(
            trunk, head, trainable, f"actor {config.run.seed}", replays_routing=config.replays_routing
        )
        self.optimizer = Optimizer("actor", self.network, config.actor)
        self.reference = Network(trunk, head, None, lower_outputs=lower_outputs) if config.actor.kl_coef else None

    @property
    def has_kl_loss(self) -> bool:
        return self.reference is not None and not self.config.actor.kl_in_reward

    @property
    def takes_several_steps(self) -> bool:
        """Whether a full batch takes several optimizer steps, and so needs a separate pass for the old log-probs."""
        return self.config.actor.mini_batches * self.config.actor.epochs > 1

    def update(
        self,
        batch: Batch,
        episodes: Tensor,
        prepared: PreparedStep,
        check_sampler_gap: Callable[[float], None] = lambda gap: None,
    ) -> dict[str, float]:
        """In each epoch, one optimizer step for each mini-batch of the selected episodes. The others cost no pass.

        Every rank calls `check_sampler_gap` once, with the same mean absolute gap between the trainer's and the
        sampler's log-probs. That is before the first optimizer step, so if it raises, the actor is unchanged.
        """
        options = self.config.actor
        device = self.network.device
        mini_batches = batch.mini_batches(episodes, options.mini_batches) * options.epochs
        reference = None
        if self.reference and self.has_kl_loss:
            reference = forward_unless_known(self.reference, batch, episodes, prepared.known.reference)[:, 0].to(device)

        architecture = self.network.trunk.folder.architecture
        routing = (
            RoutingCounts(len(architecture.layers), architecture.expert_count, device) if architecture.experts else None
        )
        reports = []
        sums = []
        with self.optimizer.on_device():
            old = None
            if len(mini_batches) > 1:  # in here, where the weights are on the GPU anyway
                old = forward_unless_known(self.network, batch, episodes, prepared.known.actor)[:, 0]
                check_sampler_gap(_mean_gap(batch, episodes, old))
                old = old.to(device)
            advantages = prepared.targets.advantages.to(device)
            targets = PolicyTargets(advantages, batch.sampler_logprobs.to(device), old, reference)
            for mini_batch in mini_batches:
                objective = policy_objective(self.config, batch, mini_batch, targets)
                terms = self.network.forward_backward(batch, mini_batch, objective, routing)
                actions = batch.episode_action_counts[mini_batch].sum()
                if old is None:  # the only mini-batch, whose own pass is the old policy's
                    check_sampler_gap(float(terms["logprob_gap"] / actions))
                loss = float(terms["loss"])
                means = {name: float(terms[name] / actions) for name in ("entropy", "kl") if name in terms}
                reports.append(means | {"loss": loss, "grad_norm": self.optimizer.step(loss), "lr": self.optimizer.lr})
                sums.append(terms | {"actions": actions})
        self.optimizer.updates += 1
        totals = add_up(sums)
        return {
            **{f"actor/{name}": fmean(report[name] for report in reports) for name in reports[0]},
            **quadrant_metrics(totals),
            **(routing.metrics(self.network.groups.intra_dist_opt) if routing else {}),
            "actor/clip_fraction": float(totals["clips"] / totals["actions"]),
            "rollout/logprob_gap": float(totals["logprob_gap"] / totals["actions"]),
        }

    def sampler_gap(self, batch: Batch, prepared: PreparedStep | None = None) -> float:
        """The mean absolute log-prob gap in a step with no update. One group is enough to expose wrong weights."""
        first_group = batch.groups == batch.groups[0]
        known = prepared.known.actor if prepared else {}
        return _mean_gap(batch, first_group, forward_unless_known(self.network, batch, first_group, known)[:, 0])

    def largest_sampler_gap(self, batch: Batch, episodes: Tensor) -> float:
        """The largest of the selected groups' mean absolute log-prob gaps, or NaN if any is."""
        logprobs = self.network.forward(batch, episodes)[:, 0]
        groups = batch.groups[episodes].unique()
        gaps = [_mean_gap(batch, episodes & (batch.groups == group), logprobs) for group in groups]
        return float(torch.tensor(gaps).max())


def _mean_gap(batch: Batch, episodes: Tensor, logprobs: Tensor) -> float:
    return batch.mean_over_actions((logprobs - batch.sampler_logprobs).abs(), episodes)
