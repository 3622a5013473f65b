"""Runs in each vLLM worker: loads buckets of whole tensors from files, and lets vLLM shard and fuse them."""

from collections.abc import Iterator
from dataclasses import dataclass

from safetensors import safe_open
from torch import Tensor
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.model_loader.reload import finish_reload, start_reload


@dataclass
class Bucket(WeightTransferUpdateInfo):
    path: str


class FileReceiver(WeightTransferEngine):
    init_info_cls = WeightTransferInitInfo
    update_info_cls = Bucket

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        """Files need no connection."""

    def shutdown(self) -> None:
        """Nor do they leave one to close."""

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def receive_weights(self, update_info: Bucket) -> None:
        current = update_info.path

        def tensors() -> Iterator[tuple[str, Tensor]]:
            nonlocal current
            # Each tensor has memory of its own, as a layerwise reload keeps it until its layer is whole.
            with safe_open(update_info.path, "pt", device=str(self.device)) as file:
                for current in file.keys():  # noqa: SIM118
                    yield current, file.get_tensor(current)

        try:
            self.model.load_weights(tensors())
        except Exception as error:
            raise RuntimeError(f"cannot load {current}: {error!r}") from error

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)
