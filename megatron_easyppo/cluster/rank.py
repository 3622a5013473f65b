"""A trainer rank's process. Reward workers import this module again, so heavy imports wait until `main`."""

import os
import pickle
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_easyppo.config import Config
from megatron_easyppo.errors import RunError

if TYPE_CHECKING:
    from megatron_easyppo.rollout.vllm_server import Server


@dataclass(frozen=True)
class Launch:
    """What the launcher tells the ranks."""

    config: Config
    model: Path
    gpus: list[int | None]  # by rank
    servers: list["Server"]
    scratch: Path  # private to this job

    def command(self, rank: int, terminal: int) -> list[str]:
        path = self.scratch / f"launch_{rank}"
        path.write_bytes(pickle.dumps((self, rank, terminal)))
        # -P: a file in the user's folder must not shadow a library.
        return [sys.executable, "-P", "-m", __name__, str(path)]

    def report_failure(self, error: RunError) -> None:
        """The first report stands: the other ranks then fail only because one has gone."""
        draft = self.scratch / f"failure_{os.getpid()}"
        draft.write_bytes(pickle.dumps(error))
        with suppress(FileExistsError):
            (self.scratch / "failure").hardlink_to(draft)

    def reported_failure(self) -> RunError | None:
        path = self.scratch / "failure"
        return pickle.loads(path.read_bytes()) if path.exists() else None


def main() -> None:
    launch, rank, terminal = pickle.loads(Path(sys.argv[1]).read_bytes())
    from megatron_easyppo.cluster.world import World
    from megatron_easyppo.job import open_job
    from megatron_easyppo.runs.folder import RunFolder
    from megatron_easyppo.runs.progress import show_on
    from megatron_easyppo.train import train

    status = 0
    try:
        if rank == 0:
            show_on(os.fdopen(terminal, "w", errors="replace"))
        world = World(f"file://{launch.scratch}/rendezvous", rank, len(launch.gpus), launch.gpus[rank])
        with open_job(launch, world) as job:
            train(job)
        world.barrier()
    except BaseException as error:
        traceback.print_exc()
        log = RunFolder(Path(launch.config.run.dir)).rank_log(rank)
        unforeseen = RunError(f"trainer rank {rank} failed with {type(error).__name__}: {error}\nIts log is {log}")
        launch.report_failure(error if isinstance(error, RunError) else unforeseen)
        status = 1
    sys.stdout.flush()
    os._exit(status)  # a normal exit would wait for threads that are blocked on peers


if __name__ == "__main__":
    main()
