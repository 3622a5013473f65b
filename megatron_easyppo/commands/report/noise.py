"""What the gradient-noise probe has found in an experiment."""

from dataclasses import dataclass

from matplotlib.axes import Axes

from megatron_easyppo.commands.report.experiments import Experiment
from megatron_easyppo.commands.report.figures import as_data_url, colour, new_axes
from megatron_easyppo.runs.probes import PromptGradient, correlation, dominating

_MOST_POINTS = 1500
_LISTED_PROMPTS = 5


@dataclass(frozen=True)
class DominantPrompt:
    run: str
    step: int
    prompt: PromptGradient
    share: float


@dataclass(frozen=True)
class GradientNoise:
    """An experiment's probe results. Each list has two entries: without the prompt weights, and with them."""

    experiment: Experiment
    batches: int
    pictures: list[str]
    dominant: list[list[DominantPrompt]]


def gradient_noise(experiment: Experiment) -> GradientNoise | None:
    batches = [(run.name, step, own) for run in experiment.runs for step, own in run.probes().items() if own]
    if not batches:
        return None
    draw_probe(both := [new_axes(2.9), new_axes(2.9)], [prompt for *_, prompts in batches for prompt in prompts])

    def dominant(weighted: bool) -> list[DominantPrompt]:
        found = (DominantPrompt(run, step, *entry) for run, step, own in batches for entry in dominating(own, weighted))
        return sorted(found, key=lambda entry: -entry.share)[:_LISTED_PROMPTS]

    return GradientNoise(experiment, len(batches), list(map(as_data_url, both)), [dominant(False), dominant(True)])


def draw_probe(both: list[Axes], prompts: list[PromptGradient]) -> None:
    drawn = prompts[:: len(prompts) // _MOST_POINTS + 1]
    for axes, weighted in zip(both, (False, True), strict=True):
        return_stds, norms = [p.return_std for p in drawn], [p.norm(weighted) for p in drawn]
        axes.scatter(return_stds, norms, s=9, alpha=0.55, linewidths=0, color=colour(weighted))
        found = correlation(prompts, weighted)
        summary = "" if found is None else f": rank correlation {found:.2f}"
        axes.set_title(f"{'With' if weighted else 'Without'} the weights{summary}", fontsize=9)
        axes.set(xlabel="standard deviation of the prompt's returns", ylabel="the prompt's critic gradient norm")
    highest = max(axes.get_ylim()[1] for axes in both)
    for axes in both:
        axes.set_ylim(0, highest)
