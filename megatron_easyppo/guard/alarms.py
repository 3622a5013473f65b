"""From a run's metrics to its alarms. They follow from the metrics alone, so a resumed job and a report agree."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from megatron_easyppo.config import Config
from megatron_easyppo.guard.history import History
from megatron_easyppo.guard.signals import SIGNALS

_MOVED = 2 / 3  # a signal that reaches this share of its threshold raises no alarm, but is named in a later one
_MEMORY_WINDOWS = 3  # for this many windows, a movement counts as part of an alarm that follows it


@dataclass(frozen=True)
class Movement:
    """A signal's departure from its normal level, which began in step `onset`."""

    signal: str
    onset: int
    finding: str

    @property
    def last_healthy_step(self) -> int:
        """The last step whose checkpoint is unaffected.

        A step's batch is sampled from the weights of the step before, so those were already affected. A spike in the
        gradient norm, in contrast, is measured before the gradient changes the weights.
        """
        return self.onset - (1 if self.signal == "critic_gradient" else 2)


@dataclass
class Alarm:
    step: int
    movements: list[Movement]  # the earliest first
    later_movements: list[tuple[int, Movement]] = field(default_factory=list)  # with the steps in which they crossed

    @property
    def last_healthy_step(self) -> int:
        return min(movement.last_healthy_step for movement in self.movements)

    @property
    def suspect_steps(self) -> list[int]:
        return sorted({self.last_healthy_step + 1, self.movements[0].onset})

    def __str__(self) -> str:
        first, *others = self.movements
        lines = [f"First, from step {first.onset}, {first.finding}."]
        for other in others:
            when = "At the same time" if other.onset == first.onset else f"Then, from step {other.onset}"
            lines.append(f"{when}, {other.finding}.")
        return " ".join(lines + [f"By step {step}, {later.finding}." for step, later in self.later_movements])


class CollapseDetector:
    def __init__(self, config: Config, rows: Iterable[dict[str, float]] = ()) -> None:
        self._config, self._history = config, History()
        self._signals = {name: read for name, read in SIGNALS.items() if name in config.guard.signals}
        self._memory = _MEMORY_WINDOWS * config.guard.window_steps
        self._moved: dict[str, tuple[Movement, int]] = {}  # with the step in which each was last seen
        self._early_movements: list[Movement] = []  # what may yet grow into an alarm
        self.alarms: list[Alarm] = []
        self.ongoing: set[str] = set()  # the signals that have raised an alarm, and have not come back since
        for row in rows:
            self.add(int(row["step"]), row)

    def add(self, step: int, metrics: dict[str, float]) -> Alarm | None:
        """Record a step's metrics, and return the new alarm that they raise, if any.

        A signal that crosses its threshold soon after an alarm, or while the reward is down, joins the earlier alarm.
        """
        self._history.add(step, metrics)
        crossed = self._read_signals(step)
        self._moved = {name: entry for name, entry in self._moved.items() if step - entry[1] <= self._memory}
        self.ongoing &= self._moved.keys()
        new = [self._moved[name][0] for name in self._signals if name in self._moved.keys() - self.ongoing]
        if not crossed - self.ongoing:
            self._early_movements += new
            return None

        has_collapsed, self.ongoing = "reward" in self.ongoing, self.ongoing | crossed
        if self.alarms and (has_collapsed or step - self.alarms[-1].step <= self._memory):
            self.alarms[-1].later_movements += [(step, movement) for movement in new if movement.signal in crossed]
            return None
        self.alarms.append(Alarm(step, sorted(new, key=lambda movement: movement.onset)))
        return self.alarms[-1]

    @property
    def not_finite(self) -> dict[str, int]:
        """For each metric that has been NaN or infinite, the first such step. The signals leave those values out."""
        return self._history.not_finite

    @property
    def last_calm_step(self) -> int | None:
        """The last healthy step before the signals that are now moving towards an alarm, or None if none is."""
        return min((movement.last_healthy_step for movement in self._early_movements), default=None)

    def _read_signals(self, step: int) -> set[str]:
        """Update each signal's movement, and return the signals that are beyond their thresholds."""
        self._early_movements = []
        crossed: set[str] = set()
        for name, read in self._signals.items():
            reading = read(self._history, self._config)
            if not reading or step - reading.steps[-1] > self._memory:  # as when a fork has dropped the critic
                continue
            reading = replace(reading, departures=reading.departures / self._config.guard.tolerance)
            if not (onset := reading.onset()):
                continue
            movement = Movement(name, onset, reading.finding)
            self._early_movements += [] if name in self.ongoing else [movement]
            if reading.severity >= _MOVED:
                self._moved[name] = movement, step
            if reading.severity >= 1:
                crossed.add(name)
        return crossed
