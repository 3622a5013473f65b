"""The output of a trunk's frozen lower layers, which is computed once and then stands in for those layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    gather_from_tensor_model_parallel_region,
)
from torch import Tensor

from megatron_easyppo.batch import Batch
from megatron_easyppo.trainer.memory import LOWER_OUTPUT_DEVICE_BYTES
from megatron_easyppo.trainer.packing import MicroBatch, context_share
from megatron_easyppo.trainer.sequences import PackedSequences
from megatron_easyppo.trainer.trunk import Trunk


class LowerOutputs:
    """A cache of each segment's hidden states after a trunk's first `layers`, for the roles that share those layers.

    Every rank calls every method.

    A segment's output stays on the pipeline stage and in the data-parallel replica that computed it, so later passes
    must take the segment there. They pack it with other neighbours, which divides its tokens anew among the tensor-
    and context-parallel ranks. Those ranks therefore each keep some columns of all its tokens.
    """

    def __init__(self, trunk: Trunk, layers: int) -> None:
        self._groups = trunk.groups
        self._hidden_size = trunk.folder.architecture.hf.hidden_size
        self._dtype = getattr(torch, trunk.config.dtype)
        self._last_half = 2 * layers  # Megatron counts attention and MLP as separate layers, from 1
        self._owners: dict[bytes, int] = {}  # the replica within this team, by segment digest
        self._columns: dict[bytes, Tensor] = {}  # [tokens, own columns]
        self._device_bytes = 0

    @property
    def segment_count(self) -> int:
        return len(self._owners)

    def attach(self, chunks: list[HybridModel]) -> None:
        """Wrap a role's layers, so that each of its passes runs either the lower layers or the upper ones."""
        for half in (half for chunk in chunks for half in chunk.decoder.layers):
            half.forward = partial(self._run_or_skip, half.forward, half.layer_number)

    def missing(self, batch: Batch, episodes: Tensor) -> Tensor:
        """Those of the selected episodes that have yet to go through the lower layers."""
        return batch.lacking(episodes, self._owners)

    def owners(self, batch: Batch, episodes: Tensor) -> dict[int, int]:
        """The data-parallel rank that has each selected segment's output."""
        return {segment: self._owners[batch.segment_digests[segment]] for segment in batch.segments(episodes)}

    def record_owners(self, batch: Batch, owners: dict[int, int]) -> None:
        self._owners |= {batch.segment_digests[segment]: rank for segment, rank in owners.items()}

    def clear(self) -> None:
        self._owners.clear()
        self._columns.clear()
        self._device_bytes = 0

    def keep(self, batch: Batch, micro: MicroBatch, hidden: Tensor) -> None:
        """Cache `hidden`, which is [this rank's tokens, 1, hidden size]. Past a size limit, it goes to the host."""
        groups = self._groups
        whole = gather_from_sequence_parallel_region(hidden, group=groups.tp)[:, 0]
        if (ranks := groups.cp.size()) > 1:
            order = torch.cat([context_share(micro.lengths, rank, ranks) for rank in range(ranks)]).argsort()
            whole = gather_from_sequence_parallel_region(whole, group=groups.cp)[order]
        elif micro.sharing:
            whole = whole[micro.sharing[0]]
        own = F.pad(whole, (0, -self._hidden_size % groups.tp_cp.size())).chunk(groups.tp_cp.size(), 1)
        # Padding at the end of the pack is a sequence but no segment.
        for segment, columns in zip(micro.segments, own[groups.tp_cp.rank()].split(micro.lengths), strict=False):
            fits = self._device_bytes + columns.nbytes <= LOWER_OUTPUT_DEVICE_BYTES
            self._device_bytes += columns.nbytes * fits
            self._columns[batch.segment_digests[segment]] = columns.to(columns.device if fits else "cpu", copy=True)

    def recall(self, batch: Batch, micro: MicroBatch) -> Tensor:
        """[this rank's tokens, 1, hidden size] What the lower layers would give for the pack, with 0 for padding."""
        groups, device = self._groups, micro.tokens.device
        width = -(-self._hidden_size // groups.tp_cp.size())
        pieces = [self._columns[batch.segment_digests[segment]].to(device) for segment in micro.segments]
        padding = torch.zeros(sum(micro.lengths) - sum(map(len, pieces)), width, dtype=self._dtype, device=device)
        whole = gather_from_tensor_model_parallel_region(torch.cat([*pieces, padding]), group=groups.tp_cp)
        if groups.cp.size() > 1:
            whole = whole[context_share(micro.lengths, groups.cp.rank(), groups.cp.size())]
        elif micro.sharing:
            whole = whole[micro.sharing[1]]
        return whole.chunk(groups.tp.size())[groups.tp.rank()][:, None, : self._hidden_size]

    def _run_or_skip(
        self, forward: Callable, number: int, hidden_states: Tensor, packed_seq_params: PackedSequences, **options: Any
    ) -> tuple[Tensor, None]:
        """Replaces the `forward` of an attention or MLP layer. A layer that is skipped passes its input on."""
        keep, recall = packed_seq_params.keep_lower_output, packed_seq_params.recall_lower_output
        if (number <= self._last_half) == bool(keep):
            hidden_states, _ = forward(hidden_states, packed_seq_params=packed_seq_params, **options)
        if number == self._last_half and keep:
            keep(hidden_states)
        elif number == self._last_half and recall:
            # The stages before this one wait for a gradient, so the result has to depend on what they sent.
            hidden_states = torch.add(recall(), hidden_states, alpha=0)
        return hidden_states, None
