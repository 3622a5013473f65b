"""A model's config.json, and what this package implements of it."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megatron_easyppo.config import Config
from megatron_easyppo.errors import UserError
from megatron_easyppo.weights.families import FAMILIES
from megatron_easyppo.weights.families.experts import expert_count, is_expert
from megatron_easyppo.weights.families.table import Family, head_size, layer_types
from megatron_easyppo.weights.json_files import read_as_transformers_does
from megatron_easyppo.weights.rope_settings import check_rope_settings

# The other types change their frequencies with the sequence's length, so a result would depend on packing.
ROPE_TYPES = ("default", "llama3", "yarn")
# Fields that change the computation, each with the only value that is implemented.
_FIXED_FIELDS = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "attn_output_gate": True,
    "quantization_config": None,
    "dual_chunk_attention_config": None,
    "is_causal": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
_FOREIGN = Family({})
_NO_POSITION_LIMIT = 2**31


@dataclass(frozen=True)
class Architecture:
    hf: PreTrainedConfig  # the language model's, which may be nested in the file
    family: Family

    @classmethod
    def read(cls, folder: Path, is_checkpoint: bool = False) -> "Architecture":
        path = folder / "config.json"
        described = read_as_transformers_does(path)
        try:
            if (model_type := described.get("model_type")) not in FAMILIES:
                raise ValueError(f"model_type {model_type!r} is not supported; these are: {', '.join(FAMILIES)}")
            outer, hf = _load_configs(folder, described, is_checkpoint)
            _require_implemented(outer, hf, FAMILIES[model_type])
        except Exception as error:  # transformers' own checks raise many types
            raise UserError(f"{path}: {error}") from None
        return cls(hf, FAMILIES[model_type])

    @classmethod
    def read_any(cls, folder: Path, is_checkpoint: bool = False) -> "Architecture":
        """Also of a language model that only its own library can run."""
        with suppress(UserError):
            return cls.read(folder, is_checkpoint)
        described = read_as_transformers_does(folder / "config.json")
        try:
            outer, hf = _load_configs(folder, described, is_checkpoint)
            if type(outer) not in MODEL_FOR_CAUSAL_LM_MAPPING or outer.is_encoder_decoder:
                raise ValueError(f"{outer.model_type} is not a causal language model")
        except Exception as error:
            raise UserError(f"{folder / 'config.json'}: {error}") from None
        if not hasattr(hf, "max_position_embeddings"):
            hf.max_position_embeddings = _NO_POSITION_LIMIT
        return cls(hf, _FOREIGN)

    @property
    def is_foreign(self) -> bool:
        """It has no weight table, so a sampler reads the weights from its folder."""
        return self.family is _FOREIGN

    def rope(self) -> tuple[Tensor, float]:
        """The rotary frequencies, and the factor by which the rotation scales queries and keys."""
        rope, size = self.hf.rope_parameters, int(head_size(self.hf) * _rotary_share(self.hf))
        if rope["rope_type"] == "default":
            return 1 / rope["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.hf)

    @property
    def has_delta_net(self) -> bool:
        return "linear_attention" in layer_types(self.hf)

    @property
    def flops_per_token(self) -> float:
        """Of the layers' matrix products in a forward pass."""
        hf, family = self.hf, self.family
        rows = [row for kind in layer_types(hf) for row in family.mixers[kind](hf) + family.mlp(hf)]
        chosen = hf.num_experts_per_tok / expert_count(hf) if expert_count(hf) else 0
        sizes = ((row.key, math.prod(shape)) for row in rows for shape in row.parts.values() if len(shape) == 2)
        return 2 * sum(size * (chosen if is_expert(f".{key}") else 1) for key, size in sizes)

    @property
    def flops_per_attended_pair(self) -> float:
        """For a token and one at or before it."""
        return 4 * layer_types(self.hf).count("full_attention") * self.hf.num_attention_heads * head_size(self.hf)

    @property
    def pair_cost(self) -> float:
        """The work of one token's attention to another, as a share of the work of the rest of a token's pass."""
        return self.flops_per_attended_pair / self.flops_per_token

    def longest_sequence(self, config: Config) -> int:
        whole = config.data.max_prompt_tokens + config.rollout.max_response_tokens
        return min(whole, config.task.max_context_tokens or whole, self.hf.max_position_embeddings)

    def stages(self, count: int) -> list[list[str]]:
        """The layer types of each pipeline stage. Spare layers go to the first stages, as the last has the head."""
        return [stage.tolist() for stage in np.array_split(layer_types(self.hf), count)]


def _load_configs(
    folder: Path, described: dict[str, Any], is_checkpoint: bool
) -> tuple[PreTrainedConfig, PreTrainedConfig]:
    """The whole model's config and its language model's, which are one object unless the file nests them."""
    refuse_custom_code(described)
    outer = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    hf = outer.get_text_config()
    hf.tie_word_embeddings = getattr(outer, "tie_word_embeddings", False)  # the model that has the head decides
    if hf is outer:  # its class names the key under which it is usually nested, and vLLM's overrides follow that
        hf.base_config_key = ""
    check_rope_settings(described, hf, is_checkpoint)
    return outer, hf


def refuse_custom_code(described: dict[str, Any]) -> None:
    if "auto_map" in described and described.get("model_type") not in CONFIG_MAPPING:
        raise ValueError("this model needs code from its own folder (auto_map), which is never run")
    for key, value in described.items():
        # For a name such as ORG/KERNEL, transformers downloads that repository and imports it.
        if key.endswith(("attn_implementation", "experts_implementation")) and "/" in str(value):
            raise ValueError(f"{key} = {value!r} names code on the hub, which is never run: delete that key")
        if key == "text_config" and value:
            refuse_custom_code(value | {"model_type": described.get("model_type")})


def _rotary_share(hf: PreTrainedConfig) -> float:
    return hf.rope_parameters.get("partial_rotary_factor", getattr(hf, "partial_rotary_factor", None)) or 1.0


def _require_implemented(outer: PreTrainedConfig, hf: PreTrainedConfig, family: Family) -> None:
    for field, implemented in _FIXED_FIELDS.items():
        value = hf.rope_parameters.get(field, getattr(hf, field, getattr(outer, field, None)))
        if value not in (implemented, None):
            raise ValueError(f"{field} = {value!r} is not implemented")
    if (rope_type := hf.rope_parameters["rope_type"]) not in ROPE_TYPES:
        raise ValueError(f"the RoPE type {rope_type!r} is not implemented; these are: {', '.join(ROPE_TYPES)}")
    # YaRN's factor is folded into the attention's scale, which is right only if every dimension rotates.
    if _rotary_share(hf) != 1 and not (family.partial_rotary and rope_type == "default"):
        raise ValueError(f"partial_rotary_factor = {_rotary_share(hf)!r} is not implemented with {rope_type} RoPE here")
    # A config without layer types applies its window to every layer.
    window = None if hasattr(hf, "layer_types") or hf.model_type == "llama" else getattr(hf, "sliding_window", None)
    if set(layer_types(hf)) - family.mixers.keys() or (window and window < hf.max_position_embeddings):
        raise ValueError(
            "sliding-window attention (sliding_window, use_sliding_window, layer_types) is not implemented"
        )
