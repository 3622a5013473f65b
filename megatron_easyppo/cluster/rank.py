"""A trainer rank's process. Heavy imports wait until its signals are handled."""

import faulthandler
import os
import pickle
import pkgutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.mailbox import Mailbox
from megatron_easyppo.config.secrets import keep_secrets_out_of_logs, without_secrets
from megatron_easyppo.errors import Fault, RunError, is_a_fault

# The signal with which the launcher ends a rank. The rank first writes the stack of each thread to its log.
ENDING = signal.SIGUSR2


def rank_command(launch: Launch, rank: int, terminal: int) -> list[str]:
    path = launch.scratch / f"launch_{rank}"
    path.write_bytes(pickle.dumps((launch, rank, terminal)))
    # -P: a file in the user's folder must not shadow a library.
    return [sys.executable, "-P", "-m", __name__, str(path)]


def main() -> None:
    path = Path(sys.argv[1])
    faulthandler.register(ENDING, chain=True)
    # Some schedulers send their warning to every process of a job.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: Mailbox(path.parent).request_stop())
    launch, rank, terminal = pickle.loads(path.read_bytes())
    keep_secrets_out_of_logs()
    try:
        _work(launch, rank, terminal)
    except BaseException as error:
        with suppress(OSError):  # the disk may be full
            print(without_secrets(traceback.format_exc()), end="", file=sys.stderr)
        failure = f"{launch.name_of(rank)} failed with {type(error).__name__}: {error}"
        unforeseen = (Fault if is_a_fault(error) else RunError)(f"{failure}\nIts log is {launch.run.rank_log(rank)}")
        launch.mailbox.report(error if isinstance(error, RunError) else unforeseen)
        while True:  # until the launcher ends it: if it left now, its peers would fail too and hide the cause
            signal.pause()
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(0)  # a normal exit would wait for threads that are blocked on peers


def _work(launch: Launch, rank: int, terminal: int) -> None:
    import torch.distributed as dist

    from megatron_easyppo.cluster.world import World
    from megatron_easyppo.progress import show_on
    from megatron_easyppo.trainer.libraries import has_apex, hide_gpu_libraries

    if rank == 0:
        show_on(os.fdopen(terminal, "w", errors="replace"))
    if not launch.config.model.transformer_engine:
        hide_gpu_libraries(keep_apex=launch.placement.ranks[rank].gpu is not None and has_apex())
    work, ranks = pkgutil.resolve_name(launch.work), launch.placement.ranks
    threading.Thread(target=_send_heartbeats, args=(launch.mailbox, rank), daemon=True).start()
    store: dist.Store
    if launch.store_port is None:
        store = dist.FileStore(str(launch.scratch / "rendezvous"), len(ranks))
    else:
        store = dist.TCPStore(launch.nodes[0].address, launch.store_port)
    world = World(store, rank, len(ranks), ranks[rank].gpu, launch.config.run.hang_timeout_seconds)
    work(launch, world)
    world.barrier()


def _send_heartbeats(mailbox: Mailbox, rank: int) -> None:
    while True:
        mailbox.heartbeat(rank)
        time.sleep(0.5)


if __name__ == "__main__":
    main()
