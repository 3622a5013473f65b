"""How configs and overrides combine. A later value wins, and some also remove earlier values that conflict."""

from dataclasses import dataclass
from typing import Any

_METHOD_KEYS = {"advantage.estimator", "actor.loss", "critic.loss"}
# A config that sets all of these says what the whole method is.
_OVERLAY_MARKS = {*_METHOD_KEYS, "actor.filter_truncated", "critic.noise_normalize", "critic.mini_batches"}
# The overlays of EasyPPO and plain PPO leave these to the user's own files.
_TUNING_KEYS = {
    *(f"advantage.{name}" for name in ("gamma", "lambda", "whiten")),
    *(f"actor.{name}" for name in ("mini_batches", "clip_low", "clip_high", "dual_clip", "kl_coef")),
    "critic.value_clip",
}
# A later overlay removes these from an earlier one. Anything else that a user has added to a copy stays.
_OVERLAY_KEYS = {
    *_OVERLAY_MARKS,
    *_TUNING_KEYS,
    *(f"rollout.{name}" for name in ("dynamic_sampling", "max_refills")),
    *(f"advantage.{name}" for name in ("overlong_buffer_fraction", "overlong_penalty", "vapo_alpha", "vtrace_caps")),
    *(f"actor.{name}" for name in ("averaging", "epochs", "kl_in_reward", "importance_cap", "positive_example_coef")),
    *(f"actor.{name}" for name in ("abc_bounds", "sapo_temperatures", "gate_divergence")),
    *(f"critic.{name}" for name in ("filter_truncated", "bins", "sigma_bins")),
}
# GSPO clips the ratio of a whole response, which stays far nearer to 1 than this. PPO's clips are wider.
_NARROWEST_TOKEN_CLIP = 0.05
_PRECISION_KEYS = ("model.fp8", "rollout.fp8", "rollout.vllm_args")
_DEFAULT = object()  # a value that resets its key to the default, whatever earlier layers have set


@dataclass(frozen=True)
class Layer:
    """One config file, or all of the overrides."""

    origin: str
    settings: dict[str, Any]  # by dotted key

    @property
    def is_overlay(self) -> bool:
        """Whether this is a method's overlay. The content decides, so a moved or extended copy is one too."""
        return self.settings.keys() >= _OVERLAY_MARKS

    @property
    def describes_a_job(self) -> bool:
        """Whether this also sets a model or data, as a run's saved config does. Its tuning is then the user's own."""
        return any(key.startswith(("model.", "data.")) for key in self.settings)


def merge(files: list[Layer], overrides: Layer) -> dict[str, tuple[Any, str]]:
    """The value and the origin of each key that is set."""
    merged: dict[str, tuple[Any, str]] = {}
    for layer in [*map(_with_adaptive_defaults, _without_replaced_methods(files)), overrides]:
        for key in _outdated_keys(layer.settings, {key: value for key, (value, _) in merged.items()}):
            merged.pop(key, None)
        for key, value in layer.settings.items():
            if value is _DEFAULT:
                merged.pop(key, None)
            else:
                merged[key] = value, layer.origin
    return merged


def _without_replaced_methods(files: list[Layer]) -> list[Layer]:
    """Before each overlay, remove the earlier overlays' keys, and the tuning of files that name another method."""
    kept: list[Layer] = []
    for layer in files:
        if layer.is_overlay:
            kept = [_before_overlay(earlier, layer) for earlier in kept]
        kept.append(layer)
    return kept


def _before_overlay(earlier: Layer, overlay: Layer) -> Layer:
    named = earlier.settings.keys() & _METHOD_KEYS
    names_another_method = any(earlier.settings[key] != overlay.settings[key] for key in named)
    removed = _TUNING_KEYS if names_another_method else set()
    if earlier.is_overlay and not earlier.describes_a_job:
        needs_one_sample = earlier.settings["actor.loss"] == "flash_reinforce"
        removed = _OVERLAY_KEYS | ({"rollout.samples_per_prompt"} if needs_one_sample else set())
    return Layer(earlier.origin, {key: value for key, value in earlier.settings.items() if key not in removed})


def _with_adaptive_defaults(layer: Layer) -> Layer:
    """Where an overlay gives a key its usual value, the default holds, since that adapts to the job.

    A null cap says that the method has none of its own, not that FP8 should go uncorrected. A value clip of 0.2 is
    meant for rewards of the usual size.
    """
    if not layer.is_overlay or layer.describes_a_job:
        return layer
    usual = {"actor.importance_cap": None, "critic.value_clip": 0.2}
    reset = {key: _DEFAULT for key, value in usual.items() if layer.settings.get(key, _DEFAULT) == value}
    return Layer(layer.origin, layer.settings | reset)


def _outdated_keys(new: dict[str, Any], earlier: dict[str, Any]) -> list[str]:
    """Return the keys whose earlier values would overrule the new settings, or would not suit them."""
    outdated = []
    if "model.recompute_activations" in new:  # all or nothing, in place of an earlier config's count
        outdated.append("model.recompute_layers")
    if "run.steps" in new:  # which run.epochs would otherwise overrule
        outdated.append("run.epochs")
    whole_values = tuple(f"{key}." for key in new)  # such as task.args, in place of an earlier task.args.NAME
    outdated += [key for key in earlier if key.startswith(whole_values)]
    was_gspo = earlier.get("actor.loss") == "gspo"
    if new.get("actor.loss") in ("ppo", "gspo") and (is_gspo := new["actor.loss"] == "gspo") != was_gspo:
        for key in ("actor.clip_low", "actor.clip_high"):
            is_for_tokens = isinstance(clip := earlier.get(key), int | float) and clip >= _NARROWEST_TOKEN_CLIP
            if is_for_tokens == is_gspo:
                outdated.append(key)
        if is_gspo and earlier.get("actor.averaging") == "token_mean":
            outdated.append("actor.averaging")
    changes_precision = any(new.get(key) and new[key] != earlier.get(key) for key in _PRECISION_KEYS)
    if changes_precision and earlier.get("actor.importance_cap") is None:  # as a run's saved config spells it out
        outdated.append("actor.importance_cap")
    return outdated
