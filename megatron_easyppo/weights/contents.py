"""Folders that look like a language model and hold something else: an unmerged adapter, or a classifier."""

import re
from pathlib import Path
from typing import Any

from megatron_easyppo.errors import UserError

CRITIC_CLASS = "ForTokenClassification"  # how the name of an exported critic's class ends
REWARD_MODEL_CLASS = "ForSequenceClassification"
ADAPTER_CONFIG = "adapter_config.json"

_SCORING_CLASS = re.compile(r"Classification|Reward|QuestionAnswering")


def refuse_adapter(folder: Path) -> None:
    """Raise if the folder holds a PEFT adapter. Any weights beside it are usually those of its untuned base model."""
    patterns = [f"{depth}{name}" for depth in ("", "*/", "*/*/") for name in (ADAPTER_CONFIG, "adapter_model.*")]
    if not (found := next((path for pattern in patterns for path in sorted(folder.glob(pattern))), None)):
        return
    base = folder if found.parent != folder and (folder / "config.json").exists() else "BASE_MODEL"
    raise UserError(
        f"{folder} holds a PEFT adapter ({found.relative_to(folder)}), such as a LoRA, which would not be applied. "
        "Merge it into its base model with the peft package, and use the folder `merged`:\n"
        f'  base = transformers.AutoModelForCausalLM.from_pretrained("{base}")\n'
        f'  peft.PeftModel.from_pretrained(base, "{found.parent}").merge_and_unload().save_pretrained("merged")\n'
        f'  transformers.AutoTokenizer.from_pretrained("{base}").save_pretrained("merged")\n'
        "If the folder's own weights are the ones that you want, use a copy of it without the adapter"
    )


def class_name(described: dict[str, Any]) -> str:
    """The transformers class that saved the model whose config.json is `described`."""
    return str((described.get("architectures") or [""])[0])


def is_classifier(described: dict[str, Any]) -> bool:
    """Whether it has a linear head named `score`, which can serve as a value head."""
    return class_name(described).endswith((CRITIC_CLASS, REWARD_MODEL_CLASS))


def head_has_bias(described: dict[str, Any]) -> bool:
    return class_name(described).endswith(CRITIC_CLASS) and described.get("token_classification_bias", True)


def require_language_model(folder: Path, described: dict[str, Any]) -> None:
    if _SCORING_CLASS.search(name := class_name(described)):
        raise UserError(
            f"{folder} holds a classifier, reward model or critic ({name}), which has no head that writes text. "
            "model.path and `convert` take a causal language model; a classifier with one output can be critic.path"
        )


def require_critic(folder: Path, described: dict[str, Any], value_bins: int) -> None:
    """Raise if a critic cannot start from this model. `value_bins` is 0 unless it is an exported critic with bins."""
    name, takes = class_name(described), "critic.path takes a causal language model, or a classifier with one output"
    if is_classifier(described):
        outputs = len(described.get("id2label") or ()) or described.get("num_labels", 2)  # transformers' default
        if outputs != (value_bins or 1):
            raise UserError(f"{folder} holds a classifier with {outputs} outputs ({name}); {takes}")
    elif _SCORING_CLASS.search(name):
        raise UserError(f"{folder} holds a model with a head of its own design ({name}); {takes}")
