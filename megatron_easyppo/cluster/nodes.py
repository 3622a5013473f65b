"""The launchers of a job, one on each node: how they find each other, and how they talk.

The head node writes a free port and a key to a file in the run folder that only its owner can read. The user therefore
need not choose a port, two jobs can share a node, and no other user's process can join.
"""

import json
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

import psutil

from megatron_easyppo.errors import Fault, RunError, UserError, attempt, unwrap

LOOPBACK = "127.0.0.1"
JOIN_TIMEOUT_SECONDS = 600
_HANDSHAKE_SECONDS = 5
_START_UP_SECONDS = 1800


@dataclass(frozen=True)
class Allocation:
    """What a scheduler, or the user, has given the job."""

    nodes: int = 1
    node_rank: int = 0
    head: str = LOOPBACK  # node 0's name or address
    deadline: float | None = None  # Unix time
    stop_file: Path | None = None
    restart_file: Path | None = None


@dataclass(frozen=True)
class Node:
    name: str
    address: str  # on the interface that reaches the head

    @property
    def interface(self) -> str:
        """The name of the network interface that has this address. It can only be looked up on the node itself."""
        interfaces = psutil.net_if_addrs().items()
        return next((name for name, entries in interfaces if any(e.address == self.address for e in entries)), "lo")


class Peers:
    """The connections between a job's launchers: the head node has a link to each of the others.

    Every launcher must make the same calls in the same order.
    """

    def __init__(self, rank: int, links: list[Connection], address: str) -> None:
        self.rank, self.is_head, self._links = rank, rank == 0, links
        self.nodes: list[Node] = []
        self.nodes = self.exchange(Node(socket.gethostname(), address))

    def exchange[T](self, value: T, timeout: float = _START_UP_SECONDS) -> list[T]:
        """Send `value` to all nodes, and return every node's value, by node rank."""
        if not self.is_head:
            with suppress(OSError):
                self._links[0].send(value)
            # Wait twice as long as the head does, so that its report of another lost node arrives first.
            result = self._receive(self._links[0], 0, 2 * timeout)
        else:
            result = [value, *(self._receive(link, rank, timeout) for rank, link in enumerate(self._links, 1))]
            result = next((entry for entry in result if isinstance(entry, NodeLost)), result)
            for link in self._links:
                with suppress(OSError):
                    link.send(result)
        if isinstance(result, NodeLost):
            raise result
        return result

    def on_all[T](self, compute: Callable[[], T], timeout: float = _START_UP_SECONDS) -> list[T]:
        """Run `compute` on every node, and return all results. If it raises a RunError on one node, all nodes do."""
        outcome = attempt(compute)
        if isinstance(outcome, RunError) and not self.is_head:
            outcome = type(outcome)(f"on {self.nodes[self.rank].name}: {outcome}")
        return [unwrap(result) for result in self.exchange(outcome, timeout)]

    def from_head[T](self, compute: Callable[[], T]) -> T:
        return self.on_all(compute if self.is_head else lambda: None)[0]  # type: ignore[return-value]

    def _receive(self, link: Connection, rank: int, timeout: float) -> Any:
        try:
            if link.poll(timeout):
                return link.recv()
            what = f"has not answered for {timeout:g} s"
        except (EOFError, OSError):
            what = "has closed its connection"
        name = f" ({self.nodes[rank].name})" if self.nodes else ""
        return NodeLost(f"the launcher on node {rank}{name} {what}. Its log is that node's standard output")


class NodeLost(Fault):
    """A node's launcher has ended or does not answer, so the launchers can no longer communicate."""


@contextmanager
def join(allocation: Allocation, folder: Path) -> Iterator[Peers]:
    """Connect the launchers of all nodes. `folder` is shared by all nodes, and the head node has locked it."""
    invitation, deadline = folder / ".invitation", time.monotonic() + JOIN_TIMEOUT_SECONDS
    links: list[Connection]
    with ExitStack() as stack:
        if allocation.nodes == 1:
            links, address = [], LOOPBACK
        elif allocation.node_rank == 0:
            stack.callback(invitation.unlink, missing_ok=True)
            links, address = _accept_other_nodes(allocation, invitation, deadline)
            invitation.unlink()
        else:
            links, address = _connect_to_head(allocation, invitation, deadline)
        yield Peers(allocation.node_rank, [stack.enter_context(link) for link in links], address)


def _accept_other_nodes(allocation: Allocation, invitation: Path, deadline: float) -> tuple[list[Connection], str]:
    address, key = _resolve(allocation.head), secrets.token_hex()
    # Many machines call themselves by a loopback address, while the others reach them by another.
    unknown = ip_address(address).is_loopback and allocation.head not in (address, "localhost")
    try:
        listener = socket.create_server(("" if unknown else address, 0), backlog=allocation.nodes)
    except OSError as error:
        raise UserError(f"--head {allocation.head} must name this node, as its rank is 0: {error.strerror}") from None
    invitation.unlink(missing_ok=True)
    with open(invitation, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        json.dump({"port": listener.getsockname()[1], "key": key}, file)

    links: dict[int, Connection] = {}
    with listener:
        listener.settimeout(1)
        while missing := [rank for rank in range(1, allocation.nodes) if rank not in links]:
            if time.monotonic() > deadline:
                raise Fault(
                    f"the nodes of rank {missing} did not join within {JOIN_TIMEOUT_SECONDS} s: check that they can "
                    f"reach {allocation.head}, and that all nodes share {invitation.parent}"
                )
            with suppress(OSError, EOFError, AuthenticationError):
                link, local_address = authenticate(listener.accept()[0], key, deliver_challenge, answer_challenge)
                rank, nodes = link.recv()
                if rank not in missing or nodes != allocation.nodes:
                    raise UserError(
                        f"a node joined with --node-rank={rank} and --nodes={nodes}, but the head node has "
                        f"--nodes={allocation.nodes} and is waiting for the node ranks {missing}"
                    )
                links[rank], address = link, local_address
    return [links[rank] for rank in sorted(links)], address


def _connect_to_head(allocation: Allocation, invitation: Path, deadline: float) -> tuple[list[Connection], str]:
    head = _resolve(allocation.head)
    while True:
        try:  # until the head has replaced it, the invitation may be absent, or an earlier job's
            details = json.loads(invitation.read_bytes())
            connection = socket.create_connection((head, details["port"]), _HANDSHAKE_SECONDS)
            link, address = authenticate(connection, details["key"], answer_challenge, deliver_challenge)
            link.send((allocation.node_rank, allocation.nodes))
            return [link], address
        except (OSError, ValueError, EOFError, AuthenticationError) as error:
            if time.monotonic() > deadline:
                raise RunError(
                    f"could not join the head, {allocation.head}, within {JOIN_TIMEOUT_SECONDS} s: {error!r}. "
                    f"{invitation.parent} must be on a file system that all nodes share"
                ) from None
            time.sleep(0.5)


def authenticate(
    connection: socket.socket, key: str, *steps: Callable, seconds: float = _HANDSHAKE_SECONDS
) -> tuple[Connection, str]:
    """Have both sides prove that they know the key, before either unpickles anything.

    Return the connection, and the address of this side.
    """
    address = connection.getsockname()[0]
    connection.setblocking(True)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(seconds), 0))
    link = Connection(connection.detach())
    for step in steps:
        step(link, key.encode())
    return link, address


def _resolve(head: str) -> str:
    try:
        return socket.gethostbyname(head)
    except (OSError, UnicodeError):
        raise UserError(f"--head {head} is not a host name or an IPv4 address that this node knows") from None
