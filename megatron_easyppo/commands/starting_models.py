"""The models that a job starts from, checked before any GPU is taken."""

from importlib.util import find_spec
from pathlib import Path

import torch

from megatron_easyppo.cluster.hardware import fp8_hardware
from megatron_easyppo.config import Config
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.checkpoints import find_model, model_in
from megatron_easyppo.runs.fork import starting_checkpoint
from megatron_easyppo.sampling.vllm.speculation import require_an_mtp_head
from megatron_easyppo.trainer import fp8
from megatron_easyppo.trainer.layouts import check_critic, check_layout, check_servers
from megatron_easyppo.weights.folder import AnyModelFolder, ModelFolder
from megatron_easyppo.weights.trainable import Trainable


def open_actor(config: Config, on_gpus: bool) -> ModelFolder:
    if config.model.fp8 and on_gpus:
        fp8.check_hardware(config.model.fp8, *fp8_hardware())
    is_run = not Path(config.model.path, "config.json").exists()
    if is_run and (latest := model_in(config.model.path)) != config.model.path:  # its latest checkpoint may change
        raise UserError(
            f"model.path is a run folder: name a checkpoint, such as {latest}, or continue that run with run.fork"
        )
    model = ModelFolder.find(config.model.path)
    check_layout(model.architecture, config.parallel, config.model, "parallel")
    check_servers(model.architecture, config.rollout)
    _check_frozen_weights("actor", config, model)
    _require_kernels(model, on_gpus)
    _ = model.weights, model.stop_tokens
    require_an_mtp_head(model, config.rollout)
    return model


def open_for_sampling(config: Config, _on_gpus: bool) -> ModelFolder:
    """Open the model that `eval` samples from. A run folder stands for its latest checkpoint."""
    model = AnyModelFolder.find(model_in(config.model.path))
    if not model.architecture.is_foreign:
        check_servers(model.architecture, config.rollout)
        _ = model.weights
    _ = model.stop_tokens
    require_an_mtp_head(model, config.rollout)
    return model


def open_critic(config: Config, actor: ModelFolder, on_gpus: bool) -> ModelFolder | None:
    """Open the critic's starting model. Return None if that is the actor's, or if the method has no critic.

    A run's own checkpoint takes precedence over critic.path, which may be gone by then. If the critic has frozen
    weights, the checkpoint lacks them, so the result is the model that the critic first started from.
    """
    if not config.critic.loss:
        return None
    critic = None
    if saved := starting_checkpoint(config):
        own = ModelFolder(saved, critic=True)
        _require_same_head(own, config, f"begin a new run in another run.dir, perhaps from model.path={saved}")
        critic = own if own.is_separate_critic else None
        if critic and own.base:
            critic = find_model(config.critic.path, critic=True) if config.critic.path else own.base_folder
    elif config.critic.path:
        critic = find_model(config.critic.path, critic=True)
        if "step" in (critic.manifest or {}) and not critic.has_value_head:
            raise UserError(
                f"critic.path ({critic.root}) is from a method without a critic; "
                "to put a new value head on its actor, export the actor with `megatron-easyppo convert`"
            )
        _require_same_head(critic, config, "give critic.path a model without a value head")
        _require_same_tokens("critic.path", critic, actor)
    check_critic((critic or actor).architecture, actor.architecture, config)
    _check_frozen_weights("critic", config, critic or actor)
    _require_kernels(critic or actor, on_gpus)
    return critic


def open_evaluation_critic(config: Config, policy: ModelFolder, on_gpus: bool) -> ModelFolder:
    """Open eval.critic, which `eval` uses for best-of-n sampling."""
    critic = find_model(str(config.eval.critic), critic=True)
    if not critic.has_value_head:
        raise UserError(f"eval.critic ({critic.root}) has no trained critic: give a run of a method that has one")
    _require_same_tokens("eval.critic", critic, policy)
    longest = policy.architecture.longest_sequence(config)
    if (limit := critic.architecture.hf.max_position_embeddings) < longest:
        raise UserError(f"eval.critic has a max_position_embeddings of {limit}, but sequences reach {longest} tokens")
    check_layout(critic.architecture, config.parallel, config.model, "parallel")
    _require_kernels(critic, on_gpus)
    _ = critic.weights
    return critic


