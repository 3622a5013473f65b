"""What the benchmarks share: jobs under the real launcher, yardsticks, and tables."""

import argparse
import json
import os
import platform
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch

from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.launcher import open_launcher
from megatron_easyppo.cluster.nodes import LOOPBACK, Allocation
from megatron_easyppo.commands.preflight import check_job
from megatron_easyppo.config import Config, load_config
from megatron_easyppo.runs.folder import RunFolder

Figures = dict[str, list[float]]  # each figure's measurements, under its name and unit
_OPTIONS = "BENCHMARK_OPTIONS"


def run_job(work: str, settings: list[str], options: argparse.Namespace, name: str) -> Figures:
    """`work` runs on every rank, and passes its figures to `hand_back`. No checkpoint is saved, so none is resumed."""
    run = RunFolder(options.output / name)
    config = config_of([*settings, f"run.dir={run.path}", f"run.steps={1 + options.repeats}"])
    os.environ[_OPTIONS] = json.dumps(vars(options), default=str)
    with open_launcher(Allocation(options.nodes, options.node_rank, options.head or LOOPBACK), run) as launcher:
        launcher.run(check_job(launcher, config), work)
        return launcher.peers.from_head(lambda: json.loads((run.path / "figures.json").read_text()))


def config_of(settings: list[str]) -> Config:
    """Of two overrides of one key, the later stands."""
    latest = {setting.partition("=")[0]: setting for setting in [*settings, "eval.every=0"]}
    return load_config(list(latest.values()))


def given_options() -> argparse.Namespace:
    """On a rank."""
    return argparse.Namespace(**json.loads(os.environ[_OPTIONS]))


def hand_back(launch: Launch, figures: Figures) -> None:
    if not torch.distributed.get_rank():
        (launch.run.path / "figures.json").write_text(json.dumps(figures, indent=2))


def seconds(work: Callable[[], Any], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    started = now()
    work()
    return now() - started


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the fastest of some large square products."""
    rates = []
    for size in (4096, 8192) if device.type == "cuda" else (1024, 2048):
        left, right, out = torch.randn(3, size, size, device=device, dtype=dtype)
        times = [seconds(lambda: torch.mm(left, right, out=out), device) for _ in range(8)]  # noqa: B023
        rates.append(2 * size**3 / min(times))
    return max(rates)


@contextmanager
def peak_host_bytes() -> Iterator[list[float]]:
    """Of this process's descendants together, with shared pages counted once. The list's one entry grows."""
    peak, done = [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            with suppress(psutil.Error):
                children = psutil.Process().children(recursive=True)
                peak[0] = max(peak[0], sum(child.memory_full_info().pss for child in children))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()


@contextmanager
def profiling(launch: Launch) -> Iterator[None]:
    """Into the run's folder, for `show`."""
    if not given_options().profile or torch.distributed.get_rank():
        yield
        return
    with torch.profiler.profile() as profile:
        yield
    clock = "self_device_time_total" if launch.placement.ranks[0].gpu is not None else "self_cpu_time_total"
    times = {event.key: getattr(event, clock) / 1e6 for event in profile.key_averages()}
    rows = [f"| {name} | {times[name]:.2f} | {times[name] / sum(times.values()):.0%} |\n" for name in _largest(times)]
    (launch.run.path / "profile.md").write_text("| Operation | Seconds | Share |\n|---|---|---|\n" + "".join(rows))


def _largest(times: dict[str, float]) -> list[str]:
    return sorted(times, key=times.__getitem__, reverse=True)[:16]


def show(columns: dict[str, Figures], options: argparse.Namespace) -> None:
    """Medians, with the least and the greatest measurement."""
    if options.node_rank:
        return
    print(f"\n{_hardware()}, torch {torch.__version__}\n")
    print(f"| | {' | '.join(columns)} |\n|{'---|' * (1 + len(columns))}")
    for name in dict.fromkeys(name for figures in columns.values() for name in figures):
        print(f"| {name} | {' | '.join(_spread(figures.get(name, [])) for figures in columns.values())} |")
    for path in sorted(options.output.glob("*/profile.md")) if options.profile else ():
        print(f"\n{path}\n\n{path.read_text()}")


def ratios(numerators: Iterable[float], denominators: Iterable[float]) -> list[float]:
    return [above / below for above, below in zip(numerators, denominators, strict=True)]


def _spread(values: list[float]) -> str:
    def rounded(value: float) -> str:
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    if len(set(values)) < 2:
        return "".join(map(rounded, values[:1]))
    return f"{rounded(median(values))} ({rounded(min(values))} to {rounded(max(values))})"


def _hardware() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores of {named[1] if named else platform.machine()}"
    return (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, {cores}" if torch.cuda.is_available() else cores
    )
