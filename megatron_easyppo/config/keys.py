"""The keys that a config can set, and the advice for one that it cannot."""

import difflib
import re
from typing import Any

from megatron_easyppo.config import verl
from megatron_easyppo.config.schema import Config
from megatron_easyppo.config.sections import ParallelConfig

KEYS = [
    f"{section}.{field.alias or name}"
    for section, model in Config.model_fields.items()
    for name, field in model.annotation.model_fields.items()  # type: ignore[union-attr]
]
# This key has keys of its own. They merge one by one, like a section's.
CRITIC_LAYOUT = "critic.parallel"
_LAYOUT_KEYS = [f"{CRITIC_LAYOUT}.{name}" for name in ParallelConfig.model_fields]
# These are mappings. `KEY=...` replaces a whole one, and `KEY.NAME=...` one of its entries.
_ENTRY_KEY = re.compile(r"(task\.args|data\.template_args)(\.[^.]+){1,8}|data\.weights\.[^.]+")
_MIN_SIMILARITY = 0.75  # at which one name is taken for a misspelling of another


def is_known(key: str) -> bool:
    return key in KEYS or key in _LAYOUT_KEYS or bool(_ENTRY_KEY.fullmatch(key))


def advice(key: str, value: Any = None) -> str:
    """Return a hint for an unknown key. If the key is from a verl YAML file, `value` holds its nested rest."""
    key = whole = key[:80]
    while isinstance(value, dict) and value:
        name, value = next(iter(value.items()))
        whole = f"{whole}.{name!s:.80}"
    if ours := verl.counterpart(whole):
        return f"verl's {whole} is {ours} here, and docs/verl.md says where their meanings differ"
    if whole == "algorithm":
        return "a method is a config of its own, which you name after yours, such as algorithm/grpo"
    section = key.rpartition(".")[0]
    if "." in whole and whole.partition(".")[0] in verl.SECTIONS:
        return "docs/verl.md lists the settings of verl that have a counterpart here"
    if guess := _nearest(key.lower()):
        return f"did you mean {guess}?"
    if names := [name for own, _, name in (known.rpartition(".") for known in KEYS + _LAYOUT_KEYS) if own == section]:
        return f"the keys of {section} are {', '.join(names)}"
    return f"the sections are {', '.join(Config.model_fields)}, and docs/configuration.md lists their keys"


def _nearest(key: str) -> str | None:
    """Return the known key that `key` most likely misspells, if there is one.

    Sections and names are compared separately, since a common section would make any two keys look alike.
    """
    section, _, name = key.rpartition(".")
    candidates = KEYS + _LAYOUT_KEYS if section else [*Config.model_fields, *KEYS]

    def similarity(first: str, second: str) -> float:
        return difflib.SequenceMatcher(None, first, second).ratio()

    scores = {}
    for known in candidates:
        known_section, _, known_name = known.rpartition(".")
        of_names, of_sections = similarity(name, known_name), similarity(section, known_section)
        if of_names == 1 or (of_names >= _MIN_SIMILARITY and (of_sections >= _MIN_SIMILARITY or not section)):
            scores[known] = of_names + of_sections
    return max(scores, key=scores.__getitem__, default=None)
