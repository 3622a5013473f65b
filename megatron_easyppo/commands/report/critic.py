"""A look inside the critic: its value of each token of sample episodes, and how well it predicts the outcome."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, takewhile
from statistics import fmean

import matplotlib as mpl
import numpy as np

from megatron_easyppo.commands.report.experiments import Experiment
from megatron_easyppo.commands.report.figures import as_data_url, colour, new_axes
from megatron_easyppo.commands.report.runs import Run
from megatron_easyppo.runs.inspections import InspectedEpisode

# From low to high. Orange and blue can be told apart with any kind of colour blindness.
_SCALE = mpl.colors.LinearSegmentedColormap.from_list("", ["#f59a4a", "#ffffff", "#6fb1f0"], 15)
SHADES = [mpl.colors.to_hex(_SCALE(index)) for index in range(_SCALE.N)]

_PAGE_TOKENS = 120_000  # about 7 MB, which a phone still opens
_MARKED_MOVES = 3  # the largest rises, and as many falls, of the value; fewer in a short episode
_CONTEXT_TOKENS = 6
_MOST_POINTS = 400


@dataclass
class Token:
    """A sampled token with the critic's value from just before it, so the token's effect shows in the next value."""

    position: int  # among the episode's sampled tokens
    text: str
    value: float
    advantage: float
    change: float = 0  # the value of the segment's next sampled token, minus this token's
    ends_a_turn: bool = False  # in which case the change includes the effect of the reply
    mark: str = ""  # "rise" or "fall"


@dataclass(frozen=True)
class Scale:
    lowest: float
    highest: float

    def shade(self, number: float) -> int:
        """An index into SHADES."""
        if not math.isfinite(number) or self.highest == self.lowest:
            return len(SHADES) // 2
        return round((number - self.lowest) / (self.highest - self.lowest) * (len(SHADES) - 1))


class ShownEpisode:
    def __init__(self, episode: InspectedEpisode) -> None:
        self.episode = episode
        self.tokens: list[Token] = []
        self.segments: list[list[str | list[Token]]] = []  # texts that the model was shown, and its turns
        self._segment_starts = []
        for segment in episode.segments:
            self._segment_starts.append(start := len(self.tokens))
            self.segments.append(parts := [])
            for part in segment:
                numbered = enumerate(zip(part.tokens, part.values, part.advantages, strict=False), len(self.tokens))
                if turn := [Token(position, *entry) for position, entry in numbered]:
                    turn[-1].ends_a_turn = True
                self.tokens += turn
                parts.append(turn or part.text)
            for token, following in pairwise(self.tokens[start:]):
                token.change = following.value - token.value
        self.moves = [*self._mark("rise", 1), *self._mark("fall", -1)]

    def context(self, token: Token) -> str:
        """The end of what the model had written in the same turn before the token."""
        before = self.tokens[max(0, token.position - _CONTEXT_TOKENS) : token.position]
        return "".join([own.text for own in takewhile(lambda own: not own.ends_a_turn, before[::-1])][::-1])

    def picture(self, scale: Scale) -> str:
        axes, width = new_axes(1.9), math.ceil(len(self.tokens) / _MOST_POINTS)
        values = np.array([token.value for token in self.tokens])
        for start, end in pairwise([*self._segment_starts, len(values)]):
            if not len(firsts := np.arange(start, end, width)):
                continue
            groups = np.split(values[start:end], firsts[1:] - start)
            axes.plot(firsts, [own.mean() for own in groups], color=colour(0), lw=1.2, marker="." * (end - start < 30))
            if width > 1:
                ends = [own.min() for own in groups], [own.max() for own in groups]
                axes.fill_between(firsts, *ends, color=colour(0), alpha=0.2, linewidth=0)
            if start:
                axes.axvline(start - 0.5, color="grey", linewidth=0.6)
        for token in self.moves:
            symbol, shade = ("^", "#0a4f9e") if token.mark == "rise" else ("v", "#b34700")
            axes.plot(token.position + 1, token.value + token.change, symbol, color=shade, markersize=5)
        axes.axhline(self.episode.reward, color="grey", linestyle="--", linewidth=0.8)
        margin = (scale.highest - scale.lowest) / 12 or 0.1
        axes.set(xlabel="sampled tokens so far", ylabel="value", ylim=(scale.lowest - margin, scale.highest + margin))
        axes.xaxis.set_major_locator(mpl.ticker.MaxNLocator(6, integer=True, min_n_ticks=1))
        return as_data_url(axes)

    def _mark(self, mark: str, sign: int) -> list[Token]:
        moving = (token for token in self.tokens if sign * token.change > 0)
        largest = sorted(moving, key=lambda token: -abs(token.change))[: min(_MARKED_MOVES, 1 + len(self.tokens) // 10)]
        for token in largest:
            token.mark = mark
        return largest


class Inspection:
    """One step's episodes, which share their colour scales."""

    def __init__(self, step: int, episodes: list[InspectedEpisode]) -> None:
        self.step, self.episodes = step, list(map(ShownEpisode, episodes))
        tokens = [token for shown in self.episodes for token in shown.tokens]
        self.token_count = len(tokens)
        # The scale includes the rewards, so that it does not exaggerate the changes of a nearly constant critic.
        numbers = list(filter(math.isfinite, [*(own.value for own in tokens), *(own.reward for own in episodes)]))
        self.values = Scale(min(numbers, default=0), max(numbers, default=0))
        largest = max(filter(math.isfinite, (abs(token.advantage) for token in tokens)), default=0)
        self.advantages = Scale(-largest, largest)


