"""The experts that the actor's tokens go to: the sampler's choices, and counts of what the routers did."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class RoutingCounts:
    """Counts the routers' choices over the tokens of one update. The counts do not depend on the layout."""

    def __init__(self, layers: int, experts: int, device: torch.device) -> None:
        # For each layer: the tokens of each expert, the replayed tokens, and those that the router would have changed.
        self._counts = torch.zeros(layers, experts + 2, dtype=torch.int64, device=device)

    def add(self, layer: int, tokens_by_expert: Tensor, replayed: Tensor, mismatched: Tensor) -> None:
        self._counts[layer] += torch.cat([tokens_by_expert, replayed[None], mismatched[None]])

    def metrics(self, everyone: Any) -> dict[str, float]:
        """The routing metrics, from the counts of all ranks. Every rank calls it once."""
        dist.all_reduce(self._counts, group=everyone)
        counts = self._counts.cpu().double()
        loads, (replayed, mismatched) = counts[:, :-2], counts[:, -2:].sum(0)
        loads = loads[loads.any(1)]  # without the dense layers
        metrics = {
            "routing/max_expert_load": float((loads.amax(1) / loads.mean(1)).max()),
            "routing/unused_expert_fraction": float((loads == 0).double().mean()),
        }
        return metrics | ({"routing/mismatch_fraction": float(mismatched / replayed)} if replayed else {})


@dataclass
class PackRouting:
    """What the routers need for this rank's tokens of one micro-batch: choices to replay, and counts to add to."""

    experts: Tensor | None  # [tokens, layers, experts for each token] the sampler's choices, or -1 where it has none
    occurrences: Tensor  # [tokens] the number of sequences that each token stands in, which is 0 for padding
    counts: RoutingCounts | None
    _counted_layers: set[int] = field(default_factory=set)  # so that a recomputed layer is not counted twice

    def count(self, layer: int, choice: Tensor, own_choice: Tensor) -> None:
        """Count a layer's `choice` of experts, and the router's `own_choice`. Both are masks of [tokens, experts]."""
        if not self.counts or layer in self._counted_layers:
            return
        self._counted_layers.add(layer)
        occurrences = self.occurrences
        replayed = occurrences * (self.experts[:, layer, 0] >= 0 if self.experts is not None else 0)
        mismatched = replayed * (choice != own_choice).any(1)
        self.counts.add(layer, (occurrences[:, None] * choice).sum(0), replayed.sum(), mismatched.sum())
