"""A model's config.json: what this package implements of it, and the layouts that it allows."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megatron_easyppo.config import Config
from megatron_easyppo.errors import UserError
from megatron_easyppo.models import fp8
from megatron_easyppo.models.families import FAMILIES
from megatron_easyppo.models.families.table import Family, head_size

# The other types change their frequencies with the sequence's length, so a result would depend on packing.
ROPE_TYPES = ("default", "llama3", "yarn")
# Fields that change the computation, each with the only value that is implemented.
_FIXED_FIELDS = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "dual_chunk_attention_config": None,
    "is_causal": True,
}


@dataclass(frozen=True)
class Architecture:
    hf: PreTrainedConfig
    family: Family

    @classmethod
    def read(cls, folder: Path) -> "Architecture":
        path = folder / "config.json"
        try:
            model_type = json.loads(path.read_bytes()).get("model_type")
            if model_type not in FAMILIES:
                raise ValueError(f"model_type {model_type!r} is not supported; these are: {', '.join(FAMILIES)}")
            hf = AutoConfig.from_pretrained(folder)
            _require_implemented(hf)
        except Exception as error:  # transformers' own checks raise many types
            raise UserError(f"{path}: {error}") from None
        return cls(hf, FAMILIES[model_type])

    def rope(self) -> tuple[Tensor, float]:
        """The rotary frequencies, and the factor by which the rotation scales queries and keys."""
        rope, size = self.hf.rope_parameters, head_size(self.hf)
        if rope["rope_type"] == "default":
            return 1 / rope["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.hf)

    def check_layout(self, config: Config) -> None:
        for key, size, fields in [
            ("parallel.tensor", config.parallel.tensor, ("num_key_value_heads", "intermediate_size")),
            ("parallel.pipeline", config.parallel.pipeline, ("num_hidden_layers",)),
            *[
                ("rollout.tensor_parallel", n, ("num_attention_heads", "intermediate_size"))
                for n in config.rollout.widths
            ],
        ]:
            counts = {field: getattr(self.hf, field) for field in fields}
            usable = [n for n in range(1, min(counts.values()) + 1) if all(c % n == 0 for c in counts.values())]
            if size not in usable:
                described = " and ".join(f"{field} ({count})" for field, count in counts.items())
                raise UserError(f"{key} is {size}, but must divide the model's {described}: use one of {usable}")
        if config.model.fp8:
            fp8.check_widths(config.model.fp8, self.hf, config.parallel.tensor)


def _require_implemented(hf: PreTrainedConfig) -> None:
    for field, implemented in _FIXED_FIELDS.items():
        value = hf.rope_parameters.get(field, getattr(hf, field, None))
        if value not in (implemented, None):
            raise ValueError(f"{field} = {value!r} is not implemented")
    if (rope_type := hf.rope_parameters["rope_type"]) not in ROPE_TYPES:
        raise ValueError(f"the RoPE type {rope_type!r} is not implemented; these are: {', '.join(ROPE_TYPES)}")
    if set(getattr(hf, "layer_types", None) or ()) - {"full_attention"}:
        raise ValueError("sliding-window attention (use_sliding_window, layer_types) is not implemented")
