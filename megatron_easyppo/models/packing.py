"""Segments dealt to data-parallel ranks and packed into micro-batches under a token budget."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_easyppo.batch import Batch


@dataclass(frozen=True)
class MicroBatch:
    tokens: Tensor  # [tokens] each segment without its last token, which predicts nothing; then padding
    lengths: list[int]  # the padding is a sequence of its own
    positions: Tensor  # [actions] where each action is predicted: one token before it
    targets: Tensor  # [actions] the tokens chosen
    actions: Tensor  # [actions] their indices in the batch's per-action tensors


def plan(lengths: Sequence[int], ranks: int, budget: int) -> list[list[list[int]]]:
    """For each rank, its micro-batches, as indices into `lengths`.

    A sequence longer than the budget goes alone. Every rank has the same number of micro-batches, some perhaps empty.
    """
    shares = _balance(range(len(lengths)), lengths, ranks)
    count = max(1, *(math.ceil(sum(min(lengths[i], budget) for i in share) / budget) for share in shares))
    while True:
        packs = [_balance(share, lengths, count) for share in shares]
        if all(len(pack) <= 1 or sum(lengths[i] for i in pack) <= budget for rank in packs for pack in rank):
            return packs
        count += 1


def _balance(items: Sequence[int], lengths: Sequence[int], count: int) -> list[list[int]]:
    """Longest first, each into the lightest of `count` bins."""
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for item in sorted(items, key=lambda item: -lengths[item]):
        load, lightest = loads[0]
        bins[lightest].append(item)
        heapq.heapreplace(loads, (load + lengths[item], lightest))
    return bins


def pack(
    batch: Batch, episodes: Tensor, rank: int, ranks: int, budget: int, multiple: int, device: torch.device
) -> Iterator[MicroBatch]:
    """One rank's micro-batches of the selected episodes. Each is padded to a length that `multiple` divides."""
    sizes = batch.segment_lengths.tolist()
    tokens, masks = batch.tokens.split(sizes), batch.action_mask.split(sizes)
    actions = torch.arange(len(batch.rewards)).split(batch.segment_action_counts.tolist())
    selected = episodes[batch.segment_episodes].nonzero()[:, 0].tolist()
    nothing = torch.empty(0, dtype=torch.long)

    for members in plan([sizes[segment] - 1 for segment in selected], ranks, budget)[rank]:
        segments = [selected[member] for member in members]
        lengths = [sizes[segment] - 1 for segment in segments]
        padding = -sum(lengths) % multiple if segments else multiple
        inputs = torch.cat([nothing, *(tokens[segment][:-1] for segment in segments)])
        following = torch.cat([nothing, *(tokens[segment][1:] for segment in segments)])
        positions = torch.cat([nothing, *(masks[segment][1:] for segment in segments)]).nonzero()[:, 0]
        yield MicroBatch(
            tokens=F.pad(inputs, (0, padding)).to(device),
            lengths=[*lengths, padding] if padding else lengths,
            positions=positions.to(device),
            targets=following[positions].to(device),
            actions=torch.cat([nothing, *(actions[segment] for segment in segments)]).to(device),
        )
