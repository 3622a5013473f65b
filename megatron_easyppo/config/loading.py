"""From YAML files and `key=value` overrides to a checked Config, and back."""

import difflib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from megatron_easyppo.config.dialect import MAX_BYTES, TEXT_KEYS, dump, parse
from megatron_easyppo.config.keys import CRITIC_LAYOUT, KEYS, advice, is_known
from megatron_easyppo.config.layers import Layer, merge
from megatron_easyppo.config.paths import user_path, with_absolute_paths
from megatron_easyppo.config.schema import Config
from megatron_easyppo.config.secrets import PLACEHOLDER, holds_placeholder, settings_without_secrets
from megatron_easyppo.errors import UserError

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the shipped configs inside the package; a checkout holds them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

OVERRIDE_FORM = "a setting is one word with nothing in front, as in run.steps=10"
_LIST_KEYS = ("data.train", "data.eval", "task.corpus")  # lists that also accept a single text

# "stored" is for reading a run's saved config, which nothing is started from.
type Purpose = Literal["train", "eval", "check", "plan", "stored"]


def load_config(arguments: Sequence[str], purpose: Purpose = "train") -> Config:
    """Merge the configs among `arguments` from left to right, then apply the overrides among them."""
    words = [word for word in arguments if _is_override(word)]
    files = [_read_file(name) for name in arguments if name not in words]
    overrides = Layer("the command line", _known_settings(map(_read_override, words), "the command line"))

    merged = merge(files, overrides)
    settings = {key: value for key, (value, _) in merged.items()}
    origins = {key: origin for key, (_, origin) in merged.items()}
    problems = [f"{key} is required" for key in _missing_data(settings, purpose)]
    try:
        config = with_absolute_paths(Config.from_settings(settings, origins))
    except UserError as error:
        problems.insert(0, str(error))
    if problems:
        raise UserError("\n".join(problems))
    if purpose not in ("plan", "stored"):
        _require_ready_to_start(config)
    return config


def _missing_data(settings: dict[str, Any], purpose: Purpose) -> list[str]:
    if purpose in ("plan", "stored"):  # these read no data
        return []
    is_for_eval = purpose == "eval" or (purpose == "check" and settings.get("data.eval"))
    key = "data.eval" if is_for_eval else "data.train"
    return [] if settings.get(key) else [key]


def _require_ready_to_start(config: Config) -> None:
    for key in config.run.accept_changes:
        if key not in KEYS:
            raise UserError(f"run.accept_changes: unknown key {key:.80}; {advice(key)}")
    for key, value in _by_key(config).items():
        if holds_placeholder(value):
            raise UserError(f"{key} holds {PLACEHOLDER}, as a saved config keeps no key or password: give {key} again")
    reward = config.task.truncated_reward
    if reward is not None and not config.task.is_in_range(reward):
        raise UserError(
            f"task.truncated_reward ({reward:g}) lies outside task.reward_range {config.task.reward_range}, which "
            "sets the critic's scale and also the built-in tasks' rewards: change one of them"
        )


def names_settings(word: str) -> bool:
    """Whether a word that could also name a new folder was meant as a config or an override, perhaps misspelt."""
    if _is_override(word) or word.endswith((".yaml", ".yml")) or user_path(word).is_file():
        return True
    if word in _shipped_configs() or (user_path(word) / "config.yaml").is_file():
        return True
    return not user_path(word).is_dir() and bool(difflib.get_close_matches(word, _shipped_configs(), cutoff=0.8))


def _is_override(word: str) -> bool:
    return bool(re.match(r"[\w.-]+=", word)) and not os.path.isfile(word)  # noqa: PTH113 (Path raises for a long word)


def _shipped_configs() -> list[str]:
    return sorted(str(path.relative_to(SHIPPED).with_suffix("")) for path in SHIPPED.rglob("*.yaml"))


def dump_config(config: Config) -> str:
    """Return the config as YAML that `load_config` reads, without API keys and passwords."""
    settings = flatten(config)
    return dump(
        {
            section: {name: settings[f"{section}.{name}"] for name in keys}
            for section, keys in config.model_dump().items()
        }
    )


def flatten(config: Config) -> dict[str, Any]:
    """Return the config's values by dotted key, without API keys and passwords, for storing and showing."""
    return settings_without_secrets(_by_key(config))


def _by_key(config: Config) -> dict[str, Any]:
    return {f"{section}.{name}": value for section, keys in config.model_dump().items() for name, value in keys.items()}


def _read_file(name: str) -> Layer:
    with _find_file(name).open("rb") as file:
        content = parse(file.read(MAX_BYTES + 1), name)
    if not isinstance(content, dict | None):
        raise UserError(f"{name} must map sections to their keys, as in `run: {{steps: 10}}`")
    return Layer(name, _known_settings((content or {}).items(), name))


def _find_file(name: str) -> Path:
    for path in (user_path(name), SHIPPED / f"{name.removesuffix('.yaml')}.yaml"):
        if path.is_file():
            if path.suffix in (".jsonl", ".parquet", ".csv", ".py"):
                key = "task.reward" if path.suffix == ".py" else "data.train"
                raise UserError(f"{name} is not a YAML config; did you mean {key}={name}?")
            return path
    if (saved := user_path(name) / "config.yaml").is_file():
        raise UserError(f"{name} is a run folder; its settings are in {saved}")
    if name in KEYS or name.startswith("+"):
        raise UserError(f"{name}: {OVERRIDE_FORM}")
    if name.endswith((".yaml", ".yml")):
        raise UserError(f"the config {user_path(name).absolute()} does not exist")
    shipped = _shipped_configs()
    if f"algorithm/{name}" in shipped:
        raise UserError(f"{name} is not a file; did you mean algorithm/{name}?")
    raise UserError(f"{name} is not a file, a key=value override or a shipped config ({', '.join(shipped)})")


def _read_override(word: str) -> tuple[str, Any]:
    key, text = word.split("=", 1)
    if key in TEXT_KEYS and text != "null" and not (key in _LIST_KEYS and text.startswith("[")):
        return key, text
    is_shown = len(word) < 80 and not key.startswith("task.args")  # task.args may hold an API key
    return key, parse(text, word if is_shown else key, key)


def _known_settings(entries: Iterable[tuple[Any, Any]], origin: str) -> dict[str, Any]:
    """One layer's values by dotted key."""
    settings = {}
    for head, content in entries:
        if head not in Config.model_fields:
            pairs = [(str(head), content)]
        elif isinstance(content, dict | None):
            pairs = [(f"{head}.{name}", value) for name, value in (content or {}).items()]
        else:
            example = next(key for key in KEYS if key.startswith(f"{head}."))
            raise UserError(f"{origin}: {head} is a section; set one of its keys, such as {example}")
        if isinstance(layout := dict(pairs).get(CRITIC_LAYOUT), dict) and layout:
            pairs.remove((CRITIC_LAYOUT, layout))
            pairs += [(f"{CRITIC_LAYOUT}.{name}", size) for name, size in layout.items()]
        for key, value in pairs:
            if not is_known(key):
                raise UserError(f"{origin}: unknown key {key:.80}; {advice(key, value)}")
            if key in settings:
                raise UserError(f"{origin}: the key {key} is repeated")
            settings[key] = value
    return settings
