"""From YAML files and `key=value` overrides to a checked Config, and back."""

import difflib
import glob
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import ValidationError

from megatron_easyppo.config.schema import Config
from megatron_easyppo.config.sections import ParallelConfig
from megatron_easyppo.errors import UserError

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the shipped configs inside the package; a checkout holds them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

KEYS = [
    f"{section}.{field.alias or name}"
    for section, model in Config.model_fields.items()
    for name, field in model.annotation.model_fields.items()  # type: ignore[union-attr]
]
OVERRIDE_FORM = "a setting is one word with nothing in front, as in run.steps=10"
# The one key that has keys of its own. They merge one by one, like a section's.
_CRITIC_LAYOUT = "critic.parallel"
_LAYOUT_KEYS = [f"{_CRITIC_LAYOUT}.{name}" for name in ParallelConfig.model_fields]
_METHOD_KEYS = {"advantage.estimator", "actor.loss", "critic.loss"}
# An override of these is taken as typed: as YAML, `run.dir=2024` would be a number and `a #1` would lose its end.
_TEXT_KEYS = {
    *(f"run.{name}" for name in ("dir", "fork", "replay", "wandb_project")),
    "model.path",
    "critic.path",
    *(f"task.{name}" for name in ("name", "reward", "corpus", "problems_dir", "testlib", "python")),
    *(f"data.{name}" for name in ("train", "eval", "prompt_key", "prompt_template", "answer_key", "source_key")),
    *_METHOD_KEYS,
}
# The overlays of EasyPPO and plain PPO leave these to the user's own files.
_TUNING_KEYS = {
    *(f"advantage.{name}" for name in ("gamma", "lambda", "whiten")),
    *(f"actor.{name}" for name in ("mini_batches", "clip_low", "clip_high", "dual_clip", "kl_coef")),
    "critic.value_clip",
}
# Keys of these would get a suggestion that sounds right, such as actor.epochs for trainer.total_epochs.
_VERL_SECTIONS = ("actor_rollout_ref.", "algorithm.", "trainer.")


class _Loader(yaml.SafeLoader):
    """YAML in which a repeated key is an error and `1e-6` is a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value} is repeated", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that _Loader would read as numbers."""


for _dialect in (_Loader, _Dumper):
    _dialect.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)


def load_config(arguments: Sequence[str], purpose: Literal["train", "eval", "check", "plan"] = "train") -> Config:
    """Merge the configs among `arguments` from left to right, then apply the overrides among them."""
    overrides = [word for word in arguments if _is_override(word)]
    layers = _read_files([name for name in arguments if name not in overrides])
    layers.append(("the command line", _known_settings(map(_read_override, overrides), "the command line")))

    sections: dict[str, dict[str, Any]] = {section: {} for section in Config.model_fields}
    origins = {}
    for origin, settings in layers:
        if "model.recompute_activations" in settings:  # all or nothing, in place of an earlier config's count
            sections["model"].pop("recompute_layers", None)
        for key, value in settings.items():
            section, name, *inner = key.split(".")
            if inner:
                earlier = sections[section].get(name)
                value = (earlier if isinstance(earlier, dict) else {}) | {inner[0]: value}
            sections[section][name] = value
            origins[key] = origin
    if purpose == "check" and "train" not in sections["data"] and sections["data"].get("eval"):
        purpose = "eval"
    if purpose == "eval":  # the evaluation files are then the only ones read
        if not sections["data"].get("eval"):
            raise UserError("data.eval is required")
        sections["data"]["train"], origins["data.train"] = sections["data"]["eval"], origins["data.eval"]
    elif purpose == "plan":  # which reads no data
        sections["data"].setdefault("train", "-")
    try:
        config = Config.model_validate(sections)
    except ValidationError as error:
        raise UserError("\n".join(_explain(problem, origins) for problem in error.errors())) from None
    _anchor_paths(config)
    return config


def names_settings(word: str) -> bool:
    """Whether a word that could also name a new folder was meant as a config or an override, perhaps misspelt."""
    if _is_override(word) or word.endswith((".yaml", ".yml")) or user_path(word).is_file():
        return True
    if word in _shipped_configs() or (user_path(word) / "config.yaml").is_file():
        return True
    return not user_path(word).is_dir() and bool(difflib.get_close_matches(word, _shipped_configs(), cutoff=0.8))


def _is_override(word: str) -> bool:
    return bool(re.match(r"[\w.-]+=", word)) and not Path(word).is_file()


def _shipped_configs() -> list[str]:
    return sorted(str(path.relative_to(SHIPPED).with_suffix("")) for path in SHIPPED.rglob("*.yaml"))


