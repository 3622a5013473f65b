"""What each way of making the critic cheaper, or of using its samples more, costs or gains. The plan and its table."""

from itertools import accumulate
from pathlib import Path
from statistics import fmean

from megatron_easyppo.commands.report.runs import Run, read_runs

from .findings import EXPLAINED, REWARD
from .plan import SEEDS

LAYERS = 6  # deeper than the other arms' model, so that one layer is a small part of it
# From three trials with another seed, in which adapters at twice the learning rate kept pace with whole models.
_RATES = ["actor.lr=1e-3", "critic.lr=3e-4"]
ARMS = {
    "whole_critic": _RATES,
    "grpo": ["algorithm/grpo", "actor.lr=1e-3", "actor.kl_coef=0.001", "actor.filter_truncated=true"],
    "shared_trunk": [*_RATES, "critic.own_layers=1"],
    "lora": ["actor.lora_rank=8", "actor.lr=2e-3", "critic.lora_rank=8", "critic.lr=6e-4"],
    "frozen_attention": [*_RATES, "critic.freeze=attention"],
    "two_epochs": [*_RATES, "critic.epochs=2"],
    "replay_buffer": [*_RATES, "replay_buffer.steps=4"],
}
# Every arm is compared with both, in each measure. A difference shows if all the seeds agree on its direction.
_BASELINES = {"whole_critic": "the whole critic", "grpo": "GRPO"}
_WINDOW = 20  # steps that each figure is the mean of


def write(folder: Path) -> str:
    by_name = {run.name: run for run in read_runs([folder / "runs"])}
    arms = {arm: [by_name[f"{arm}_seed{seed}"] for seed in SEEDS] for arm in ARMS}
    seconds = {arm: [sum(run.series("time/step").values()) for run in runs] for arm, runs in arms.items()}
    least = min(map(min, seconds.values()))
    tables = [
        "| Arm | Seconds for all steps |\n|---|---|",
        *(f"| `{arm}` | {_spread(own, '.0f')} |" for arm, own in seconds.items()),
    ]
    for title, metric in {"Explained variance": EXPLAINED, "Reward": REWARD}.items():
        for when, limit in {"after all steps": float("inf"), f"after {least:.0f} s": least}.items():
            measured = {
                arm: [_mean_at(run, metric, limit) for run in runs]
                for arm, runs in arms.items()
                if runs[0].series(metric)
            }
            baselines = [name for name in _BASELINES if name in measured]
            heads = "".join(f" Seeds above {_BASELINES[name]} |" for name in baselines)
            tables += ["", f"| Arm | {title} {when} |{heads}", "|---" * (2 + len(baselines)) + "|"]
            for arm, own in measured.items():
                cells = ["" if arm == name else _seeds_above(own, measured[name]) for name in baselines]
                tables.append(f"| `{arm}` | {_spread(own, '.3f')} | {' | '.join(cells)} |")
    (folder / "findings.md").write_text(text := "\n".join(tables) + "\n")
    return text


def _mean_at(run: Run, metric: str, seconds: float) -> float:
    """Over the last steps that the run had finished after that much time."""
    times = run.series("time/step")
    finished = [step for step, elapsed in zip(times, accumulate(times.values()), strict=True) if elapsed <= seconds]
    return fmean(value for step, value in run.series(metric).items() if step in finished[-_WINDOW:])


def _seeds_above(own: list[float], baseline: list[float]) -> str:
    count = sum(ours > theirs for ours, theirs in zip(own, baseline, strict=True))
    return f"**{count}**" if count in (0, len(SEEDS)) else str(count)


def _spread(values: list[float], form: str) -> str:
    return f"{fmean(values):{form}} ({min(values):{form}} to {max(values):{form}})"
