"""Running an untrusted program under bubblewrap: no network, none of the user's files or variables, and hard limits.

No folder of the host is ever writable. Files go in by descriptor, and only the standard streams come out.
"""

import math
import os
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from megatron_easyppo.errors import UserError

MEBIBYTE = 2**20
_SYSTEM = [
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/libexec",
    "/usr/include",
    "/usr/local/lib",
    "/bin",
    "/lib",
    "/lib64",
]
_SYSTEM += ["/etc/alternatives", "/etc/ld.so.cache"]
_ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
_NOBODY = 65534
_REMEDY = (
    "Code that a model wrote only ever runs in the sandbox. It needs bubblewrap 0.8 or later on PATH (`apt install "
    "bubblewrap`, or conda-forge's), and user namespaces, which an administrator or a container's options can allow. "
    "Frontier-CS can use a judge on another machine instead, with task.judge_url"
)


@dataclass(frozen=True)
class Limits:
    """A sandboxed program's resource limits. Those on time and memory apply to each of its processes."""

    cpu_seconds: float
    memory_bytes: int  # of address space
    processes: int = 1  # threads count too
    output_bytes: int = MEBIBYTE  # for each stream, and for all the files that it writes

    @property
    def wall_seconds(self) -> float:
        """The limit on wall-clock time. It is generous, so that rewards do not depend on the machine's load."""
        return 3 * self.cpu_seconds + 2


@dataclass(frozen=True)
class Program:
    command: list[str]
    limits: Limits
    files: dict[str, bytes] = field(default_factory=dict)  # in its working directory
    visible: tuple[str, ...] = ()  # further folders of the host, read-only
    deep_stack: bool = False  # the stack may take all the memory


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: bytes
    stderr: bytes
    exceeded: str | None  # the limit that ended it

    @property
    def succeeded(self) -> bool:
        return self.status == 0 and not self.exceeded


def run(program: Program, stdin: bytes = b"") -> Outcome:
    with _temporary_file(stdin) as source, _Sandbox(program, source) as box:
        return box.wait()


def converse(first: Program, second: Program) -> tuple[Outcome, Outcome]:
    """Run two programs in separate sandboxes, each reading what the other writes."""
    with ExitStack() as boxes:
        with _pipe() as (from_first, to_second), _pipe() as (from_second, to_first):
            one = boxes.enter_context(_Sandbox(first, from_second, to_second))
            other = boxes.enter_context(_Sandbox(second, from_first, to_first))
        return one.wait(), other.wait()


class _Sandbox(ExitStack):
    def __init__(self, program: Program, stdin: IO[bytes], stdout: IO[bytes] | None = None) -> None:
        super().__init__()
        if not (bwrap := shutil.which("bwrap")):
            raise UserError(f"the sandbox cannot start: there is no bwrap. {_REMEDY}")
        self._limits, self._started = program.limits, time.monotonic()
        self._stdout, self._stderr, self._report = (self.enter_context(_temporary_file(b"")) for _ in range(3))
        files = {name: self.enter_context(_temporary_file(content)).fileno() for name, content in program.files.items()}
        self._process = subprocess.Popen(
            [
                bwrap,
                "--json-status-fd",
                str(self._report.fileno()),
                *_isolation_options(program, files),
                *_within_limits(program),
            ],
            stdin=stdin,
            stdout=stdout or self._stdout,
            stderr=self._stderr,
            pass_fds=[self._report.fileno(), *files.values()],
            env=_ENVIRONMENT,
            cwd="/",
            **_unprivileged(),
        )
        self.callback(self._process.wait)
        self.callback(self._process.kill)

    def wait(self) -> Outcome:
        _, status, usage = os.wait4(self._process.pid, 0)
        self._process.returncode = status = os.waitstatus_to_exitcode(status)
        limits, stdout, stderr = self._limits, _content(self._stdout), _content(self._stderr)
        # bwrap reports an exit code only for a command that it got as far as starting.
        if b"exit-code" not in _content(self._report):
            raise UserError(f"the sandbox cannot start: {stderr.decode(errors='replace').strip()[:300]}. {_REMEDY}")
        exceeded = None
        if usage.ru_utime + usage.ru_stime > limits.cpu_seconds or status == 128 + signal.SIGXCPU:
            exceeded = f"{limits.cpu_seconds:g} s of CPU time"
        elif max(len(stdout), len(stderr)) > limits.output_bytes:
            exceeded = f"{limits.output_bytes / MEBIBYTE:g} MiB of output"
        elif status == 128 + signal.SIGKILL and time.monotonic() - self._started >= limits.wall_seconds:
            exceeded = f"{limits.wall_seconds:g} s in all"
        return Outcome(status, stdout, stderr, exceeded)


def _isolation_options(program: Program, files: dict[str, int]) -> list[str]:
    room = program.limits.output_bytes + sum(map(len, program.files.values())) + MEBIBYTE
    return [
        *("--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"),
        *("--die-with-parent", "--new-session", "--as-pid-1", "--hostname", "sandbox"),
        *("--dev", "/dev", "--remount-ro", "/dev", "--size", str(room), "--tmpfs", "/tmp", "--chdir", "/tmp"),
        *(word for path in [*_SYSTEM, *program.visible] for word in ("--ro-bind-try", path, path)),
        *(word for name, fd in files.items() for word in ("--perms", "0755", "--file", str(fd), f"/tmp/{name}")),
        *("--remount-ro", "/"),
    ]


def _within_limits(program: Program) -> list[str]:
    """The program's command, wrapped in `timeout` and `prlimit`.

    `timeout` is process 1 of the sandbox: it passes on the program's CPU time, and all other processes end with it.
    """
    limits, seconds = program.limits, math.ceil(program.limits.cpu_seconds)
    wanted = {
        "as": limits.memory_bytes,
        "stack": limits.memory_bytes if program.deep_stack else 8 * MEBIBYTE,
        "fsize": limits.output_bytes + 1,
        "nproc": limits.processes + 1,
        "nofile": 64,
        "core": 0,
    }
    options = [f"--cpu={seconds}:{seconds + 1}"]
    for name, value in wanted.items():
        _, ceiling = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
        options.append(f"--{name}={value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)}")
    timeout = ["timeout", "--foreground", "--signal=KILL", f"{limits.wall_seconds}"]
    return [*timeout, "prlimit", *options, *program.command]


def _unprivileged() -> dict[str, Any]:
    """The Popen options that run the sandbox as `nobody` if we are root, whom the limit on processes does not bind.

    A container's root that has no other user to become needs none, since it is not the host's root.
    """
    ranges = (map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines())
    if os.geteuid() == 0 and any(start <= _NOBODY < start + count for start, _, count in ranges):
        return {"user": _NOBODY, "group": _NOBODY, "extra_groups": []}
    return {}


@contextmanager
def _temporary_file(content: bytes) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        yield file


@contextmanager
def _pipe() -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as source, os.fdopen(writing, "wb") as sink:
        yield source, sink


def _content(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()
