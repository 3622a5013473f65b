"""How buckets of weights get from the trainer's ranks to vLLM's workers.

Every rank has every bucket, gathered within its own replica. Each server has one rank as its sender.

On GPUs the receivers are vLLM's own: CUDA IPC for a shared GPU, on which NCCL allows only one rank, and NCCL otherwise.
On CPUs, files and gloo take their places.
"""

import asyncio
import base64
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from megatron_easyppo import event_loop
from megatron_easyppo.cluster.environment import fixed_segments
from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.world import World, host_store
from megatron_easyppo.errors import ServerFailed, ServerLost, attempt, unwrap
from megatron_easyppo.sampling.engine import Weights
from megatron_easyppo.sampling.shared_gpus import SharedGpus
from megatron_easyppo.weights.storage import in_buckets

Bucket = dict[str, Tensor]
Body = dict[str, Any]
Step = Callable[[], None]


class Transport(ABC):
    """Sends weights to the servers. Every rank calls every public method, and all raise a server's failure."""

    def __init__(self, launch: Launch, world: World, gpus: SharedGpus) -> None:
        self._launch = launch
        self._world = world
        self._gpus = gpus
        self._placement = launch.placement
        # The servers that this rank sends to.
        self._own = [index for index in range(len(launch.servers)) if self._sender_of(index) == world.rank]
        self._failure: ServerFailed | None = None  # in the present update
        self._has_succeeded = False

    def connect(self) -> None:
        """Set up the connections to the servers, which must be ready."""
        outcome = attempt(self._connect) if self._own else None
        self._world.wait_for_all()
        self._world.on_all(lambda: unwrap(outcome))

    def send(self, weights: Weights, before: Step = lambda: None, after: Step = lambda: None) -> None:
        """Send all of the weights, bucket by bucket. Rank 0 alone runs `before` and `after`."""
        self._world.from_leader(before)
        self._failure = None
        self._send_buckets(weights)
        self._world.on_all(lambda: unwrap(self._failure))
        self._has_succeeded = True
        self._gpus.hand_over()
        self._world.from_leader(after)

    @abstractmethod
    def _sender_of(self, server: int) -> int: ...

    @abstractmethod
    def _offer(self, bucket: Bucket) -> AbstractContextManager[list[Body]]:
        """On every rank: keep the bucket available, and give the request that tells its servers how to get it."""

    def _connect(self) -> None:
        self._post("/init_weight_transfer_engine", "init_info", [{} for _ in self._own])

    def _deliver(self, bucket: Bucket, updates: list[Body]) -> None:
        self._post("/update_weights", "update_info", updates)

    def _send_buckets(self, weights: Weights) -> None:
        # The next bucket is gathered, over the trainer's own groups, while this one travels.
        with ThreadPoolExecutor(1, initializer=self._world.claim_device) as sender:
            sending = sender.submit(lambda: None)
            for bucket in in_buckets(weights, self._launch.config.rollout.sync_bucket_megabytes * 2**20):
                sending.result()
                sending = sender.submit(self._send, bucket)
            sending.result()

    def _send(self, bucket: Bucket) -> None:
        """Send one bucket.

        A sender that has failed still takes part, as the others hear of that only after the last.
        """
        with self._offer(bucket) as updates:
            try:
                if self._own and not self._failure:
                    self._deliver(bucket, updates)
            except ServerFailed as error:
                first, *_, last = [*bucket] * 2
                kind = type(error) if self._has_succeeded else ServerFailed  # the first shows whether it can work
                self._failure = kind(f"{error}\nThe weight sync was sending it the tensors from {first} to {last}")
            # Here, where a slow server cannot outlast the timeout of the collective that gathers the next bucket.
            self._world.wait_for_all()

    def _post(self, route: str, field: str, bodies: list[Body], *meanwhile: Callable[[], Any]) -> None:
        """Post a body to each of this rank's servers, while the functions in `meanwhile` run in threads.

        The first error is raised at once, since the other calls may be waiting for the one that failed.
        """
        servers = [self._launch.servers[index] for index in self._own]
        posts = [server.request(route, {field: body}) for server, body in zip(servers, bodies, strict=True)]
        event_loop.run(event_loop.gather(*posts, *map(asyncio.to_thread, meanwhile)))


