"""Python programs in the sandbox."""

import subprocess
import textwrap
from functools import cache

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.code.blocks import unfenced
from megatron_easyppo.tasks.code.sandbox import MEBIBYTE, Limits, Program, run

_PROCESSES = 4
_SHOWN_CHARACTERS = 50_000  # from each end of an output


class Python:
    def __init__(self, config: TaskConfig) -> None:
        self._interpreter = config.python
        self.limits = Limits(config.python_cpu_seconds, config.python_memory_megabytes * MEBIBYTE, _PROCESSES)

    def describe(self) -> str:
        outcome = run(self.program(["-c", "import sys; print(sys.version.split()[0])"], {}))
        if not outcome.succeeded:
            reason = outcome.stderr.decode(errors="replace").strip()[-300:] or outcome.exceeded
            raise UserError(
                f"task.python ({self._interpreter}) does not run in the sandbox, within its limits: {reason}"
            )
        return f"the sandbox runs Python {outcome.stdout.decode().strip()}"

    def program(self, arguments: list[str], files: dict[str, str]) -> Program:
        contents = {name: text.encode() for name, text in files.items()}
        return Program([self._interpreter, "-u", *arguments], self.limits, contents, _installation(self._interpreter))

    def output_of(self, code: str) -> str:
        """Run the code. Returns what it printed, followed by its error or the limit that ended it."""
        outcome = run(self.program(["main.py"], {"main.py": textwrap.dedent(unfenced(code)).strip()}))
        output = (outcome.stdout + outcome.stderr).decode(errors="replace")
        if len(output) > 2 * _SHOWN_CHARACTERS:
            output = output[:_SHOWN_CHARACTERS] + output[-_SHOWN_CHARACTERS:]
        return output + (f"\nStopped after {outcome.exceeded}." if outcome.exceeded else "")


@cache
def _installation(interpreter: str) -> tuple[str, ...]:
    """The interpreter's folders that the sandbox may read. Its whole prefix could be a home folder or a project."""
    try:
        prefixes = subprocess.check_output(
            [interpreter, "-Ic", "import sys; print(sys.prefix); print(sys.base_prefix)"], text=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(f"task.python must be the full path of a Python 3 interpreter: {error}") from None
    others = sorted(set(prefixes.splitlines()) - {"/usr"})
    return tuple(f"{prefix}/{part}" for prefix in others for part in ("bin", "lib", "lib64", "pyvenv.cfg"))
