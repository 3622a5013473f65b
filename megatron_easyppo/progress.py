"""The progress display: a line for each step, and on a terminal a spinner that names the phase."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import IO

from rich.console import Console
from rich.control import Control
from rich.live import Live
from rich.segment import ControlType
from rich.spinner import Spinner
from rich.text import Text

_console = Console(quiet=True, force_terminal=False)
_detail = ""
# The launcher shares the terminal with a rank, whose spinner may be on the line.
_CLEAR_LINE = Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2))

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_COLUMNS = {
    "data/epoch": "epoch {:.2f}",
    "reward/mean": "reward {:.3f}",
    "response/truncated_fraction": "truncated {:.0%}",
    "response/mean_tokens": "tokens {:.0f}",
    "critic/loss": "critic loss {:.3g}",
    "critic/explained_variance": "explained {:.2f}",
    "actor/entropy": "entropy {:.3g}",
    "rollout/logprob_gap": "gap {:.1e}",
    "time/step": "{:.1f} s",
}


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        line = f"{time.strftime('%H:%M:%S')} {'warning: ' if warning else ''}{printable(record.getMessage())}"
        _console.control(_CLEAR_LINE)
        _console.print(line, style="yellow" if warning else None, markup=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Escape the text's control characters, since data and responses may hold commands for a terminal."""
    return _CONTROL_CHARACTER.sub(lambda found: repr(found[0])[1:-1], text)


def show_on(stream: IO[str]) -> None:
    """Send this process's display, and the package's log messages, to `stream`."""
    global _console
    _console = Console(file=stream, emoji=False)
    logger = logging.getLogger("megatron_easyppo")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)


def step_line(step: int, steps: int, metrics: dict[str, float]) -> str:
    cells = [template.format(metrics[name]) for name, template in _COLUMNS.items() if name in metrics]
    scores = [name for name in metrics if re.fullmatch("eval/[^/]+/reward", name)]
    cells += [f"eval {name.split('/')[1]} {metrics[name]:.3f}" for name in scores]
    return " | ".join([f"step {step}/{steps}", *cells])


def is_on_terminal() -> bool:
    return _console.is_terminal


def show_detail(text: str) -> None:
    """Show `text` beside the spinner until the next call. Any thread may call this."""
    global _detail
    _detail = printable(text)


@contextmanager
def showing(activity: str) -> Iterator[None]:
    spinner = Spinner("dots", style="status.spinner")

    def with_its_detail() -> Spinner:
        spinner.update(text=Text(f"{activity} | {_detail}" if _detail else activity))
        return spinner

    if _console.is_terminal:
        # Rich would otherwise bring what libraries print out of the logs and onto the terminal.
        options = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
        with Live(console=_console, get_renderable=with_its_detail, **options):  # type: ignore[arg-type]
            yield
    else:
        yield


class Stopwatch:
    """Times a step and its phases."""

    def __init__(self, around_phase: Callable[[str], AbstractContextManager] = nullcontext) -> None:
        self._around_phase = around_phase
        self._started = time.perf_counter()
        self._times: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        with showing(name), self._around_phase(name):
            yield
        self._times[name] = time.perf_counter() - started

    def seconds(self, phase: str) -> float:
        return self._times.get(phase, 0.0)

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def metrics(self) -> dict[str, float]:
        return {f"time/{name}": seconds for name, seconds in (self._times | {"step": self.elapsed()}).items()}
