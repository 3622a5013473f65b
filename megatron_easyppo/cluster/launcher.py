"""A job on one of its nodes: the launcher starts its servers and ranks, and ends them all together."""

import os
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from megatron_easyppo.cluster.environment import (
    HOST_ALLOCATOR_VARIABLES,
    compile_caches,
    raise_resource_limits,
    users_variables,
    with_expandable_segments,
    without_expandable_segments,
)
from megatron_easyppo.cluster.hardware import count_gpus, gpu_memory_bytes
from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.nodes import LOOPBACK, Allocation, Peers, join
from megatron_easyppo.cluster.placement import Placement
from megatron_easyppo.cluster.processes import Child, Children
from megatron_easyppo.cluster.rank import ENDING, rank_command
from megatron_easyppo.cluster.remote import Listener
from megatron_easyppo.cluster.supervisor import Signals, Supervisor
from megatron_easyppo.cluster.world import host_store
from megatron_easyppo.config import Config
from megatron_easyppo.episodes.node import node_command
from megatron_easyppo.runs.fingerprints import Fingerprints
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.runs.resume import ResumePoint
from megatron_easyppo.sampling.vllm.cache_size import most_sequences
from megatron_easyppo.sampling.vllm.command import Part, server_command, server_environment
from megatron_easyppo.sampling.vllm.plugin import SECRET_VARIABLE
from megatron_easyppo.sampling.vllm.server import REQUESTS_IN_FLIGHT, Server
from megatron_easyppo.sampling.vllm.speculation import write_draft
from megatron_easyppo.trainer.memory import Model, trained_models
from megatron_easyppo.weights.folder import ModelFolder
from megatron_easyppo.weights.tiktoken_vocabulary import has_only_tiktoken


@dataclass(frozen=True)
class Plan:
    """A job that has passed its checks, and is ready to be started."""

    config: Config  # with the choices that were left to the hardware
    model: ModelFolder
    critic: ModelFolder | None  # if it does not start from `model`
    placement: Placement
    fingerprints: Fingerprints | None = None
    resumed: ResumePoint | None = None  # with its checksums verified

    @property
    def trained_models(self) -> dict[str, Model]:
        return trained_models(self.config, self.model.architecture, (self.critic or self.model).architecture)


@contextmanager
def open_launcher(allocation: Allocation, run: RunFolder) -> Iterator["Launcher"]:
    """Lock the run folder for this job, and wait for the job's other nodes."""
    signals = Signals()
    raise_resource_limits(uses_infiniband=allocation.nodes > 1 and Path("/dev/infiniband").exists())
    with run.locked() if allocation.node_rank == 0 else nullcontext(), join(allocation, run.path) as peers:
        yield Launcher(allocation, peers, signals)


