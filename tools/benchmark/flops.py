"""Useful work: what the mathematics needs, without recomputation, padding, or a second pass over shared tokens."""

from itertools import pairwise

import numpy as np
from torch import Tensor

from megatron_easyppo.batch import Batch
from megatron_easyppo.weights.folder import ModelFolder


def forward_flops(model: ModelFolder, batch: Batch, episodes: Tensor) -> float:
    """Of the policy's matrix products and causal attention. A backward pass is twice as much."""
    architecture, whole = model.architecture, batch.segment_tokens
    chosen = episodes[batch.segment_episodes]
    sequences = sorted((whole[segment][:-1] for segment in chosen.nonzero()[:, 0]), key=np.ndarray.tobytes)
    tokens = pairs = 0.0
    for before, sequence in pairwise([np.empty(0), *sequences]):
        overlap = min(len(before), len(sequence))
        known = int(np.append(before[:overlap] != sequence[:overlap], True).argmax())
        tokens += len(sequence) - known
        pairs += (len(sequence) ** 2 - known**2) / 2
    head = 2 * architecture.hf.hidden_size * model.vocab_size * int(batch.segment_action_counts[chosen].sum())
    return tokens * architecture.flops_per_token + pairs * architecture.flops_per_attended_pair + head
