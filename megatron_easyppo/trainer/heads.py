"""The policy head and the value head, which the last pipeline stage applies to the hidden states before actions."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from megatron_easyppo.losses.critic import expected_values, standard_deviations
from megatron_easyppo.losses.vocab_parallel import logprobs_and_entropy
from megatron_easyppo.trainer.packing import MicroBatch, without_waiting
from megatron_easyppo.trainer.sequences import take_rows
from megatron_easyppo.weights.table import OUTPUT


@dataclass(frozen=True)
class PolicyHead:
    """[actions, 2] The log-prob of each action and the entropy there, under the distribution that is sampled from."""

    vocab_size: int
    temperature: float
    width: ClassVar[int] = 2

    def attach(self, chunk: HybridModel) -> dict[str, Tensor]:
        return {}

    def __call__(self, chunk: HybridModel, hidden: Tensor, micro: MicroBatch) -> Tensor:
        tied = chunk.share_embeddings_and_output_weights
        weight = chunk.shared_embedding_or_output_weight() if tied else chunk.output_layer.weight
        # Each rank's vocabulary rows give a part of the hidden states' gradient, so the gather's backward sums.
        hidden = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=True, group=chunk.tp_group)
        hidden = take_rows(hidden.squeeze(1), micro.positions)
        return logprobs_and_entropy(hidden, weight, micro.targets, self.vocab_size, self.temperature, chunk.tp_group)

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs


@dataclass(frozen=True)
class ValueHead:
    """[actions, 1] The value of the state in which each action was chosen; with `bins`, decoded from their logits.

    A second column then has the standard deviation of the return.
    """

    init_std: float
    seed: int
    bins: tuple[float, ...]

    @property
    def width(self) -> int:
        return 2 if self.bins else 1

    def attach(self, chunk: HybridModel) -> dict[str, Tensor]:
        """Replace the model's output layer, so that DDP, the optimizer and checkpoints include the value head.

        Returns the head's initial weights, which depend on the seed alone.
        """
        size, dtype, outputs = chunk.config.hidden_size, chunk.config.params_dtype, len(self.bins) or 1
        chunk.output_layer = torch.nn.Linear(size, outputs, dtype=dtype, device=torch.cuda.current_device())
        weight = torch.randn(outputs, size, generator=torch.Generator().manual_seed(self.seed)) * self.init_std
        return {OUTPUT: weight, "output_layer.bias": torch.zeros(outputs)}

    def __call__(self, chunk: HybridModel, hidden: Tensor, micro: MicroBatch) -> Tensor:
        # Every tensor-parallel rank computes the whole head, so no gradient needs summing over them.
        hidden = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False, group=chunk.tp_group)
        layer = chunk.output_layer
        return F.linear(take_rows(hidden.squeeze(1), micro.positions).float(), layer.weight.float(), layer.bias.float())

    def decode(self, outputs: Tensor) -> Tensor:
        if not self.bins:
            return outputs
        centers = without_waiting(torch.tensor(self.bins), outputs.device)
        return torch.stack([expected_values(outputs, centers), standard_deviations(outputs, centers)], -1)
