"""The settings that differ from a checkpoint's, and which of them make the run another experiment."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_easyppo.config import Config, flatten
from megatron_easyppo.config.secrets import settings_without_secrets
from megatron_easyppo.config.values import names_mcp_servers
from megatron_easyppo.runs.sources import CODE_KEYS, Sources, edited_files, read_sources, split_name

_METHOD_KEYS = {
    "rollout.dynamic_sampling",
    *(f"advantage.{name}" for name in ("estimator", "gamma", "whiten")),
    *(f"actor.{name}" for name in ("loss", "averaging", "filter_truncated", "kl_in_reward")),
    *(f"critic.{name}" for name in ("loss", "filter_truncated", "noise_normalize", "spread")),
}
# Each is a term or a clip of a loss. To switch one on or off changes the method, but another size is only tuning.
_METHOD_SWITCHES = {
    *(f"actor.{name}" for name in ("dual_clip", "importance_cap", "kl_coef", "entropy_coef", "positive_example_coef")),
    "critic.value_clip",
    "replay_buffer.steps",
    "replay_buffer.train_actor",
}
# Choosing a loss or an estimator sets these keys too, so accepting that choice accepts them.
_SET_BY = {
    "actor.loss": ("actor.dual_clip", "actor.importance_cap"),
    "critic.loss": ("critic.value_clip",),
    "advantage.estimator": ("advantage.whiten", "actor.importance_cap"),
}
_REWARD_KEYS = {
    *(f"task.{name}" for name in ("reward", "math_rule", "reward_range", "truncated_reward")),
    *(f"task.{name}" for name in ("failure_reward", "reward_model")),
    *(f"advantage.{name}" for name in ("overlong_buffer_fraction", "overlong_penalty")),
    "data.answer_key",
}
_TASK_KEYS = {
    *(f"task.{name}" for name in ("name", "by_source", "max_turns", "max_turn_tokens", "max_observation_tokens")),
    *(f"task.{name}" for name in ("max_context_tokens", "compaction", "summary_request", "top_k", "args")),
    *(f"task.{name}" for name in ("tools", "max_calls")),
    *(f"data.{name}" for name in ("source_key", "apply_chat_template", "template_args")),
}
# What a run used, if its checkpoint is older than the key.
_BEFORE_THE_KEY_EXISTED: dict[str, Any] = {
    "task.math_rule": "equivalent",
    "task.args": {},
    "task.tools": [],
    "task.reward_model": None,
    "data.prompt_template": None,
    "data.template_args": {},
    "actor.lora_rank": 0,
    "critic.lora_rank": 0,
    "critic.own_layers": None,
    "critic.freeze": None,
    "replay_buffer.steps": 0,
    "data.weights": {},
}


@dataclass(frozen=True)
class Change:
    key: str
    description: str
    # The part of the experiment that has changed: "method", "reward" or "task". None for tuning, hardware and the like.
    part: str | None = None


def saved_settings(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's flattened config, with its secrets removed: the first release stored them in the clear."""
    return _BEFORE_THE_KEY_EXISTED | settings_without_secrets(manifest["config"])


def find_changes(manifest: dict[str, Any], config: Config) -> list[Change]:
    """Return each setting whose value or source files differ from the checkpoint's."""
    before, now = saved_settings(manifest), flatten(config)
    # If the checkpoint has no record of its sources, the best evidence is what their files hold today.
    saved = manifest["sources"] if "sources" in manifest else read_sources(before)
    present, changes = read_sources(now), []
    for key, new in now.items():
        old = new if key == "run.steps" and config.run.epochs else before.get(key, new)  # epochs set run.steps
        description = f"{key} was {old} and is now {new}"
        if key in CODE_KEYS and not _is_same_code(key, old, new, saved, present):
            if old == new and (edited := edited_files(key, saved, present)):
                description = f"the source of {key} has changed, in {', '.join(edited)}"
            changes.append(Change(key, description, _part_of_experiment(key, old, new, config)))
        elif old != new:
            has_only_moved = key in CODE_KEYS
            part = None if has_only_moved else _part_of_experiment(key, old, new, config)
            changes.append(Change(key, description, part))
    implied = {key for change in changes if change.part for key in _SET_BY.get(change.key, ())}
    return [replace(change, part=None) if change.key in implied else change for change in changes]


def _part_of_experiment(key: str, old: Any, new: Any, config: Config) -> str | None:
    if key.startswith("critic.") and not config.critic.loss and key != "critic.loss":
        return None
    if key in _METHOD_KEYS or (key in _METHOD_SWITCHES and bool(old) != bool(new)):
        return "method"
    if key in _REWARD_KEYS:
        return "reward"
    # A server may move, but it does not search or judge as the local files do.
    switches_server = key in ("task.retriever_url", "task.judge_url") and bool(old) != bool(new)
    return "task" if key in _TASK_KEYS or switches_server else None


def _is_same_code(key: str, old: Any, new: Any, saved: Sources, present: Sources) -> bool:
    """Whether two values of `key` name the same code.

    A file may move and be renamed. What counts is the function's name, and the content of its source files.
    """
    if isinstance(old, dict):  # the first pattern that matches wins, so the order counts
        return list(old) == list(new) and all(_is_same_code(key, old[name], new[name], saved, present) for name in old)
    if isinstance(old, list):
        return len(old) == len(new) and all(
            _is_same_code(key, *pair, saved, present) for pair in zip(old, new, strict=True)
        )
    if key == "task.tools" and names_mcp_servers(old) and names_mcp_servers(new):
        return True  # a server may move. The schemas of its tools are compared with the prompts.
    old_parts, new_parts = split_name(key, old), split_name(key, new)
    if not (old_parts and new_parts):
        return old == new
    (old_source, old_function), (new_source, new_function) = old_parts, new_parts
    if old_function != new_function:
        return False
    if not (old_files := saved.get(key, {}).get(old)):  # the old files are gone, so only the names can be compared
        return Path(old_source).name == Path(new_source).name
    return list(old_files.values()) == list(present[key][new].values())
