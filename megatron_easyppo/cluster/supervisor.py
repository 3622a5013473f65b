"""A launcher's supervision of its processes. The launchers exchange their status, so all decide alike."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from megatron_easyppo.cluster.mailbox import Mailbox
from megatron_easyppo.cluster.nodes import Allocation, Peers
from megatron_easyppo.cluster.processes import Child
from megatron_easyppo.errors import Fault, RunError, ServerFailed, Stopped, would_recur

log = logging.getLogger(__name__)

_ROUND_SECONDS = 0.2
# Enough to end every process and requeue the job before the scheduler ends it for good.
_LAST_MOMENT_SECONDS = 20


class Signals:
    """The launcher's signal handlers. A signal ends it at once, except while it has child processes to shut down."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._deferred = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._handle)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False

    def _handle(self, number: int, _: object) -> None:
        if not self._deferred or number == self.received == signal.SIGINT:
            raise _stopped("stopped at once", number)
        self.received = number


@dataclass(frozen=True)
class _Status:
    """The state of one node's processes, which its launcher sends to the other launchers."""

    lost_rank: RunError | None  # killed or frozen, so it has left no report
    lost_helper: str | None  # how a vLLM server or an episode process has ended
    report: tuple[float, RunError] | None
    signal: int | None
    stop_requested: bool
    out_of_time: bool
    training: bool
    finished: bool


class Supervisor:
    def __init__(
        self, allocation: Allocation, peers: Peers, signals: Signals, mailbox: Mailbox, timeout: float
    ) -> None:
        self._allocation, self._peers, self._signals, self._mailbox = allocation, peers, signals, mailbox
        self._timeout = timeout
        # For each rank, the time of its last heartbeat, and when we first saw that heartbeat.
        self._heartbeats: dict[int, tuple[float | None, float]] = {}

    def watch(self, ranks: dict[int, Child], helpers: list[Child]) -> None:
        """Return once every rank of the job has finished. Otherwise raise the first cause.

        The ranks can still save after the loss of one of the `helpers`, which are servers and episode processes.
        """
        lost_helper, stopping, give_up_at = None, False, float("inf")
        while True:
            nodes = self._exchange_status(ranks, helpers)
            if failed := any(node.lost_rank or node.report for node in nodes):
                time.sleep(_ROUND_SECONDS)  # the cause may be on a node that looked just before it happened
                nodes = self._exchange_status(ranks, helpers)
            if all(node.finished for node in nodes):
                return
            number = next((node.signal for node in nodes if node.signal), None)
            # A signal to the whole job may end the servers too, which is then no failure.
            if not stopping and not number:
                lost_helper = _lost_helper(nodes)
            if failed:
                raise lost_helper or _first_cause(nodes, number)

            if not stopping and (number or lost_helper or any(node.stop_requested for node in nodes)):
                if not any(node.training for node in nodes):
                    raise lost_helper or _stopped("stopped before training began", number)
                self._request_stop(number)
                stopping, give_up_at = True, time.monotonic() + self._timeout if lost_helper else give_up_at
            if lost_helper and self._peers.exchange(time.monotonic() > give_up_at, self._timeout / 2)[0]:
                raise lost_helper
            if any(node.out_of_time for node in nodes):
                raise Stopped("the job reached its time limit before it could save a checkpoint")
            time.sleep(_ROUND_SECONDS)

    def _request_stop(self, number: int | None) -> None:
        self._mailbox.request_stop()
        log.info(
            "stopping as soon as the run can be saved%s", "; Ctrl-C again stops at once" * (number == signal.SIGINT)
        )

    def _exchange_status(self, ranks: dict[int, Child], helpers: list[Child]) -> list[_Status]:
        deadline, stop_file = self._allocation.deadline, self._allocation.stop_file
        status = _Status(
            lost_rank=next(filter(None, (self._rank_failure(rank, child) for rank, child in ranks.items())), None),
            lost_helper=next((each.exit_report() for each in helpers if each.process.poll() is not None), None),
            report=self._mailbox.first_report(),
            signal=self._signals.received,
            stop_requested=self._mailbox.stop_is_requested() or bool(stop_file and stop_file.exists()),
            out_of_time=deadline is not None and time.time() > deadline - _LAST_MOMENT_SECONDS,
            training=self._mailbox.is_training(),
            finished=all(child.process.poll() == 0 for child in ranks.values()),
        )
        return self._peers.exchange(status, self._timeout / 2)

    def _rank_failure(self, rank: int, child: Child) -> RunError | None:
        """Return an error if the rank has died or is frozen.

        A rank counts as frozen after half the timeout, so that it is named before the ranks that wait for it time out.
        """
        if (status := child.process.poll()) is not None:
            return Fault(child.exit_report()) if status else None
        beat = self._mailbox.last_heartbeat(rank)
        if beat is None or beat != self._heartbeats.get(rank, (None,))[0]:
            self._heartbeats[rank] = beat, time.monotonic()
        if time.monotonic() - self._heartbeats[rank][1] > self._timeout / 2:
            return Fault(f"{child.name} has been frozen for {self._timeout / 2:g} s. Its log is {child.log}")
        return None


def _lost_helper(nodes: list[_Status]) -> RunError | None:
    """Return an error if a vLLM server or an episode process has ended.

    Before training begins that is no `Fault`, since the process most likely cannot run with its settings.
    """
    if not (report := next((node.lost_helper for node in nodes if node.lost_helper), None)):
        return None
    return Fault(report) if any(node.training for node in nodes) and not would_recur(report) else RunError(report)


def _first_cause(nodes: list[_Status], number: int | None) -> RunError:
    """Return the error that ended the job. A lost rank comes first, since it makes the other ranks fail too."""
    if lost := next((node.lost_rank for node in nodes if node.lost_rank), None):
        return lost
    _, error = min((node.report for node in nodes if node.report), key=lambda report: report[0])
    is_a_stop = isinstance(error, Stopped) or (number and isinstance(error, ServerFailed))
    return _stopped(str(error), number) if is_a_stop else error


def _stopped(message: str, number: int | None) -> Stopped:
    """Return a `Stopped` with the exit status that a shell expects of a program that signal `number` has ended."""
    stopped = Stopped(message)
    if number not in (None, signal.SIGUSR1):
        stopped.exit_status = 128 + int(number or 0)
    return stopped
