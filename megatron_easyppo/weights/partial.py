"""A checkpoint's model of which only a part has trained. The rest is read from the model that it began from."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_easyppo.weights.storage import MegatronWeights, StoredWeights
from megatron_easyppo.weights.table import Place, Row
from megatron_easyppo.weights.trainable import Trainable


@dataclass(frozen=True)
class Base:
    """What a checkpoint's manifest records of the model that has its frozen weights."""

    path: str
    hub_name: str | None  # as ORG/NAME@COMMIT, if it came from the hub
    weights: str  # the fingerprint of that model's weights
    trainable: Trainable

    @classmethod
    def read(cls, entry: dict[str, Any]) -> "Base":
        fields = entry["trainable"] | {"lora_target_modules": tuple(entry["trainable"]["lora_target_modules"])}
        return cls(entry["path"], entry["hub_name"], entry["weights"], Trainable(**fields))

    def as_entry(self) -> dict[str, Any]:
        return asdict(self)


class WeightsOverBase:
    """Reads trained weights and their base model's as one whole model. Adapters are merged in the run's `dtype`."""

    def __init__(
        self, trained: MegatronWeights, base: StoredWeights, trainable: Trainable, rows: list[Row], dtype: str
    ) -> None:
        self._trained = trained
        self._base = base
        self._trainable = trainable
        self._rows = {row.key: row for row in rows}
        self._dtype = getattr(torch, dtype)
        self.stacked_experts = base.stacked_experts

    def read(self, key: str, place: Place = ()) -> Tensor:
        if self._trainable.stores(row := self._rows[key]):
            return self._trained.read(key, place)
        if not (adapter := self._trainable.adapter(row)):
            return self._base.read(key, place)
        a, b = map(self._trained.read, adapter.keys)
        merged = adapter.merge(self._base.read(key), a, b, self._dtype)  # its random rounding follows from the whole
        return merged[place]

    def untrained(self) -> Iterator[tuple[str, Tensor]]:
        return self._base.untrained()
