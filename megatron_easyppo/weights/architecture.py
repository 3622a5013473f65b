"""A model's config.json, and what this package implements of it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig

from megatron_easyppo.config import Config
from megatron_easyppo.errors import UserError
from megatron_easyppo.weights import block_fp8
from megatron_easyppo.weights.blocks.block import Block
from megatron_easyppo.weights.blocks.experts import Experts
from megatron_easyppo.weights.families import FAMILIES
from megatron_easyppo.weights.families.family import Family
from megatron_easyppo.weights.json_files import read_as_transformers_does
from megatron_easyppo.weights.rope_settings import check_rope_settings
from megatron_easyppo.weights.table import EMBEDDING, OUTPUT, Row, norm

# The other types change their frequencies with the sequence's length, so a result would depend on packing.
ROPE_TYPES = ("default", "llama3", "yarn")
# Fields that change the computation, each with the only value that is implemented.
_FIXED_FIELDS = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "rope_interleaved": False,
    "attn_output_gate": True,
    "dual_chunk_attention_config": None,
    "is_causal": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
_ALIASES = {"kimi_k2": "deepseek_v3"}  # model types that transformers knows under another name
_FOREIGN = Family(lambda _: [], lambda _: [])
_NO_POSITION_LIMIT = 2**31


@dataclass(frozen=True)
class Architecture:
    hf: PreTrainedConfig  # the language model's config, which may be nested in the file
    family: Family
    layers: list[tuple[Block, Block]]  # each decoder layer's mixer and MLP. Layers that are alike share their blocks.
    fp8_block: block_fp8.BlockSize | None = None  # if the folder's weights are stored in FP8

    @classmethod
    def read(cls, folder: Path, is_checkpoint: bool = False) -> "Architecture":
        path = folder / "config.json"
        described = read_as_transformers_does(path)
        try:
            if (model_type := described.get("model_type")) not in FAMILIES:
                raise ValueError(
                    f"model_type {model_type!r} is not supported; the supported types are {', '.join(FAMILIES)}"
                )
            family = FAMILIES[model_type]
            outer, hf = _load_configs(folder, described, is_checkpoint)
            _require_implemented(outer, hf)
            vars(hf).pop(block_fp8.QUANTIZATION, None)  # whoever builds the model is given bf16 weights
            layers = list(zip(family.mixers(hf), family.mlps(hf), strict=True))
            return cls(hf, family, layers, block_fp8.block_size(described))
        except Exception as error:  # transformers' own checks raise many types
            raise UserError(f"{path}: {error}") from None

    @classmethod
    def read_any(cls, folder: Path, is_checkpoint: bool = False) -> "Architecture":
        """Like `read`, but any other causal language model, or a quantized one, is accepted as a foreign model."""
        with suppress(UserError):
            if not (known := cls.read(folder, is_checkpoint)).fp8_block:
                return known
        described = read_as_transformers_does(folder / "config.json")
        try:
            outer, hf = _load_configs(folder, described, is_checkpoint)
            if type(outer) not in MODEL_FOR_CAUSAL_LM_MAPPING or outer.is_encoder_decoder:
                raise ValueError(f"{outer.model_type} is not a causal language model")
        except Exception as error:
            raise UserError(f"{folder / 'config.json'}: {error}") from None
        if not hasattr(hf, "max_position_embeddings"):
            hf.max_position_embeddings = _NO_POSITION_LIMIT
        return cls(hf, _FOREIGN, [])

    @property
    def is_foreign(self) -> bool:
        """Whether the model can only be sampled. It has no weight table, so a sampler loads it from its folder."""
        return self.family is _FOREIGN

    @property
    def halves(self) -> list[Block]:
        """Every layer's mixer and MLP, in the order in which they run. Each is one layer of Megatron's HybridModel."""
        return [block for layer in self.layers for block in layer]

    @cached_property
    def blocks(self) -> list[Block]:
        """The distinct blocks among `halves`."""
        return list(dict.fromkeys(self.halves))

    @property
    def experts(self) -> Experts | None:
        return next((block for block in self.blocks if isinstance(block, Experts)), None)

    @property
    def expert_count(self) -> int:
        return self.experts.count if self.experts else 0

    @property
    def is_recurrent(self) -> bool:
        return any(block.is_recurrent for block in self.blocks)

    @property
    def mtp_layers(self) -> range:
        """The numbers under which the model's files may hold multi-token prediction layers."""
        count = (self.hf.num_mtp_layers or 0) if self.family.has_mtp_layers else 0
        return range(len(self.layers), len(self.layers) + count)

    @property
    def untrained(self) -> tuple[str, ...]:
        """The prefixes of the HF tensors that are only carried through to exports."""
        return (*self.family.untrained, *(f"{self.family.prefix}layers.{layer}." for layer in self.mtp_layers))

    @cached_property
    def body_rows(self) -> list[Row]:
        """The weight table without the head."""
        hf, prefix = self.hf, self.family.prefix
        rows = [Row(EMBEDDING, {f"{prefix}embed_tokens.weight": (hf.vocab_size, hf.hidden_size)})]
        of_block = {block: block.rows() for block in self.blocks}
        for index, block in enumerate(self.halves):
            for row in of_block[block]:
                parts = {f"{prefix}layers.{index // 2}.{name}": shape for name, shape in row.parts.items()}
                rows.append(replace(row, key=f"decoder.layers.{index}.{row.key}", parts=parts))
        return [*rows, norm("decoder.final_norm.weight", f"{prefix}norm.weight", hf.hidden_size)]

    def policy_rows(self) -> list[Row]:
        hf = self.hf
        head = [] if hf.tie_word_embeddings else [Row(OUTPUT, {"lm_head.weight": (hf.vocab_size, hf.hidden_size)})]
        return self.body_rows + head

    def critic_rows(self, bins: tuple[float, ...] = ()) -> list[Row]:
        """The weight table with a value head, which is named as in transformers' token classification models."""
        outputs = len(bins) or 1
        weight = Row(OUTPUT, {"score.weight": (outputs, self.hf.hidden_size)}, cut=None)
        return [*self.body_rows, weight, Row("output_layer.bias", {"score.bias": (outputs,)}, cut=None)]

    @cached_property
    def flops_per_token(self) -> float:
        """The FLOPs of the layers' matrix products for one token, in a forward pass."""
        return sum(block.flops_per_token * self.halves.count(block) for block in self.blocks)

    @property
    def flops_per_attended_pair(self) -> float:
        """The FLOPs of one token's attention to one other token, in all layers."""
        return sum(block.flops_per_attended_pair for block in self.halves)

    @property
    def pair_cost(self) -> float:
        """The work of one token's attention to another, as a share of the work of the rest of a token's pass."""
        return self.flops_per_attended_pair / self.flops_per_token

    def longest_sequence(self, config: Config) -> int:
        whole = config.data.max_prompt_tokens + config.rollout.max_response_tokens
        return min(whole, config.task.max_context_tokens or whole, self.hf.max_position_embeddings)

    def replays_routing(self, config: Config) -> bool:
        """Whether the sampler reports the experts that it chooses for this model, for the actor's passes to use."""
        return bool(self.experts) and config.replays_routing

    def stages(self, count: int) -> list[np.ndarray]:
        """The layer numbers of each pipeline stage. Spare layers go to the first stages, as the last has the head."""
        return np.array_split(range(len(self.layers)), count)


