"""From a run's metrics to its alarms. They follow from the metrics alone, so a resumed job and a report agree."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from megatron_easyppo.config import Config
from megatron_easyppo.guard.history import History
from megatron_easyppo.guard.signals import SIGNALS

_MOVED = 2 / 3  # of the threshold: too little for an alarm, but enough to have been the start of one
_MEMORY_WINDOWS = 3  # for how long a movement is taken to belong to what follows


@dataclass(frozen=True)
class Movement:
    signal: str
    onset: int
    finding: str

    @property
    def last_healthy_step(self) -> int:
        """A step's batch comes from the weights that the step before it left. A gradient shows before it is applied."""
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
        """The alarm that this step raises. What crosses soon after an alarm, or once reward is down, joins that."""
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
        """The last healthy step, if what is now astir turns into an alarm. None if nothing is."""
        return min((movement.last_healthy_step for movement in self._early_movements), default=None)

    def _read_signals(self, step: int) -> set[str]:
        """Returns those that are beyond their thresholds."""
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
