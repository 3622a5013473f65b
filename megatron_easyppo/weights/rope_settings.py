"""A model's RoPE, and the settings of it that a config.json states but transformers and vLLM would ignore.

transformers 5 writes `rope_parameters`. Model cards still advise adding a `rope_scaling` block, which then replaces
those parameters whole, so that even the base frequency falls back to a default.
"""

import json
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

log = logging.getLogger(__name__)

_BLOCKS = ("rope_parameters", "rope_scaling")
_SINGLE_VALUES = ("rope_theta", "partial_rotary_factor")
_UNSCALED_TYPES = ("default", "mrope")  # any scaling is meant to take their place


def rope(hf: PreTrainedConfig) -> tuple[Tensor, float]:
    """The rotary frequencies, and the factor by which the rotation scales queries and keys."""
    settings = hf.rope_parameters
    if settings["rope_type"] != "default":
        return ROPE_INIT_FUNCTIONS[settings["rope_type"]](hf)
    size = int((getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads) * rotary_share(hf))
    return 1 / settings["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0


def rotary_share(hf: PreTrainedConfig) -> float:
    return hf.rope_parameters.get("partial_rotary_factor", getattr(hf, "partial_rotary_factor", None)) or 1.0


def check_rope_settings(described: dict[str, Any], hf: PreTrainedConfig, is_checkpoint: bool) -> None:
    """Raise if config.json has a RoPE setting that would be ignored. For a checkpoint, only warn.

    `described` is the file's content, and `hf` the language model's config that transformers made of it.
    A checkpoint's weights have been trained with the settings that are in force, so it opens with those.
    """
    text_config = described.get("text_config")
    if not (text_config or described.get("rope_parameters")):
        return  # with the older spelling alone, there is nothing to contradict
    stated = [*_settings(text_config or {}, "text_config."), *_settings(described, "")]
    in_force = list(_entries(getattr(hf, "rope_parameters", None) or {}))
    in_force += [(key, getattr(hf, key, None)) for key in _SINGLE_VALUES if key not in dict(in_force)]
    ignored = ", ".join(f"{place}{key} = {value!r}" for place, key, value in stated if (key, value) not in in_force)
    if ignored and is_checkpoint:
        log.warning(
            "this checkpoint keeps the RoPE settings that it was trained with, %s, and ignores %s in its config.json",
            hf.rope_parameters,
            ignored,
        )
    elif ignored:
        inside = " inside text_config" if text_config else ""
        merged = {"rope_type": "default"} | {key: value for _, key, value in stated}
        example = "" if _has_layer_types(hf) else f', such as "rope_parameters": {json.dumps(merged)}'
        raise ValueError(
            f"RoPE is set in more than one place, and transformers and vLLM would ignore {ignored}. "
            f"Keep all its settings in one rope_parameters block{inside}{example}, "
            "and delete rope_scaling and any rope_theta or partial_rotary_factor outside that block"
        )


def _settings(level: dict[str, Any], prefix: str) -> Iterator[tuple[str, str, Any]]:
    """The place, key and value of each setting at one level of the file."""
    for block in _BLOCKS:
        for key, value in _entries(level.get(block) or {}):
            key = "rope_type" if key == "type" else key
            if value is not None and not (key == "rope_type" and value in _UNSCALED_TYPES):
                yield f"{prefix}{block}.", key, value
    yield from ((prefix, key, level[key]) for key in _SINGLE_VALUES if level.get(key) is not None)


def _entries(block: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """A block's keys and values, with those of the inner blocks that some families have for each type of layer."""
    for key, value in block.items():
        yield from value.items() if isinstance(value, dict) else [(key, value)]


def _has_layer_types(hf: PreTrainedConfig) -> bool:
    return any(isinstance(value, dict) for value in (getattr(hf, "rope_parameters", None) or {}).values())
