"""Packs a rank's segments end to end into micro-batches. A prefix that several segments share is included once."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from megatron_easyppo.batch import Batch
from megatron_easyppo.trainer.balancing import bundle, distribute

_PROBED_TOKENS = 1024


@dataclass(frozen=True)
class Split:
    """How a batch is divided among ranks and into micro-batches, and which part this rank takes."""

    budget: int  # tokens in a micro-batch, before any are shared and before context parallelism divides them
    data_rank: int = 0  # among the replicas that hold the same episodes
    data_ranks: int = 1
    context_rank: int = 0
    context_ranks: int = 1
    token_multiple: int = 1  # each context-parallel rank's tokens are padded to a multiple of this
    interleaved_ranks: int = 0  # the pipeline's size if it has virtual stages, and otherwise 0
    shares_prefixes: bool = False
    replays_routing: bool = False
    pair_cost: float = 0.0  # the cost of one token's attention to another, relative to the rest of a token's pass


@dataclass(frozen=True)
class MicroBatch:
    """Some segments, packed end to end. Each is a sequence without its last token, which predicts nothing."""

    lengths: list[int]  # of the whole sequences; padding at the end is a sequence of its own
    segments: list[int]  # their indices in the batch
    tokens: Tensor  # [own tokens] this context-parallel rank's share
    positions: Tensor  # [own actions] where among those each action is predicted: one token before it
    targets: Tensor  # [own actions] the tokens chosen
    own: Tensor | None  # [own actions] their places among the segments' actions, under context parallelism
    # If prefixes are shared: the index in `tokens` of each token of the whole sequences, and the index in the whole
    # sequences at which each of `tokens` first occurs.
    sharing: tuple[Tensor, Tensor] | None
    # These two are for the routers, and stay on the host.
    occurrences: np.ndarray  # [own tokens] the number of sequences that each stands in, which is 0 for padding
    experts: np.ndarray | None  # [own tokens, layers, experts for each token] the sampler's, or -1 where it chose none


class MicroBatches:
    """This rank's micro-batches of the selected episodes. Each is built only when it is needed, to save GPU memory."""

    def __init__(
        self,
        batch: Batch,
        episodes: Tensor,
        split: Split,
        device: torch.device,
        owners: Mapping[int, int] | None = None,
        seed: int | None = None,
    ) -> None:
        """`owners` has the data-parallel rank that each segment must go to. Without it, the ranks are balanced.

        With a `seed`, segments of one length go to the ranks in a random order, and not in turn.
        """
        self._split, self._device, self._team = split, device, batch.team
        self._tokens, self._masks = batch.segment_tokens, batch.segment_masks
        self._experts = batch.segment_experts if split.replays_routing else {}
        self._parts = 2 * split.context_ranks if split.context_ranks > 1 else 1
        by_rank = self._plan(batch.segments(episodes), owners, seed)
        self.owners = {segment: rank for rank, packs in enumerate(by_rank) for pack in packs for segment in pack}
        packs = by_rank[split.data_rank]
        if split.shares_prefixes:  # in this order, no sequence has more in common with another than with its neighbour
            packs = [sorted(p, key=lambda s: self._tokens[s].tobytes()) if len(p) > 1 else p for p in packs]
        self._packs = [(pack, self._shared(pack)) for pack in packs]
        multiple = math.lcm(self._parts, split.context_ranks * split.token_multiple)
        totals = [sum(map(self._length, pack)) - sum(shared) for pack, shared in self._packs]
        self.sizes = [max(1, math.ceil(total / multiple)) * multiple for total in totals]
        if split.interleaved_ranks:
            self.sizes = [max(self.sizes)] * len(self.sizes)

    def __iter__(self) -> Iterator[MicroBatch]:
        return (self._build(*pack, size) for pack, size in zip(self._packs, self.sizes, strict=True))

    def _length(self, segment: int) -> int:
        return math.ceil((len(self._tokens[segment]) - 1) / self._parts) * self._parts

    def _shared(self, segments: list[int]) -> list[int]:
        """The length of the prefix that each segment shares with the one before it."""
        if not self._split.shares_prefixes:
            return [0] * len(segments)
        return [0, *(self._common_length(*neighbours) for neighbours in pairwise(segments))][: len(segments)]

    def _common_length(self, first: int, second: int) -> int:
        """The length of two segments' shared prefix. It ends where the sampler sent a token to different experts."""
        length = _common_length(self._tokens[first][:-1], self._tokens[second][:-1])
        match self._experts.get(first), self._experts.get(second):
            case None, None:
                return length
            case np.ndarray() as of_first, np.ndarray() as of_second:
                return _common_length(of_first[:length], of_second[:length])
        return 0

    def _plan(self, selected: list[int], owners: Mapping[int, int] | None, seed: int | None) -> list[list[list[int]]]:
        """For each data-parallel rank, the segments of each of its micro-batches."""
        selected = sorted(selected, key=owners.__getitem__) if owners else selected
        split, lengths, shared = self._split, list(map(self._length, selected)), self._shared(selected)
        if owners:  # no bundle may span two ranks
            shared[1:] = [
                n * (owners[a] == owners[b]) for n, (a, b) in zip(shared[1:], pairwise(selected), strict=True)
            ]
        # Virtual stages need micro-batches of one length, in rounds of one for each rank.
        budget = max([split.budget, *lengths]) if split.interleaved_ranks else split.budget
        # Ranks cannot be balanced with bundles that are a large part of a rank's work.
        limit = budget if split.data_ranks == 1 else min(budget, sum(lengths) / split.data_ranks / 4)
        bundles = bundle(lengths, shared, limit)
        costs = [
            sum(lengths[i] + split.pair_cost * lengths[i] ** 2 / 2 for i in own) - sum(shared[i] for i in own[1:])
            for own in bundles
        ]
        sizes = [sum(lengths[i] for i in own) for own in bundles]
        bundle_owners = [owners[selected[own[0]]] for own in bundles] if owners else None
        # Expert parallelism spans teams, and needs as many micro-batches from each.
        largest, multiple = self._team.largest if self._team else int, split.interleaved_ranks or 1
        by_rank = distribute(sizes, split.data_ranks, budget, multiple, costs, bundle_owners, seed, largest)
        return [[[selected[i] for own in pack for i in bundles[own]] for pack in packs] for packs in by_rank]

    def _build(self, segments: list[int], shared: list[int], size: int) -> MicroBatch:
        split, lengths = self._split, list(map(self._length, segments))
        if padding := size + sum(shared) - sum(lengths):
            lengths, shared = [*lengths, padding], [*shared, 0]
        (inputs, following), precedes_action = np.zeros((2, sum(lengths)), np.int64), np.zeros(sum(lengths), bool)
        occurrences, experts = np.zeros(sum(lengths), np.int64), None
        if self._experts:
            experts = np.full((sum(lengths), *next(iter(self._experts.values())).shape[1:]), -1, np.int16)
        for segment, start in zip(segments, np.cumsum([0, *lengths]), strict=False):
            tokens = self._tokens[segment]
            span = slice(start, start + len(tokens) - 1)
            inputs[span], following[span], precedes_action[span] = tokens[:-1], tokens[1:], self._masks[segment][1:]
            occurrences[span] = 1
            if experts is not None and segment in self._experts:
                experts[start : start + len(self._experts[segment])] = self._experts[segment]

        own = sharing = None
        kept: slice | np.ndarray = slice(None)  # which of the sequences' tokens this rank computes
        if split.context_ranks > 1:
            # The shift by one token is already made, so a share's edge needs nothing from its neighbour.
            share = context_share(lengths, split.context_rank, split.context_ranks).numpy()
            own = self._send((precedes_action.cumsum() - 1)[share][precedes_action[share]])
            following, precedes_action, occurrences = following[share], precedes_action[share], occurrences[share]
            kept = share
        positions, targets = np.flatnonzero(precedes_action), following[precedes_action]
        if any(shared):
            places, firsts = _sharing_indices(lengths, shared)
            positions, sharing = places[positions], (self._send(places), self._send(firsts))
            kept, occurrences = firsts, np.bincount(places, occurrences).astype(np.int64)
        sent = self._send(inputs[kept]), self._send(positions), self._send(targets)
        return MicroBatch(
            lengths, segments, *sent, own, sharing, occurrences, None if experts is None else experts[kept]
        )

    def _send(self, array: np.ndarray) -> Tensor:
        return without_waiting(torch.from_numpy(array), self._device)


def without_waiting(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device asynchronously. A plain copy would wait for all of the GPU's queued work."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def context_share(lengths: list[int], rank: int, ranks: int) -> Tensor:
    """The positions that a context-parallel rank takes: an early and a late part of each sequence, for equal work."""
    positions = torch.arange(sum(lengths))
    if ranks == 1:
        return positions
    return torch.cat([whole.view(2 * ranks, -1)[[rank, -1 - rank]].flatten() for whole in positions.split(lengths)])


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    overlap = min(len(first), len(second))
    for end in (min(overlap, _PROBED_TOKENS), overlap):  # most differ early
        if (differs := first[:end] != second[:end]).any():
            return int(differs.reshape(end, -1).any(1).argmax())
    return overlap


def _sharing_indices(lengths: list[int], shared: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The two index arrays of `MicroBatch.sharing`."""
    places, firsts, start, distinct = [np.empty(0, np.int64)], [], 0, 0
    for length, known in zip(lengths, shared, strict=True):
        new = np.arange(length - known)
        places.append(np.concatenate([places[-1][:known], distinct + new]))
        firsts.append(start + known + new)
        start, distinct = start + length, distinct + len(new)
    return np.concatenate(places), np.concatenate(firsts)
