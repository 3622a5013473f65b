"""How buckets of weights get from the trainer's ranks to vLLM's workers. Every rank has every bucket.

On GPUs the receivers are vLLM's own: CUDA IPC for a shared GPU, on which NCCL allows only one rank, and NCCL otherwise.
On CPUs, files and gloo take their places.
"""

import asyncio
import base64
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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
from megatron_easyppo.errors import ServerFailed
from megatron_easyppo.sampling.engine import Weights
from megatron_easyppo.sampling.shared_gpus import SharedGpus
from megatron_easyppo.weights.storage import in_buckets

Bucket = dict[str, Tensor]
Step = Callable[[], None]


class Transport(ABC):
    def __init__(self, launch: Launch, world: World, gpus: SharedGpus) -> None:
        self._launch, self._world, self._gpus = launch, world, gpus
        self._servers, self._placement = launch.servers, launch.placement

    def connect(self) -> None:
        """On rank 0, once the servers are up."""
        self._post("/init_weight_transfer_engine", "init_info", [{} for _ in self._servers])

    def send(self, weights: Weights, before: Step = lambda: None, after: Step = lambda: None) -> None:
        """On every rank, all of which raise a server's failure. Rank 0 alone runs `before` and `after`."""
        self._world.from_leader(before)
        self._send_buckets(weights)
        self._gpus.hand_over()
        self._world.from_leader(after)

    def _send_buckets(self, weights: Weights) -> None:
        # The next bucket is gathered, over the trainer's own groups, while this one travels.
        with ThreadPoolExecutor(1, initializer=self._world.claim_device) as sender:
            sending = sender.submit(lambda: None)
            for bucket in in_buckets(weights, self._launch.config.rollout.sync_bucket_megabytes * 2**20):
                sending.result()
                sending = sender.submit(self._send_or_explain, bucket)
            sending.result()

    def _send_or_explain(self, bucket: Bucket) -> None:
        try:
            self._send(bucket)
        except ServerFailed as error:
            first, *_, last = [*bucket] * 2
            raise ServerFailed(f"{error}\nIt was being sent the tensors from {first} to {last}") from None

    @abstractmethod
    def _send(self, bucket: Bucket) -> None:
        """Returns when every server has loaded the bucket."""

    def _post(self, route: str, field: str, bodies: list[dict[str, Any]], *meanwhile: Callable[[], Any]) -> None:
        """The first error is raised at once: the other calls may be waiting for the one that failed."""
        posts = [server.request(route, {field: body}) for server, body in zip(self._servers, bodies, strict=True)]
        event_loop.run(event_loop.gather(*posts, *map(asyncio.to_thread, meanwhile)))

    def _update(self, bodies: Callable[[], list[dict[str, Any]]], *meanwhile: Callable[[], Any]) -> None:
        self._world.from_leader(lambda: self._post("/update_weights", "update_info", bodies(), *meanwhile))


class Files(Transport):
    """The first rank of each node that has a server writes the bucket there."""

    def _send(self, bucket: Bucket) -> None:
        nodes = [device.node for device in self._placement.ranks]
        writers = [nodes.index(devices[0].node) for devices in self._placement.servers]
        path = self._launch.scratch / "bucket.safetensors"
        if writes := self._world.rank in writers:
            save_file(bucket, path)
        try:
            paths = self._world.on_all(lambda: str(path))
            self._update(lambda: [{"path": paths[writer]} for writer in writers])
        finally:
            if writes:
                path.unlink()  # and never overwritten: a server may still have the file mapped


class CudaIpc(Transport):
    """Each rank lends its copy of the bucket to the vLLM worker on its GPU."""

    def _send_buckets(self, weights: Weights) -> None:
        """To open an expandable segment, a worker must be allowed to trace this process, which many kernels forbid.

        So new memory comes from fixed segments meanwhile. Each tensor is copied there, as it may be a parameter itself.
        """
        settings = torch._C._accelerator_getAllocatorSettings()
        torch._C._accelerator_setAllocatorSettings(fixed_segments(settings))
        try:
            super()._send_buckets((name, tensor.clone()) for name, tensor in weights)
        finally:
            torch._C._accelerator_setAllocatorSettings(settings)

    def _send(self, bucket: Bucket) -> None:
        ranks, servers = self._placement.ranks, self._placement.servers
        handles: list[dict[str, Any]] = []
        # torch keeps a tensor's memory until a receiver has released it, so only a rank with a worker makes handles.
        if any(ranks[self._world.rank] in devices for devices in servers):
            gpu = str(torch.cuda.get_device_properties(self._world.device).uuid)
            handles = [{gpu: reduce_tensor(tensor)[1]} for tensor in bucket.values()]
            torch.cuda.synchronize()  # the worker reads outside this process's streams
        everyone = self._world.on_all(lambda: handles)
        self._update(lambda: [ipc_update(bucket, [everyone[ranks.index(d)] for d in devices]) for devices in servers])


