"""Runs in each vLLM worker: receivers for the two transports that vLLM lacks. vLLM shards the tensors they load."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor
from torch.nn import Module
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.model_executor.model_loader.reload import finish_reload, start_reload


@dataclass
class Bucket(WeightTransferUpdateInfo):
    paths: list[str]  # by worker, each on that worker's node


class FileReceiver(WeightTransferEngine):
    init_info_cls = WeightTransferInitInfo
    update_info_cls = Bucket

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        """Files need no connection."""

    def shutdown(self) -> None:
        """Files leave no connection to close."""

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def receive_weights(self, update_info: Bucket) -> None:
        # Each tensor has memory of its own, as a layerwise reload keeps it until its layer is whole.
        with safe_open(update_info.paths[self.parallel_config.rank], "pt", device=str(self.device)) as file:
            for name in file.keys():  # noqa: SIM118
                with _errors_naming(name):
                    self.model.load_weights([(name, file.get_tensor(name))])

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)
        _repack_cpu_experts(self.model)


class GlooReceiver(NCCLWeightTransferEngine):
    """vLLM's NCCL receiver, with gloo in the place of its communicator."""

    def init_transfer_engine(self, init_info: Any) -> None:
        store = dist.TCPStore(init_info.master_address, init_info.master_port)
        self.rank_offset = init_info.rank_offset
        self.model_update_group = _Gloo(store, self.rank_offset + self.parallel_config.rank, init_info.world_size)

    def receive_weights(self, update_info: Any) -> None:
        for name, dtype, shape in zip(update_info.names, update_info.dtype_names, update_info.shapes, strict=True):
            with _errors_naming(name):
                super().receive_weights(replace(update_info, names=[name], dtype_names=[dtype], shapes=[shape]))

    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        _repack_cpu_experts(self.model)


def _repack_cpu_experts(model: Module) -> None:
    """vLLM packs experts for its CPU kernel only at start-up, and would read reloaded ones as if they were packed."""
    for layer in model.modules():
        kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
        if kernel and hasattr(layer, "w13_weight") and layer.w13_weight.is_cpu:
            kernel.fused_experts.process_weights_after_loading(layer)


class _Gloo:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, timedelta(days=1))  # the sender keeps the time

    def broadcast(self, tensor: Tensor, src: int, stream: object) -> None:
        self._group.broadcast(tensor, src).wait()

    def destroy(self) -> None:
        del self._group


@contextmanager
def _errors_naming(tensor: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RuntimeError(f"cannot load {tensor}: {error!r}") from error
