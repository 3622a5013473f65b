"""What `plan` prints."""

import json
import math
from typing import Any

from megatron_easyppo.cluster.placement import PLAN_HINT
from megatron_easyppo.commands.plan.planner import Planner
from megatron_easyppo.config import flatten
from megatron_easyppo.episodes.archive import RECENT_STEPS
from megatron_easyppo.errors import UserError
from megatron_easyppo.trainer.memory import ADAM_BYTES, GIB, batch_routing_bytes, number_bytes, replay_buffer_bytes

_LAYOUTS_SHOWN = 8


def summarise(planner: Planner) -> dict[str, Any]:
    config, rollout, given = planner.config, planner.config.rollout, flatten(planner.config)
    layouts: list[dict[str, Any]] = [
        {
            "overrides": [f"{key}={json.dumps(value)}" for key, value in overrides.items() if value != given[key]],
            "gpu_bytes": estimate.gpu_bytes,
            "host_bytes": estimate.host_bytes,
        }
        for overrides, estimate in planner.layouts_that_fit()
    ]
    try:
        estimate = planner.estimate(config)
    except UserError as error:
        advice = f"\nOn {sum(planner.nodes)} GPUs this fits: {' '.join(layouts[0]['overrides'])}" if layouts else ""
        raise UserError(f"{str(error).removesuffix(PLAN_HINT)}{advice}") from None

    responses, ranks = config.responses_per_step, len(estimate.placement.ranks)
    models: dict[str, dict[str, Any]] = {}
    for name, update in config.updates.items():
        layout = config.layouts.get(f"{name}.parallel", config.parallel)
        is_replayed = bool(config.replay_buffer.steps) and (name == "critic" or config.replay_buffer.train_actor)
        per_step = update.mini_batches * update.epochs * (1 + is_replayed)
        steps = max(0, config.run.steps - (config.critic_only_steps if name == "actor" else 0))
        models[name] = {
            "parameters": planner.models[name].parameters,
            "trained_parameters": planner.models[name].trained_parameters,
            "layout": layout.model_dump() | {"data": ranks // layout.replica_ranks},
            "updates_per_step": per_step,
            "responses_per_update": responses / update.mini_batches,
            "micro_batches_per_update": estimate.trainer.micro_batches[name],
            "updates": per_step * steps,
        }
    longest = planner.actor.architecture.longest_sequence(config)
    checkpoint = ADAM_BYTES * sum(model["trained_parameters"] for model in models.values())
    checkpoint += int(replay_buffer_bytes(planner.actor, config)) + planner.actor.carried_bytes
    routing = batch_routing_bytes(planner.actor, config)
    saved_batches = config.run.steps if config.run.save_rollouts else RECENT_STEPS * (config.guard.action != "ignore")
    # An old checkpoint is deleted only after a new one is complete. The guard may pin one, and the best is kept.
    kept_checkpoints = config.run.keep_last + 1 + (config.guard.action != "ignore") + config.run.keep_best
    exports = math.ceil(config.run.steps / config.run.export_every) if config.run.export_every else 0
    return {
        "fits": not estimate.problems,
        "problems": estimate.problems,
        "hardware": {
            "gpu": planner.gpu,
            "gpu_bytes": planner.capacity,
            "host_bytes": planner.host_capacity,
            "gpus": sum(planner.nodes),
            "nodes": len(planner.nodes),
        },
        **models,
        **({"reward_model": {"parameters": planner.reward_model.parameters}} if planner.reward_model else {}),
        "rollout": {
            "steps": config.run.steps,
            "epochs": config.run.epochs,
            "prompts_per_step": rollout.prompts_per_step,
            "responses_per_step": responses,
            "longest_sequence_tokens": longest,
            "servers": len(estimate.placement.servers),
            "cached_sequences": estimate.cached_sequences,
            "routing_bytes": routing,
        },
        "gpu_bytes": estimate.gpu_bytes,
        "host_bytes": estimate.host_bytes,
        "recompute_layers": planner.fewest_recomputed_layers({}),
        "checkpoint_bytes": checkpoint,
        "disk_bytes": checkpoint * kept_checkpoints
        + exports * planner.actor.parameters * number_bytes(config)
        + saved_batches * routing * 4 // 3,  # in base64
        "layouts": layouts,
    }


def as_text(summary: dict[str, Any]) -> str:
    hardware, rollout = summary["hardware"], summary["rollout"]
    lines = [
        f"{hardware['gpus']} x {hardware['gpu']} ({_gib(hardware['gpu_bytes'])}) on {hardware['nodes']} node(s)",
        "",
        f"rollout  {rollout['steps']} steps of {rollout['prompts_per_step']} prompts and "
        f"{rollout['responses_per_step']} responses, up to {rollout['longest_sequence_tokens']:,} tokens in a sequence",
        f"         {rollout['servers']} vLLM server(s); a cache holds {rollout['cached_sequences']} such sequences",
    ]
    if rollout["epochs"]:
        lines += ["         run.epochs will decide the real number of steps, once the data has been read"]
    if rollout["routing_bytes"]:
        lines += [f"         the experts that the sampler chose take {_gib(rollout['routing_bytes'])} for a batch"]
    for name in filter(summary.get, ("actor", "critic")):
        model, passes = summary[name], summary[name]["micro_batches_per_update"]
        sizes = " x ".join(f"{kind} {size}" for kind, size in model["layout"].items() if size > 1) or "one rank"
        trained = model["trained_parameters"]
        lines += [
            f"{name:9}{model['parameters']:,} parameters"
            + (f"; {sizes}" if trained == model["parameters"] else f", and {trained:,} that train; {sizes}"),
            f"         {model['updates_per_step']} update(s) a step and {model['updates']} in all, each on "
            f"{model['responses_per_update']:g} responses in {passes} micro-batch(es) a rank",
        ]
    if "reward_model" in summary:
        lines += [f"reward   {summary['reward_model']['parameters']:,} parameters; a whole copy on each rank"]
    lines += [
        "",
        f"GPU      {_phases(summary)}",
        *_recomputation(summary["recompute_layers"]),
        f"host     {_gib(summary['host_bytes'])} on the fullest node, "
        + (f"which has {_gib(hardware['host_bytes'])}" if hardware["host_bytes"] else "which --host-memory=GIB checks"),
        f"disk     {_gib(summary['checkpoint_bytes'])} a checkpoint, {_gib(summary['disk_bytes'])} for the run",
        "",
        "The job fits." if summary["fits"] else f"The job does not fit: {'; '.join(summary['problems'])}.",
        "",
        "Layouts that fit, the likely fastest first:"
        if summary["layouts"]
        else "No layout fits: use more nodes, shorter responses or a smaller critic.",
    ]
    for layout in summary["layouts"][:_LAYOUTS_SHOWN]:
        lines += [f"  {' '.join(layout['overrides']) or '(as configured)'}", f"      # {_phases(layout)}"]
    return "\n".join(lines)


def _recomputation(layers: int | None) -> list[str]:
    if layers is None:
        return []
    return [f"         model.recompute_layers={layers} is the least recomputation that fits in this layout"]


def _phases(entry: dict[str, Any]) -> str:
    return ", ".join(f"{name} {_gib(size)}" for name, size in entry["gpu_bytes"].items())


def _gib(size: int) -> str:
    return f"{size / GIB:,.1f} GiB"
