"""The `convert` command, which converts a model from Hugging Face's format to Megatron's, or back."""

import logging
import warnings
from pathlib import Path

from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.checkpoints import find_model
from megatron_easyppo.trainer.libraries import hide_gpu_libraries
from megatron_easyppo.weights.convert import convert, export_adapter
from megatron_easyppo.weights.folder import MANIFEST, ModelFolder

log = logging.getLogger(__name__)


def convert_model(
    name: str, destination: Path, critic: bool, wanted_format: str | None, verify: bool, base: str | None = None
) -> None:
    source = find_model(name, critic)
    if base and not source.base:
        raise UserError(
            f"--base is for a checkpoint with LoRA adapters or frozen layers, but {source.root} holds all of its "
            "weights: leave --base out"
        )
    if base:
        source.base_folder = find_model(base, source.is_separate_critic)
    if critic and not (source.manifest and source.has_value_head):
        raise UserError(f"{source.root} has no critic: only the checkpoints of a method with a critic do")
    result = "hf" if source.manifest else "megatron"
    if wanted_format not in (None, result):
        raise UserError(f"{name} is already in the {wanted_format} format")
    convert(source, destination.resolve(), compare_logits if verify else None)
    print(f"wrote {destination} in the {result} format, from {source.root}")


def convert_adapter(name: str, destination: Path) -> None:
    source = find_model(name)
    export_adapter(source, destination.resolve())
    print(f"wrote {destination} in peft's format, from {source.root}")
    if source.base and Path(source.base.path, MANIFEST).exists():
        log.warning(
            "the adapter's base model, %s, is in Megatron's format: convert that too for peft or vLLM", source.base.path
        )


def compare_logits(hf: Path, megatron: ModelFolder) -> None:
    hide_gpu_libraries()
    with warnings.catch_warnings(action="ignore"):  # Megatron warns of each GPU library that it does not find
        from megatron_easyppo.trainer.comparison import require_same_logits

        log.info("Megatron's logits are within %.1e of transformers'", require_same_logits(hf, megatron))
