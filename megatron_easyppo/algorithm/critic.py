"""The value model and its update: several small steps, each clipped on its own."""

import logging
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from megatron_easyppo.algorithm.records import PreparedStep, SegmentOutputs, forward_unless_known
from megatron_easyppo.batch import Batch
from megatron_easyppo.config import Config
from megatron_easyppo.losses.advantages import Targets, has_return_std, return_noise
from megatron_easyppo.losses.diagnostics import critic_metrics
from megatron_easyppo.losses.objectives import critic_objective
from megatron_easyppo.trainer.heads import ValueHead
from megatron_easyppo.trainer.lower_outputs import LowerOutputs
from megatron_easyppo.trainer.network import Network
from megatron_easyppo.trainer.optimizer import Optimizer
from megatron_easyppo.trainer.trunk import Trunk
from megatron_easyppo.weights.trainable import Trainable

log = logging.getLogger(__name__)


class Critic:
    def __init__(self, trunk: Trunk, config: Config) -> None:
        head = ValueHead(config.critic.head_init_std, config.run.seed, config.value_bins)
        trainable = Trainable.of("critic", config, trunk.folder.architecture)
        lower_outputs = LowerOutputs(trunk, trainable.lower_layers) if trainable.lower_layers else None
        self.config = config
        self.network = Network(trunk, head, trainable, f"critic {config.run.seed}", lower_outputs)
        self.optimizer = Optimizer("critic", self.network, config.critic)
        self._warned_of_support = False

    def predict_values(self, batch: Batch, known: SegmentOutputs | None = None) -> tuple[Tensor, Tensor | None]:
        """Each action's value and, from a categorical head, the standard deviation of each episode's first return."""
        outputs = forward_unless_known(self.network, batch, batch.episode_mask(), known or {})
        stds = batch.for_all_episodes(outputs[batch.first_actions, 1]) if self.config.value_bins else None
        return outputs[:, 0].contiguous(), stds

    def update(self, batch: Batch, episodes: Tensor, prepared: PreparedStep) -> dict[str, float]:
        """In each epoch, one optimizer step for each mini-batch of the selected episodes."""
        options = self.config.critic
        lr = self.optimizer.lr
        on_device = self._on_device(prepared.targets)
        losses = []
        norms = []
        with self.optimizer.on_device():
            for mini_batch in (
                batch.mini_batches(episodes, options.mini_batches, options.keep_groups_whole) * options.epochs
            ):
                objective = critic_objective(self.config, batch, mini_batch, on_device)
                losses.append(float(self.network.forward_backward(batch, mini_batch, objective)["loss"]))
                norms.append(self.optimizer.step(losses[-1]))
        self.optimizer.updates += 1
        metrics = critic_metrics(batch, episodes, prepared.targets, self.config)
        if (outside := metrics.get("critic/targets_outside_support")) and not self._warned_of_support:
            self._warned_of_support = True
            log.warning(
                "%d of the critic's targets lie outside its support [%g, %g], and are moved to its edge; "
                "critic/targets_outside_support counts them in every step, and critic.value_range widens the support",
                *(outside, *self.config.value_support),
            )
        return metrics | {"critic/loss": fmean(losses), "critic/grad_norm": fmean(norms), "critic/lr": lr}

    def probe(self, batch: Batch, episodes: Tensor, prepared: PreparedStep) -> dict[int, dict[str, float]]:
        """For each group, the norm of its part of the batch's gradient, without the prompt weights. Nothing is updated.

        A group that has no standard deviation to compare its norm with is left out, so the result may be empty.
        """
        targets = prepared.targets
        stds, weights = return_noise(batch, targets.scores, targets.predicted_stds, self.config)
        unweighted = self._on_device(replace(targets, critic_weights=torch.ones_like(targets.critic_weights)))
        objective = critic_objective(self.config, batch, episodes, unweighted)
        found = {}
        with self.optimizer.on_device():
            for group in batch.groups[episodes & has_return_std(batch, self.config)].unique().tolist():
                own = episodes & (batch.groups == group)
                self.network.forward_backward(batch, own, objective)
                found[group] = {
                    "return_std": float(stds[own].mean()),
                    "weight": float(weights[own].mean()),
                    "actions": int(batch.episode_action_counts[own].sum()),
                    "grad_norm": self.optimizer.discard_gradient(),
                }
        return found

    def forget_lower_outputs(self) -> None:
        """Free the cached outputs of the frozen lower layers."""
        if self.network.lower_outputs:
            self.network.lower_outputs.clear()

    def _on_device(self, targets: Targets) -> Targets:
        return Targets(**{name: tensor.to(self.network.device) for name, tensor in vars(targets).items()})
