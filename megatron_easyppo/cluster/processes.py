"""Child processes that end together, whichever of them, or their parent, ends first."""

import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_GRACE_SECONDS = 10
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Child:
    name: str
    process: subprocess.Popen
    log: Path
    ending: signal.Signals

    def exit_report(self) -> str:
        status = self.process.returncode
        ending = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        if status == -signal.SIGKILL:
            ending += ", as happens when a job runs out of host memory"
        lines = self.log.read_text(errors="replace").splitlines()
        # The cause is usually the last exception that the log names, and the traceback around it is long.
        telling = [line for line in lines[-400:] if "Error: " in line or "error: " in line][-3:] or lines[-3:]
        return "\n  ".join([f"{self.name} {ending}. From its log, {self.log}:", *(line[:500] for line in telling)])


class Children:
    def __init__(self) -> None:
        self._children: list[Child] = []

    def start(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        ending: signal.Signals = signal.SIGTERM,
        descriptors: Sequence[int] = (),
    ) -> Child:
        prctl = ctypes.CDLL(None).prctl
        with log.open("ab") as output:
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
                start_new_session=True,  # so that its own children can be ended with it
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(ending)),  # in case we are killed outright
            )
        self._children.append(Child(name, process, log, ending))
        return self._children[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.process.send_signal(child.ending)
            child.process.send_signal(signal.SIGCONT)
        deadline = time.monotonic() + _GRACE_SECONDS
        for child in self._children:
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(max(0, deadline - time.monotonic()))
            with suppress(ProcessLookupError):
                os.killpg(child.process.pid, signal.SIGKILL)
            child.process.wait()
