"""What the layers are told about a micro-batch, beside its tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megatron_easyppo.trainer.packing import without_waiting
from megatron_easyppo.trainer.routing import PackRouting


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Return `tensor[rows]`. Unlike indexing, an embedding adds up a repeated row's gradients in a fixed order."""
    return F.embedding(rows, tensor.flatten(1)).unflatten(1, tensor.shape[1:])


@dataclass
class PackedSequences(PackedSeqParams):
    lengths: list[int] = field(default_factory=list)  # on the host, so that no layer waits for the device
    sharing: tuple[Tensor, Tensor] | None = None  # see `MicroBatch.sharing`
    rotation: tuple[Tensor, Tensor] | None = None  # RoPE's cosines and sines, cached by the first attention layer
    routing: PackRouting | None = None  # for the actor's routers
    # For a model whose lower layers run once for each batch, one of these is set. The first means that only the
    # lower layers run in this pass, and the second that only the others do.
    keep_lower_output: Callable[[Tensor], None] | None = None
    recall_lower_output: Callable[[], Tensor] | None = None

    @classmethod
    def of(
        cls, lengths: list[int], device: torch.device, sharing: tuple[Tensor, Tensor] | None = None
    ) -> "PackedSequences":
        bounds = without_waiting(torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32), device)
        sizes = {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds}
        longest = {"max_seqlen_q": max(lengths), "max_seqlen_kv": max(lengths)}
        arguments: dict[str, Any] = {"qkv_format": "thd", **sizes, **longest}
        return cls(lengths=lengths, sharing=sharing, **arguments)