class Broadcast(Transport):
    """Rank 0 forms a group with all the servers' workers."""

    def connect(self) -> None:
        rendezvous, join = self._open_group()
        widths = [server.width for server in self._servers]
        self._post(
            "/init_weight_transfer_engine",
            "init_info",
            group_places(rendezvous, widths),
            partial(join, 1 + sum(widths)),
        )

    def _send(self, bucket: Bucket) -> None:
        # In a thread of its own, so that a receiver's error ends the wait for that receiver.
        self._update(lambda: [describe(bucket)] * len(self._servers), partial(self._broadcast, bucket))

    @abstractmethod
    def _open_group(self) -> tuple[dict[str, Any], Callable[[int], None]]:
        """What tells the workers where to meet, and the function that joins them in a group of a given size."""

    @abstractmethod
    def _broadcast(self, bucket: Bucket) -> None: ...


class Nccl(Broadcast):
    def _open_group(self) -> tuple[dict[str, Any], Callable[[int], None]]:
        """By NCCL's own id, which travels under the secret. vLLM's other way unpickles from an open port."""
        from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
        from vllm.distributed.weight_transfer.nccl_common import uid_init_process_group

        unique_id = bytes(NCCLLibrary().ncclGetUniqueId().internal)

        def join(size: int) -> None:
            self._world.claim_device()
            self._group = uid_init_process_group(unique_id, 0, size, self._world.device)

        return {"nccl_unique_id_b64": base64.b64encode(unique_id).decode()}, join

    def _send(self, bucket: Bucket) -> None:
        try:
            super()._send(bucket)
        except ServerFailed:
            if self._world.is_leader:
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
        store = host_store(self._launch.nodes[0].address)

        def join(size: int) -> None:
            timeout = timedelta(seconds=self._launch.config.run.hang_timeout_seconds)
            self._group: Any = dist.ProcessGroupGloo(store, 0, size, timeout)

        return {"master_address": store.host, "master_port": store.port}, join

    def _broadcast(self, bucket: Bucket) -> None:
        try:
            for tensor in bucket.values():
                self._group.broadcast(tensor.contiguous(), 0).wait()
        except RuntimeError as error:
            raise ServerFailed(
                f"a vLLM server stopped receiving: {error}. The logs are in {self._launch.run.logs}"
            ) from None


def open_transport(launch: Launch, world: World, gpus: SharedGpus) -> Transport:
    kinds: dict[str, Callable[[Launch, World, SharedGpus], Transport]] = {
        "files": Files,
        "ipc": CudaIpc,
        "nccl": Nccl,
        "gloo": Gloo,
    }
    return kinds[launch.placement.transport](launch, world, gpus)


def describe(bucket: Bucket) -> dict[str, Any]:
    return {
        "names": list(bucket),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
        "shapes": [list(tensor.shape) for tensor in bucket.values()],
    }


def ipc_update(bucket: Bucket, handles_by_worker: list[list[dict[str, Any]]]) -> dict[str, Any]:
    """A worker finds its handle to each tensor under its GPU's UUID."""
    by_tensor = zip(*handles_by_worker, strict=True)
    merged = [{gpu: handle for entry in entries for gpu, handle in entry.items()} for entries in by_tensor]
    return describe(bucket) | {"ipc_handles_pickled": base64.b64encode(pickle.dumps(merged)).decode()}


def group_places(rendezvous: dict[str, Any], widths: list[int]) -> list[dict[str, Any]]:
    """Each server's workers take consecutive ranks, after the sender's 0."""
    size = 1 + sum(widths)
    return [rendezvous | {"rank_offset": 1 + sum(widths[:i]), "world_size": size} for i in range(len(widths))]