class Files(Transport):
    """The first rank of each node that has a server writes the bucket there."""

    def connect(self) -> None:
        self._path = self._launch.scratch / "bucket.safetensors"
        paths = self._world.on_all(lambda: str(self._path))
        writers = [[self._first_rank_on(device.node) for device in devices] for devices in self._placement.servers]
        self._writes = any(self._world.rank in own for own in writers)
        self._updates = [{"paths": [paths[writer] for writer in writers[server]]} for server in self._own]
        super().connect()

    def _sender_of(self, server: int) -> int:
        return self._first_rank_on(self._placement.servers[server][0].node)

    def _first_rank_on(self, node: int) -> int:
        return next(rank for rank, device in enumerate(self._placement.ranks) if device.node == node)

    @contextmanager
    def _offer(self, bucket: Bucket) -> Iterator[list[Body]]:
        if self._writes:
            save_file(bucket, self._path)
        try:
            self._world.wait_for_all()  # a server may span nodes
            yield self._updates
        finally:
            if self._writes:
                self._path.unlink()  # and never overwritten: a server may still have the file mapped


class CudaIpc(Transport):
    """Each rank lends its copy of the bucket to the vLLM worker on its GPU."""

    def connect(self) -> None:
        lenders = [list(map(self._placement.ranks.index, devices)) for devices in self._placement.servers]
        timeout = timedelta(seconds=self._launch.config.run.hang_timeout_seconds)
        # The ranks on the GPUs of one server. None for a rank that shares its GPU with no server.
        self._lenders: Any = dist.new_subgroups_by_enumeration(lenders, timeout, "gloo")[0]
        super().connect()

    def _sender_of(self, server: int) -> int:
        return self._placement.ranks.index(self._placement.servers[server][0])

    def _send_buckets(self, weights: Weights) -> None:
        """Send copies of the tensors, which are allocated in fixed segments.

        To open an expandable segment, a worker must be allowed to trace this process, which many kernels forbid. Each
        tensor is copied because it may be a parameter itself, which lies in such a segment.
        """
        settings = torch._C._accelerator_getAllocatorSettings()
        torch._C._accelerator_setAllocatorSettings(fixed_segments(settings))
        try:
            super()._send_buckets((name, tensor.clone()) for name, tensor in weights)
        finally:
            torch._C._accelerator_setAllocatorSettings(settings)

    def _offer(self, bucket: Bucket) -> AbstractContextManager[list[Body]]:
        # torch keeps a tensor's memory until a receiver has released it, so handles are made only for one that will.
        if self._lenders is None:
            return nullcontext([])
        has_failed = [self._failure is not None]
        dist.broadcast_object_list(has_failed, group=self._lenders, group_src=0)
        if has_failed[0]:
            return nullcontext([])
        gpu = str(torch.cuda.get_device_properties(self._world.device).uuid)
        handles = [{gpu: reduce_tensor(tensor)[1]} for tensor in bucket.values()]
        torch.cuda.synchronize()  # the worker reads outside this process's streams
        by_worker: list[Any] = [None] * self._lenders.size()
        dist.all_gather_object(by_worker, handles, group=self._lenders)
        return nullcontext([ipc_update(bucket, by_worker) for _ in self._own])


class Broadcast(Transport):
    """Each sender forms a group with its servers' workers. The senders are spread evenly over the ranks."""

    def _sender_of(self, server: int) -> int:
        return server * len(self._placement.ranks) // len(self._launch.servers)

    def _connect(self) -> None:
        rendezvous, join = self._open_group()
        widths = [self._launch.servers[index].width for index in self._own]
        places = group_places(rendezvous, widths)
        self._post("/init_weight_transfer_engine", "init_info", places, partial(join, 1 + sum(widths)))

    def _offer(self, bucket: Bucket) -> AbstractContextManager[list[Body]]:
        return nullcontext([describe(bucket)] * len(self._own))

    def _deliver(self, bucket: Bucket, updates: list[Body]) -> None:
        # In a thread of its own, so that a receiver's error ends the wait for that receiver.
        self._post("/update_weights", "update_info", updates, partial(self._broadcast, bucket))

    @abstractmethod
    def _open_group(self) -> tuple[Body, Callable[[int], None]]:
        """What tells the workers where to meet, and the function that joins them in a group of a given size."""

    @abstractmethod
    def _broadcast(self, bucket: Bucket) -> None: ...