def inspections(runs: list[Run]) -> dict[str, list[Inspection]]:
    """Return each run's inspected steps, as many as the page has room for.

    Every run gets its most telling step before any run gets a second one.
    """
    wanted = sorted(
        ((rank, index, step) for index, run in enumerate(runs) for rank, step in enumerate(run.inspected_steps()))
    )
    found: dict[str, list[Inspection]] = {runs[index].name: [] for _, index, _ in wanted}
    room = _PAGE_TOKENS
    for rank, index, step in wanted:
        if room <= 0 or (rank and len(runs) > 3):
            break
        if episodes := runs[index].inspection(step):
            found[runs[index].name].append(inspection := Inspection(step, episodes))
            room -= inspection.token_count
    return found


@dataclass(frozen=True)
class OutcomeErrors:
    name: str
    picture: str
    finding: str


def outcome_errors(compared: list[Experiment]) -> Iterator[OutcomeErrors]:
    for index, experiment in enumerate(compared):
        prefix = "critic/outcome_error/"
        names = [name for name in experiment.started[0].metrics if name.startswith(prefix)]
        errors = {name.removeprefix(prefix): fmean(own) for name in names if (own := experiment.final_means(name))}
        if not (by_position := {int(name[3:]): error for name, error in errors.items() if name.startswith("at_")}):
            continue
        axes = new_axes()
        axes.plot(list(by_position), list(by_position.values()), ".-", color=colour(index), label="the critic")
        baselines = {"group_mean": ("the group's mean", "--"), "batch_mean": ("the batch's mean", ":")}
        for name in sorted(baselines.keys() & errors.keys(), reverse=True):
            axes.axhline(errors[name], color="#444", linewidth=1, label=baselines[name][0], ls=baselines[name][1])
        axes.set(xlabel="position in the response", ylabel="mean squared error", ylim=(0, 1.1 * max(errors.values())))
        axes.xaxis.set_major_formatter("{x:.0f}%")
        axes.legend(loc="lower center", bbox_to_anchor=(0.45, 1), ncols=3, columnspacing=1, handlelength=1.5)
        baseline = "group_mean" if "group_mean" in errors else "batch_mean"
        finding = _comparison(by_position, errors.get(baseline, 0), baselines[baseline][0])
        yield OutcomeErrors(experiment.name, as_data_url(axes), finding)


def _comparison(by_position: dict[int, float], baseline: float, name: str) -> str:
    better = list(takewhile(lambda position: by_position[position] < baseline, reversed(by_position)))
    if not better:
        return f"Even at the end of a response, the critic predicts no better than {name}."
    where = f"from {better[-1]}% of a response on" if better[-1] else "throughout a response"
    return f"The critic predicts better than {name} {where}."
