"""The experts that a transformers model chooses, as its passes run."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_easyppo.batch import expert_index_type
from megatron_easyppo.weights.architecture import Architecture


class RoutingRecorder:
    def __init__(self, model: Any, architecture: Architecture) -> None:
        self._layers = len(architecture.layers)
        self._type = expert_index_type(architecture.expert_count)
        self._choices: dict[int, Tensor] = {}
        for number, layer in enumerate(model.model.layers):
            if hasattr(layer.mlp, "experts"):
                layer.mlp.gate.register_forward_hook(partial(self._record, number))

    def _record(self, layer: int, _router: Any, _inputs: Any, outputs: tuple[Tensor, ...]) -> None:
        _logits, _weights, self._choices[layer] = outputs

    def last_pass(self, rows: int) -> np.ndarray:
        """[rows, tokens, layers, experts for each token] As in vLLM, the dense layers have zeros."""
        dense = torch.zeros_like(next(iter(self._choices.values())))
        by_token = torch.stack([self._choices.get(layer, dense) for layer in range(self._layers)], 1)
        return by_token.unflatten(0, (rows, -1)).cpu().numpy().astype(self._type)
