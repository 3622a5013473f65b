"""The critic's loss, one value for each action, and the measure of its fit."""

import torch
from torch import Tensor


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """Half the squared error, with no gain from moving further than `clip` from the old value."""
    errors = (values - returns).square()
    if clip is not None:
        errors = torch.maximum(errors, (values.clamp(old_values - clip, old_values + clip) - returns).square())
    return errors / 2


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """1 for a perfect critic, 0 for a constant one, and 0 when the returns have no variance to explain."""
    variance = returns.var(correction=0)
    return float(1 - (returns - values).var(correction=0) / variance) if variance > 1e-10 else 0.0