def dump_config(config: Config) -> str:
    return yaml.dump(config.model_dump(), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def flatten(config: Config) -> dict[str, Any]:
    return {f"{section}.{name}": value for section, keys in config.model_dump().items() for name, value in keys.items()}


def user_path(name: str) -> Path:
    try:
        return Path(name).expanduser()
    except RuntimeError:
        raise UserError(f"{name}: there is no such user") from None


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from None


def _read_files(names: list[str]) -> list[tuple[str, dict[str, Any]]]:
    """An overlay leaves nothing of another method: no earlier overlay, and no tuning from a file that names one."""
    layers: list[tuple[str, dict[str, Any]]] = []
    overlay: dict[str, Any] = {}
    for name in names:
        path = _find_file(name)
        if not isinstance(content := _parse(path.read_bytes(), name), dict | None):
            raise UserError(f"{name} must map sections to their keys, as in `run: {{steps: 10}}`")
        settings = _known_settings((content or {}).items(), name)
        if path.parent.samefile(SHIPPED / "algorithm"):
            overlay.clear()
            overlay = settings
            for _, earlier in layers:
                if any(earlier[key] != overlay[key] for key in earlier.keys() & overlay.keys() & _METHOD_KEYS):
                    for key in _TUNING_KEYS:
                        earlier.pop(key, None)
        layers.append((name, settings))
    return layers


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
    if key in _TEXT_KEYS and text != "null" and not text.startswith("["):
        return key, text
    return key, _parse(text, word)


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
        if isinstance(layout := dict(pairs).get(_CRITIC_LAYOUT), dict) and layout:
            pairs.remove((_CRITIC_LAYOUT, layout))
            pairs += [(f"{_CRITIC_LAYOUT}.{name}", size) for name, size in layout.items()]
        for key, value in pairs:
            if key not in KEYS + _LAYOUT_KEYS:
                raise UserError(f"{origin}: unknown key {key}; {_advice(key)}")
            if key in settings:
                raise UserError(f"{origin}: the key {key} is repeated")
            settings[key] = value
    return settings


def _advice(key: str) -> str:
    if key.startswith(_VERL_SECTIONS):
        return "docs/verl.md translates verl's settings"
    if key == "algorithm":
        return "a method is a config of its own, which you name after yours, such as algorithm/grpo"
    return f"did you mean {_nearest(key)}?"


def _nearest(key: str) -> str:
    if key.startswith(f"{_CRITIC_LAYOUT}."):
        return difflib.get_close_matches(key.lower(), _LAYOUT_KEYS, n=1, cutoff=0)[0]
    same_name = [known for known in KEYS if known.endswith("." + key.rpartition(".")[2])]
    candidates = same_name or (KEYS if "." in key else [*Config.model_fields, *KEYS])
    return difflib.get_close_matches(key.lower(), candidates, n=1, cutoff=0)[0]


def _explain(problem: Any, origins: dict[str, str]) -> str:
    key = ".".join(problem["loc"][:2])
    key = ".".join(problem["loc"]) if key == _CRITIC_LAYOUT else key
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing":
        return f"{key} is required"
    return f"{origins[key]}: {key} = {problem['input']!r}: {reason}" if key else reason


def _anchor_paths(config: Config) -> None:
    """Make the user's paths absolute, so that the saved config works from any folder."""

    def absolute(name: str) -> str:
        return os.path.abspath(user_path(name))  # noqa: PTH100 (resolve() would rename a linked file)

    def absolute_if_present(name: str) -> str:
        return absolute(name) if user_path(name).exists() else name

    def data_entry(entry: str) -> str:
        if glob.has_magic(entry) and not entry.startswith("hf://") and not user_path(entry).exists():
            return str(Path(glob.escape(str(Path.cwd()))) / user_path(entry))
        return absolute_if_present(entry)

    def function_path(name: str) -> str:
        """A module in the working directory is named by its file, as the ranks do not import from there."""
        module, _, function = name.rpartition(":" if ":" in name else ".")
        file = module if module.endswith(".py") else f"{module}.py"
        return f"{absolute(file)}:{function}" if module and user_path(file).is_file() else name

    config.advantage.estimator, config.actor.loss = map(function_path, (config.advantage.estimator, config.actor.loss))
    config.critic.loss = config.critic.loss and function_path(config.critic.loss)
    config.run.dir = absolute(config.run.dir)
    config.run.fork, config.run.replay = (name and absolute(name) for name in (config.run.fork, config.run.replay))
    config.model.path = absolute_if_present(config.model.path)
    config.critic.path = config.critic.path and absolute_if_present(config.critic.path)
    data, task = config.data, config.task
    data.train, data.eval, task.corpus = (
        list(map(data_entry, files)) for files in (data.train, data.eval, task.corpus)
    )
    task.name = function_path(task.name)
    task.by_source = {source: function_path(name) for source, name in task.by_source.items()}
    task.problems_dir, task.testlib = (name and absolute(name) for name in (task.problems_dir, task.testlib))
    task.python = absolute(task.python) if "/" in task.python else task.python
    if config.task.reward:
        file, colon, function = config.task.reward.rpartition(":")
        config.task.reward = absolute_if_present(file) + colon + function if file else absolute_if_present(function)
