"""What a probe of the critic's gradient found for each prompt, and what that adds up to."""

import logging
import statistics
from dataclasses import asdict, dataclass

from megatron_easyppo.errors import writing
from megatron_easyppo.runs.folder import RunFolder, write_lines

log = logging.getLogger(__name__)

_NAMED = 3


@dataclass(frozen=True)
class PromptGradient:
    prompt_id: str
    return_std: float
    weight: float
    actions: int
    grad_norm: float  # of its part of the whole batch's loss, without the weight

    def norm(self, weighted: bool) -> float:
        return self.grad_norm * self.weight if weighted else self.grad_norm


def save_probe(run: RunFolder, step: int, prompts: list[PromptGradient]) -> None:
    if not prompts:  # every group had a single episode
        return
    with writing(str(run.probe(step))):
        write_lines(run.probe(step), map(asdict, prompts))
    log.info("step %d: the critic's gradient is dominated %s; %s", step, *(describe(prompts, w) for w in (False, True)))


def dominating(prompts: list[PromptGradient], weighted: bool) -> list[tuple[PromptGradient, float]]:
    """The largest few, each with its share of the squared norms. Independent noises add up in squares."""
    total = sum(prompt.norm(weighted) ** 2 for prompt in prompts) or 1
    largest = sorted(prompts, key=lambda prompt: -prompt.norm(weighted))[:_NAMED]
    return [(prompt, prompt.norm(weighted) ** 2 / total) for prompt in largest]


def correlation(prompts: list[PromptGradient], weighted: bool) -> float | None:
    """Spearman's, between the standard deviation of the returns and the norm. None if either does not vary."""
    try:
        return statistics.correlation(
            [prompt.return_std for prompt in prompts], [prompt.norm(weighted) for prompt in prompts], method="ranked"
        )
    except statistics.StatisticsError:
        return None


def describe(prompts: list[PromptGradient], weighted: bool) -> str:
    names = ", ".join(f"{prompt.prompt_id} ({share:.0%})" for prompt, share in dominating(prompts, weighted))
    return f"{'with' if weighted else 'without'} the weights by {names}"