class Nccl(Broadcast):
    def _open_group(self) -> tuple[dict[str, Any], Callable[[int], None]]:
        """The workers meet by NCCL's unique id, sent under the job's secret.

        vLLM's other way unpickles from an open port.
        """
        from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
        from vllm.distributed.weight_transfer.nccl_common import uid_init_process_group

        unique_id = bytes(NCCLLibrary().ncclGetUniqueId().internal)

        def join(size: int) -> None:
            self._world.claim_device()
            self._group = uid_init_process_group(unique_id, 0, size, self._world.device)

        return {"nccl_unique_id_b64": base64.b64encode(unique_id).decode()}, join

    def _deliver(self, bucket: Bucket, updates: list[Body]) -> None:
        try:
            super()._deliver(bucket, updates)
        except ServerFailed:
            self._group.destroy()  # a broadcast that nobody receives would block this GPU, and so the save
            raise

    def _broadcast(self, bucket: Bucket) -> None:
        self._world.claim_device()
        stream = torch.cuda.default_stream()  # the one that made the bucket
        for tensor in bucket.values():
            self._group.broadcast(tensor.contiguous(), src=0, stream=stream)
        stream.synchronize()


class Gloo(Broadcast):
    def _open_group(self) -> tuple[dict[str, Any], Callable[[int], None]]:
        store = host_store(self._launch.nodes[self._placement.ranks[self._world.rank].node].address)

        def join(size: int) -> None:
            timeout = timedelta(seconds=self._launch.config.run.hang_timeout_seconds)
            self._group: Any = dist.ProcessGroupGloo(store, 0, size, timeout)

        return {"master_address": store.host, "master_port": store.port}, join

    def _broadcast(self, bucket: Bucket) -> None:
        try:
            for tensor in bucket.values():
                self._group.broadcast(tensor.contiguous(), 0).wait()
        except RuntimeError as error:
            raise ServerLost(
                f"a vLLM server stopped receiving: {error}. The logs are in {self._launch.run.logs}"
            ) from None


def open_transport(launch: Launch, world: World, gpus: SharedGpus) -> Transport:
    kinds: dict[str, Callable[[Launch, World, SharedGpus], Transport]] = {
        "files": Files,
        "ipc": CudaIpc,
        "nccl": Nccl,
        "gloo": Gloo,
    }
    transport = kinds[launch.placement.transport](launch, world, gpus)
    transport.connect()
    return transport


def describe(bucket: Bucket) -> dict[str, Any]:
    return {
        "names": list(bucket),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
        "shapes": [list(tensor.shape) for tensor in bucket.values()],
    }


def ipc_update(bucket: Bucket, handles_by_worker: list[list[dict[str, Any]]]) -> dict[str, Any]:
    """The update request for a bucket. Each worker finds its handle to each tensor under its GPU's UUID."""
    by_tensor = zip(*handles_by_worker, strict=True)
    merged = [{gpu: handle for entry in entries for gpu, handle in entry.items()} for entries in by_tensor]
    return describe(bucket) | {"ipc_handles_pickled": base64.b64encode(pickle.dumps(merged)).decode()}


def group_places(rendezvous: dict[str, Any], widths: list[int]) -> list[dict[str, Any]]:
    """Each server's request to join the group. Its workers take consecutive ranks, after the sender's 0."""
    size = 1 + sum(widths)
    return [rendezvous | {"rank_offset": 1 + sum(widths[:i]), "world_size": size} for i in range(len(widths))]
