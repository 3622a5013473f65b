"""The test cluster of slurm.sh, as a user on its first node sees it."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil

from support.ranks import wait_for

SCRIPTS = Path(__file__).parents[2] / "launch"


def obstacle():
    if missing := [name for name in ("slurmctld", "slurmd", "munged", "ip") if not shutil.which(name)]:
        return f"needs Slurm, munge and iproute2, but {missing[0]} is missing"
    if os.geteuid() or subprocess.run(["unshare", "--net", "--pid", "--fork", "true"]).returncode:
        return "needs root, and namespaces for a private Slurm cluster"
    return None


@contextmanager
def cluster(state):
    script = Path(__file__).with_name("slurm.sh")
    with subprocess.Popen([script, state], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as daemons:
        assert daemons.stdout.readline() == "ready\n", f"Slurm did not start; see {state}"
        yield Slurm(state, psutil.Process(daemons.pid).children()[0].pid)


class Slurm:
    def __init__(self, state, pid):
        self._state, self._pid = state, pid

    def run(self, *words, cwd="/", env=os.environ):
        enter = ["nsenter", f"--target={self._pid}", "--net", "--uts", "--mount", "--pid", "env", f"--chdir={cwd}"]
        variables = {**env, "SLURM_CONF": str(self._state / "slurm.conf")}
        result = subprocess.run([*enter, *map(str, words)], env=variables, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def submit(self, flags, script, *arguments, cwd, env):
        return Job(self, self.run("sbatch", "--parsable", *flags, SCRIPTS / script, *arguments, cwd=cwd, env=env), cwd)


class Job:
    def __init__(self, slurm, number, folder):
        self._slurm, self.number, self._log = slurm, number, folder / f"slurm-{number}.out"

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def __getitem__(self, field):
        return self._slurm.run("squeue", "--noheader", "--states=all", f"--jobs={self.number}", f"--Format={field}")

    def has_ended(self):
        return self["State"] not in ("PENDING", "RUNNING", "COMPLETING", "CONFIGURING", "REQUEUED")

    def wait_for(self, text, times=1, seconds=400):
        wait_for(lambda: self.log.count(text) >= times or self.has_ended(), seconds, pause=0.5)
        assert self.log.count(text) >= times, self.log

    def outcome(self, seconds=600):
        wait_for(self.has_ended, seconds, pause=1)
        return self["State"]
