"""The results of a probe of the critic's gradient: each prompt's gradient norm, and statistics of those norms."""

import logging
import statistics
from dataclasses import asdict, dataclass

from megatron_easyppo.errors import writing
from megatron_easyppo.runs.folder import RunFolder, write_lines

log = logging.getLogger(__name__)

_MOST_NAMED_PROMPTS = 3  # the number of prompts that `dominating` returns


@dataclass(frozen=True)
class PromptGradient:
    prompt_id: str
    return_std: float
    weight: float
    actions: int
    grad_norm: float  # the gradient norm of this prompt's part of the batch's loss, without the weight

    def norm(self, weighted: bool) -> float:
        return self.grad_norm * self.weight if weighted else self.grad_norm


def save_probe(run: RunFolder, step: int, prompts: list[PromptGradient]) -> None:
    if not prompts:  # every group had a single episode
        return
    with writing(str(run.probe(step))):
        write_lines(run.probe(step), map(asdict, prompts))
    log.info(
        "step %d: the prompts that dominate the critic's gradient are %s without the prompt weights, and %s with them",
        step,
        _list_dominating(prompts, weighted=False),
        _list_dominating(prompts, weighted=True),
    )


def dominating(prompts: list[PromptGradient], weighted: bool) -> list[tuple[PromptGradient, float]]:
    """Return the prompts with the largest gradients, each with its share of the sum of squared norms.

    The norms are squared because the variances of independent noises add up.
    """
    total = sum(prompt.norm(weighted) ** 2 for prompt in prompts) or 1
    largest = sorted(prompts, key=lambda prompt: -prompt.norm(weighted))[:_MOST_NAMED_PROMPTS]
    return [(prompt, prompt.norm(weighted) ** 2 / total) for prompt in largest]


def correlation(prompts: list[PromptGradient], weighted: bool) -> float | None:
    """Return Spearman's correlation of the returns' standard deviation with the norm, or None if one is constant."""
    try:
        return statistics.correlation(
            [prompt.return_std for prompt in prompts], [prompt.norm(weighted) for prompt in prompts], method="ranked"
        )
    except statistics.StatisticsError:
        return None


def _list_dominating(prompts: list[PromptGradient], weighted: bool) -> str:
    return ", ".join(f"{prompt.prompt_id} ({share:.0%})" for prompt, share in dominating(prompts, weighted))
