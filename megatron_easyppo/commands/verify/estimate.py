"""What a rehearsal prints: its phases beside the plan, and the time that the whole run would take."""

from megatron_easyppo.cluster.launcher import Plan
from megatron_easyppo.commands.verify.phase_records import Phase
from megatron_easyppo.config import Config
from megatron_easyppo.runs.length import is_due
from megatron_easyppo.trainer.memory import GIB, TrainerMemory, reward_model_of

_TITLES = {
    "start": "start and first weight sync",
    "rollout": "sampling and reward",
    "first updates": "first updates, with compilation",
    "values": "values",
    "actor": "actor update",
    "probe": "critic probe",
    "critic": "critic update",
    "values at the limit": "values, at the length limit",
    "actor at the limit": "actor update, at the length limit",
    "probe at the limit": "critic probe, at the length limit",
    "critic at the limit": "critic update, at the length limit",
    "sync": "second weight sync",
    "eval": "evaluation",
    "save": "save",
    "resume": "resume",
}
_GPU_MEMORY = "its tensors on the GPU."
_CPU_MEMORY = "the growth of its process, which keeps what earlier phases freed and so may exceed the plan."


def describe(phases: dict[str, Phase], plan: Plan, first_step: int) -> str:
    config, on_gpus = plan.config, plan.placement.ranks[0].gpu is not None
    planned, sampled = _planned_bytes(plan, on_gpus), phases["rollout"].facts
    lines = [f"{'phase':36}{'time':>10}{'peak memory':>14}{'planned':>14}"]
    for name, phase in phases.items():
        expected = f"{planned[name] / GIB:.3g} GiB" if name in planned else "-"
        lines.append(f"{_TITLES[name]:36}{phase.seconds:8.1f} s{phase.peak_bytes / GIB:10.3g} GiB{expected:>14}")

    nodes = len({device.node for devices in (plan.placement.ranks, *plan.placement.servers) for device in devices})
    mean_tokens = sampled["response_tokens"] / sampled["responses"]
    growth = max(1, config.rollout.max_response_tokens / mean_tokens)
    return "\n".join(
        [
            *lines,
            "",
            f"Memory is that of the fullest trainer rank: {_GPU_MEMORY if on_gpus else _CPU_MEMORY}",
            "The planned figures count tensors alone; `plan` prints them with its allowances added.",
            f"{sampled['responses']} of a step's {config.responses_per_step} responses were sampled, with "
            f"{mean_tokens:,.0f} tokens on average, including any observations, and a mean reward of "
            f"{sampled['reward/mean']:.3g}. "
            f"{sampled['response/truncated_fraction']:.0%} were truncated, and the reward failed for "
            f"{sampled['reward/errors']}.",
            *_evaluation_line(phases),
            f"The rehearsal passed on {nodes} node(s), and holds for a job with --nodes={nodes}.",
            f"Estimated time for the whole run (steps {first_step} to {config.run.steps}): "
            f"{_duration(run_seconds(phases, config, first_step))}, "
            f"or {_duration(run_seconds(phases, config, first_step, growth))} if every response reaches the limit.",
        ]
    )


def run_seconds(phases: dict[str, Phase], config: Config, first_step: int, growth: float = 1) -> float:
    """Extrapolate the whole run's time from the rehearsal, with responses that are `growth` times as long.

    This assumes that no phases overlap, and that time is proportional to the number and the length of the responses.
    """
    seconds = dict.fromkeys(_TITLES, 0.0) | {name: phase.seconds for name, phase in phases.items()}
    steps = range(first_step, config.run.steps + 1)
    actor_steps = sum(step > config.critic_only_steps for step in steps)
    probes = sum(is_due(config.critic.probe_every, step) for step in steps)
    saves = sum(is_due(config.run.save_every, step) or step == config.run.steps for step in steps)

    on_batches = len(steps) * (seconds["rollout"] + seconds["values"] + seconds["critic"])
    on_batches += actor_steps * seconds["actor"] + probes * seconds["probe"]
    # Replayed episodes are not rehearsed. An update on them first needs values and the actor's log-probs.
    preparing = seconds["values"] + seconds["actor"] / 3
    replaying = len(steps) * (preparing + seconds["critic"])
    replaying += actor_steps * config.replay_buffer.train_actor * (preparing + seconds["actor"])
    on_batches += replaying * config.replayed_per_step / config.responses_per_step
    on_batches *= config.responses_per_step / phases["rollout"].facts["responses"]
    evaluating = 0.0
    if evaluation := phases.get("eval"):
        evaluations = (first_step == 1) + sum(is_due(config.eval.every, step) or step == steps[-1] for step in steps)
        evaluating = evaluations * evaluation.seconds * evaluation.facts["all_prompts"] / evaluation.facts["prompts"]
    fixed = seconds["start"] + seconds["first updates"] + actor_steps * seconds["sync"] + saves * seconds["save"]
    return fixed + growth * (on_batches + evaluating)


def _planned_bytes(plan: Plan, on_gpus: bool) -> dict[str, float]:
    """Return each phase's planned memory for the job's full batch. Phases that never set the peak are left out."""
    memory = TrainerMemory.of(
        plan.trained_models, plan.config, len(plan.placement.ranks), on_gpus, reward_model_of(plan.config)
    )
    updates = {f"{name}{suffix}": peaks for name, peaks in memory.updates.items() for suffix in ("", " at the limit")}
    others = {"rollout": memory.resting, "eval": memory.resting, "sync": memory.syncing}
    return {name: by_rank.max() for name, by_rank in (updates | others).items()}


def _evaluation_line(phases: dict[str, Phase]) -> list[str]:
    if "eval" not in phases:
        return ["This job has no evaluation."]
    facts = phases["eval"].facts
    return [f"{facts['prompts']} of the {facts['all_prompts']} evaluation prompts were tried."]


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"