class Launcher:
    """Starts and supervises one node's processes. Every node makes the same calls, and gets the same results."""

    def __init__(self, allocation: Allocation, peers: Peers, signals: Signals) -> None:
        self.allocation, self.peers, self._signals = allocation, peers, signals
        self.gpus = peers.on_all(count_gpus)  # by node

    def run(self, plan: Plan, work: str) -> None:
        """Call `work`, a "module:function", on every rank."""
        peers, config, run = self.peers, plan.config, RunFolder(Path(plan.config.run.dir))
        run.logs.mkdir(parents=True, exist_ok=True)
        with self._signals.deferred(), ExitStack() as stack:
            # Not in /dev/shm, which systemd's RemoveIPC empties whenever the user logs out of this node.
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="easyppo-")))
            store = host_store(peers.nodes[0].address) if peers.is_head and len(peers.nodes) > 1 else None
            store_port, secret = peers.exchange((store.port if store else None, secrets.token_urlsafe()))[0]
            servers, meeting_ports = self._reserve_ports(plan, run, stack)
            if servers and config.rollout.speculative_tokens:
                stack.callback(lambda: peers.is_head and shutil.rmtree(run.draft, ignore_errors=True))
                peers.from_head(lambda: write_draft(plan.model, run.draft))
            children = stack.enter_context(Children())
            listeners, helpers = self._start_episode_node(children, config, secret)
            launch = Launch(
                work, config, plan.model.path, peers.nodes, plan.placement, servers, store_port,
                self.allocation.deadline, scratch, plan.critic.root if plan.critic else None,
                plan.fingerprints, plan.resumed.path if plan.resumed else None, listeners,
            )  # fmt: skip
            helpers += self._start_servers(children, launch, plan.model, secret, meeting_ports)
            own_ranks = self._start_ranks(children, launch, secret)
            timeout = config.run.hang_timeout_seconds
            Supervisor(self.allocation, peers, self._signals, launch.mailbox, timeout).watch(own_ranks, helpers)

    def _reserve_ports(self, plan: Plan, run: RunFolder, stack: ExitStack) -> tuple[list[Server], list[int]]:
        """Reserve the vLLM servers' ports. Return all servers, and for each its rendezvous port if it spans nodes."""
        node, own = self.peers.nodes[self.peers.rank], {}

        def reserve() -> int:
            """A port that is bound but not listened on is given to no other job, yet vLLM can still take it."""
            holder = stack.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((node.address, 0))
            return holder.getsockname()[1]

        for index, devices in enumerate(plan.placement.servers):
            if devices[0].node == self.peers.rank:
                name, timeout = f"vLLM server {index} on {node.name}", plan.config.run.hang_timeout_seconds
                own[index] = (
                    Server(name, node.address, reserve(), len(devices), run.server_log(index), timeout),
                    reserve(),
                )
        everyone = sorted(entry for by_index in self.peers.exchange(own) for entry in by_index.items())
        return [server for _, (server, _) in everyone], [port for _, (_, port) in everyone]

    def _start_episode_node(
        self, children: Children, config: Config, secret: str
    ) -> tuple[list[Listener], list[Child]]:
        """Start this node's episode process, except on the head. Returns all nodes' listeners, and what was started."""
        node, own, started = self.peers.nodes[self.peers.rank], None, []
        if not (self.peers.is_head or config.run.replay):
            name, log = (
                f"the episode process on {node.name}",
                RunFolder(Path(config.run.dir)).episodes_log(self.peers.rank),
            )
            variables = (
                HOST_ALLOCATOR_VARIABLES | {"OMP_NUM_THREADS": "1"} | users_variables() | {SECRET_VARIABLE: secret}
            )
            # It listens from now on, so the head need not wait to connect.
            with socket.create_server((node.address, 0), backlog=socket.SOMAXCONN) as listening:
                own = Listener(name, node.address, listening.getsockname()[1], log)
                command = node_command(self.peers.rank, listening)
                started.append(children.start(name, command, variables, log, ENDING, [listening.fileno()]))
        return list(filter(None, self.peers.exchange(own))), started

    def _start_servers(
        self, children: Children, launch: Launch, model: ModelFolder, secret: str, meeting_ports: list[int]
    ) -> list[Child]:
        config, transport, here = launch.config, launch.placement.transport, self.peers.rank
        visible, started = os.environ.get("CUDA_VISIBLE_DEVICES"), []
        draft = launch.run.draft if config.rollout.speculative_tokens else None
        tokenizer = launch.scratch / "tokenizer" if has_only_tiktoken(model.path) else None
        if tokenizer:
            model.tokenizer.save_pretrained(tokenizer)
        for index, (server, devices) in enumerate(zip(launch.servers, launch.placement.servers, strict=True)):
            if here not in (nodes := sorted({device.node for device in devices})):
                continue
            own = [device.gpu for device in devices if device.node == here and device.gpu is not None]
            gpus = [visible.split(",")[gpu] if visible else str(gpu) for gpu in own]
            part = Part(nodes.index(here), len(nodes), meeting_ports[index]) if len(nodes) > 1 else None
            caches = compile_caches(f"gpu-{gpus[0]}" if gpus else "cpu")
            variables = without_expandable_segments(caches | self._environment(launch, secret, of_server=True))
            variables |= server_environment(gpus, transport, launch.nodes[here].address if part else LOOPBACK)
            sequences = REQUESTS_IN_FLIGHT
            if gpus and not model.architecture.is_foreign:
                actor = Model(model.architecture, is_policy=True)
                sequences = most_sequences(actor, config, server.width, gpu_memory_bytes())
            command = server_command(server, config, model, transport, bool(gpus), sequences, part, draft, tokenizer)
            name, log = (
                f"vLLM server {index} on {launch.nodes[here].name}",
                launch.run.server_log(index, nodes.index(here)),
            )
            started.append(children.start(name, command, variables, log))
        return started

    def _start_ranks(self, children: Children, launch: Launch, secret: str) -> dict[int, Child]:
        own = [rank for rank, device in enumerate(launch.placement.ranks) if device.node == self.peers.rank]
        # With one queue, Megatron's tensor-parallel collectives start in time to overlap its matmuls.
        defaults = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} | compile_caches("trainer")
        variables = with_expandable_segments(defaults | self._environment(launch, secret, of_server=False))
        # Libraries print to the logs. Only the progress display is given the terminal.
        terminal, started = os.dup(sys.stdout.fileno()), {}
        for rank in own:
            command, output = rank_command(launch, rank, terminal), launch.run.rank_log(rank)
            started[rank] = children.start(launch.name_of(rank), command, variables, output, ENDING, [terminal])
        os.close(terminal)
        return started

    def _environment(self, launch: Launch, secret: str, of_server: bool) -> dict[str, str]:
        """Return the environment of a rank or a server, in which the user's variables override our defaults.

        The number of threads follows the job's cores, and not the machine's.
        """
        node, interface = self.peers.rank, self.peers.nodes[self.peers.rank].interface
        ranks = sum(device.node == node for device in launch.placement.ranks)
        workers = sum(device.node == node for server in launch.placement.servers for device in server)
        take_turns = launch.config.rollout.placement == "colocated"
        sharers = (workers if of_server else ranks) if take_turns else workers + ranks
        threads = max(1, len(os.sched_getaffinity(0)) // max(1, sharers))
        defaults = HOST_ALLOCATOR_VARIABLES | {
            "OMP_NUM_THREADS": str(threads),
            "GLOO_SOCKET_IFNAME": interface,
            "NCCL_SOCKET_IFNAME": f"={interface}",
        }
        return {**defaults, **users_variables(), SECRET_VARIABLE: secret}