def _load_configs(
    folder: Path, described: dict[str, Any], is_checkpoint: bool
) -> tuple[PreTrainedConfig, PreTrainedConfig]:
    """The whole model's config and its language model's, which are one object unless the file nests them."""
    outer = read_hf_config(folder, described)
    hf = outer.get_text_config()
    hf.tie_word_embeddings = getattr(outer, "tie_word_embeddings", False)  # the model that has the head decides
    if hf is outer:  # its class names the key under which it is usually nested, and vLLM's overrides follow that
        hf.base_config_key = ""
    check_rope_settings(described, hf, is_checkpoint)
    return outer, hf


def read_hf_config(folder: Path, described: dict[str, Any]) -> PreTrainedConfig:
    """The folder's config as transformers reads it. `described` is the content of its config.json."""
    _refuse_custom_code(described)
    if known_as := _ALIASES.get(described.get("model_type", "")):
        return CONFIG_MAPPING[known_as].from_dict(described | {"model_type": known_as})
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _refuse_custom_code(described: dict[str, Any]) -> None:
    if "auto_map" in described and described.get("model_type") not in (*CONFIG_MAPPING.keys(), *_ALIASES):
        raise ValueError("this model needs code from its own folder (auto_map), which is never run")
    for key, value in described.items():
        # For a name such as ORG/KERNEL, transformers downloads that repository and imports it.
        if key.endswith(("attn_implementation", "experts_implementation")) and "/" in str(value):
            raise ValueError(f"{key} = {value!r} names code on the hub, which is never run: delete that key")
        if key == "text_config" and value:
            _refuse_custom_code(value | {"model_type": described.get("model_type")})


def _require_implemented(outer: PreTrainedConfig, hf: PreTrainedConfig) -> None:
    for field, implemented in _FIXED_FIELDS.items():
        value = hf.rope_parameters.get(field, getattr(hf, field, getattr(outer, field, None)))
        if value not in (implemented, None):
            raise ValueError(f"{field} = {value!r} is not implemented; only {implemented!r} is")
    if (rope_type := hf.rope_parameters["rope_type"]) not in ROPE_TYPES:
        raise ValueError(
            f"the RoPE type {rope_type!r} is not implemented; the supported types are {', '.join(ROPE_TYPES)}"
        )