def _require_same_tokens(key: str, critic: ModelFolder, actor: ModelFolder) -> None:
    ours, theirs = actor.tokenizer.get_vocab(), critic.tokenizer.get_vocab()
    if different := sorted(ours.items() - theirs.items(), key=lambda item: item[1]):
        token, number = different[0]
        raise UserError(
            f"{key} ({critic.root}) has another tokenizer than model.path: {len(different)} tokens differ, "
            f"such as {token!r}, which is {number} for the actor and {theirs.get(token, 'unknown')} for the critic"
        )
    if critic.vocab_size < actor.vocab_size:
        raise UserError(f"{key} has only {critic.vocab_size} embeddings for the actor's {actor.vocab_size} tokens")


def starting_value_range(config: Config) -> list[float] | None:
    """Return the critic.value_range to train with. A trained categorical head may determine it."""
    if not config.value_bins:
        return config.critic.value_range
    if saved := starting_checkpoint(config):
        return _value_range_for(ModelFolder(saved, critic=True), config)
    if config.critic.path:
        return _value_range_for(find_model(config.critic.path, critic=True), config)
    return config.critic.value_range


def _value_range_for(critic: ModelFolder, config: Config) -> list[float] | None:
    """Return the critic.value_range that matches this critic's bins, unless the config sets one.

    A trained head whose bins cover only task.reward_range keeps those bins, even if a length penalty or a discount
    would widen the default range.
    """
    if config.critic.value_range or critic.value_bins == config.value_bins:
        return config.critic.value_range
    narrower = config.with_changes({"critic.value_range": config.task.reward_range})
    return narrower.critic.value_range if critic.value_bins == narrower.value_bins else None


def _require_same_head(critic: ModelFolder, config: Config, remedy: str) -> None:
    def described(bins: tuple[float, ...]) -> str:
        return f"{len(bins)} bins from {bins[0]:g} to {bins[-1]:g}" if bins else "a single value"

    needed = config.with_changes({"critic.value_range": _value_range_for(critic, config)}).value_bins
    if critic.has_value_head and critic.value_bins != needed:
        raise UserError(
            f"the critic in {critic.root} predicts {described(critic.value_bins)}, "
            f"but critic.loss={config.critic.loss} needs {described(needed)}: "
            f"use its critic.loss, critic.bins and task.reward_range (or critic.value_range), or {remedy}"
        )


def _check_frozen_weights(name: str, config: Config, model: ModelFolder) -> None:
    """Refuse to take frozen weights from another run's checkpoint.

    This run's checkpoints will not hold the frozen weights, so they must be in a folder that no other run deletes.
    """
    if not Trainable.of(name, config, model.architecture).is_whole and "step" in (model.manifest or {}):
        key, flag = ("critic.path", " --critic") if model.has_value_head else ("model.path", "")
        raise UserError(
            f"the {name} would keep its frozen weights in the checkpoint {model.root}, which its own run may delete. "
            f"Export that with `megatron-easyppo convert {model.root} FOLDER{flag}`, and set {key}=FOLDER"
        )


def _require_kernels(model: ModelFolder, on_gpus: bool) -> None:
    for block in model.architecture.blocks if on_gpus else ():
        libraries = block.gpu_libraries(torch.cuda.get_device_capability(0)[0])
        if missing := [package for module, package in libraries.items() if find_spec(module) is None]:
            raise UserError(
                f"on these GPUs, this model's {type(block).__name__} layers need {' and '.join(missing)}: "
                "run `make install-gpu`"
            )
