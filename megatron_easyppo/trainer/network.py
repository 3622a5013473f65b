"""A role's passes over a batch, across all ranks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from torch import Tensor

from megatron_easyppo.batch import Batch
from megatron_easyppo.losses.objectives import Objective, Terms, add_up
from megatron_easyppo.trainer import fp8
from megatron_easyppo.trainer.heads import PolicyHead, ValueHead
from megatron_easyppo.trainer.layers.attention import has_plain_attention
from megatron_easyppo.trainer.lower_outputs import LowerOutputs
from megatron_easyppo.trainer.packing import MicroBatch, MicroBatches, Split, without_waiting
from megatron_easyppo.trainer.role import Role
from megatron_easyppo.trainer.routing import PackRouting, RoutingCounts
from megatron_easyppo.trainer.sequences import PackedSequences
from megatron_easyppo.trainer.trunk import Trunk
from megatron_easyppo.weights.trainable import Trainable

# What the last stage does with the head's outputs for a micro-batch.
_Finish = Callable[[Tensor, MicroBatch], Tensor]


class Network(Role):
    """A role that runs batches. Every rank calls every method, with the same arguments."""

    def __init__(
        self,
        trunk: Trunk,
        head: PolicyHead | ValueHead,
        trainable: Trainable | None,
        seed: str = "",
        lower_outputs: LowerOutputs | None = None,
        replays_routing: bool = False,
    ) -> None:
        """With `lower_outputs`, the lower layers run only for segments that no role has yet taken through them."""
        super().__init__(trunk, head, trainable, seed)
        architecture, config, groups = trunk.folder.architecture, trunk.config, trunk.groups
        self.lower_outputs = lower_outputs
        if lower_outputs:
            lower_outputs.attach(self.modules)
        self._split = Split(
            config.micro_batch_tokens,
            *(groups.dp.rank(), groups.dp.size(), groups.cp.rank(), groups.cp.size()),
            fp8.token_multiple(config.fp8, groups.tp.size()),
            groups.pp.size() if groups.virtual_stages > 1 else 0,
            # Only our own attention can put a shared token before several sequences.
            has_plain_attention(self.megatron_config) and groups.cp.size() == 1 and not architecture.is_recurrent,
            replays_routing,
            architecture.pair_cost,
        )
        self._calibrated: set[tuple[bool, bool]] = set()  # kinds of pass: with gradients, and of the lower layers

    @property
    def shares_prefixes(self) -> bool:
        """Whether a prefix that several segments of a micro-batch have in common is computed only once."""
        return self._split.shares_prefixes

    @torch.no_grad()
    def forward(self, batch: Batch, episodes: Tensor) -> Tensor:
        """[actions, head width] The head's decoded outputs for this team's actions, on the host.

        They are 0 outside the selected episodes.
        """
        if not episodes.any():  # so that offloaded weights stay where they are
            return torch.zeros(len(batch.rewards), self.head.width)
        results = torch.zeros(len(batch.rewards), self.head.width, device=self.device)

        def record(outputs: Tensor, micro: MicroBatch) -> Tensor:
            if self.groups.tp_cp.rank() == 0:
                for piece, segment in _by_segment(self.head.decode(outputs), batch, micro):
                    results[batch.segment_spans[segment]] = piece
            return outputs

        with self.on_device(read_only=True):
            self._run_lower_layers(batch, episodes)
            self._calibrate(batch, episodes, record)
            results.zero_()
            self._run(batch, episodes, record)
        if batch.team:
            results = results.cpu()
        # One rank has written each row.
        dist.all_reduce(results, group=batch.team.members if batch.team else self.groups.intra_dist_opt)
        return results.cpu()

    def forward_backward(
        self, batch: Batch, episodes: Tensor, objective: Objective, counts: RoutingCounts | None = None
    ) -> Terms:
        """Compute the objective's gradient, and return its terms, summed over all ranks and on the host.

        Call it within `Optimizer.on_device`, where the gradient has memory.
        """
        own: list[Terms] = []

        def loss(outputs: Tensor, micro: MicroBatch) -> Tensor:
            terms = [objective(*pair) for pair in _by_segment(outputs, batch, micro)]
            if self.groups.tp_cp.rank() == 0:
                own.append(add_up(terms))
            return sum((term["loss"] for term in terms), outputs[:0].sum())  # with no segment, still a gradient

        self._run_lower_layers(batch, episodes)
        self._calibrate(batch, episodes, loss)
        own.clear()
        self._run(batch, episodes, loss, counts)
        return self._add_up_over_ranks(add_up(own))

    def _add_up_over_ranks(self, own: Terms) -> Terms:
        """Sum the terms over all ranks. Only ranks that have computed a loss know the terms, so one broadcasts them."""
        everyone = self.groups.intra_dist_opt
        source = torch.tensor(dist.get_rank() if own else -1, device=self.device)
        dist.all_reduce(source, dist.ReduceOp.MAX, group=everyone)
        shapes = [{name: total.shape for name, total in own.items()}]
        dist.broadcast_object_list(shapes, int(source), group=everyone)
        sizes = [shape.numel() for shape in shapes[0].values()]
        flat = torch.zeros(sum(sizes), dtype=torch.float64, device=self.device)
        if own:
            torch.cat([own[name].flatten() for name in shapes[0]], out=flat)
        dist.all_reduce(flat, group=everyone)
        totals = zip(shapes[0].items(), flat.cpu().split(sizes), strict=True)
        return {name: total.view(shape) for (name, shape), total in totals}

    def _split_of(self, batch: Batch) -> Split:
        """How this batch is divided. A team divides its episodes among its own replicas of this role."""
        if not batch.team:
            return self._split
        replicas = sorted({rank % self.groups.tp_dp_cp.size() // self.groups.tp_cp.size() for rank in batch.team.ranks})
        return replace(self._split, data_rank=replicas.index(self.groups.dp.rank()), data_ranks=len(replicas))

    @torch.no_grad()
    def _run_lower_layers(self, batch: Batch, episodes: Tensor) -> None:
        if self.lower_outputs and (missing := self.lower_outputs.missing(batch, episodes)).any():
            self._calibrate(batch, missing, None)
            self._run(batch, missing, None)

    def _calibrate(self, batch: Batch, episodes: Tensor, finish: _Finish | None) -> None:
        """With delayed FP8 scaling, set the scales by a few trial passes, once for each kind of pass.

        Every scale starts at 1, which would round the weights coarsely and flush gradients to zero.
        """
        if self.config.fp8 == "delayed" and (kind := (torch.is_grad_enabled(), not finish)) not in self._calibrated:
            self._calibrated.add(kind)
            held = batch.held(episodes)
            one_for_each_rank = torch.zeros_like(episodes).index_fill(0, held[: self._split_of(batch).data_ranks], True)
            for _ in range(fp8.CALIBRATION_PASSES):
                self._run(batch, one_for_each_rank, finish)
                fp8.update_forward_scales()

    def _routing(self, micro: MicroBatch, counts: RoutingCounts | None) -> PackRouting:
        """The routers' inputs. Under sequence parallelism, a router sees only its rank's share of the tokens."""

        def own_share(array: np.ndarray) -> Tensor:
            tensor = self.groups.tp
            return without_waiting(torch.from_numpy(array).chunk(tensor.size())[tensor.rank()], self.device)

        experts = None if micro.experts is None else own_share(micro.experts)
        return PackRouting(experts, own_share(micro.occurrences), counts)

    def _run(self, batch: Batch, episodes: Tensor, finish: _Finish | None, counts: RoutingCounts | None = None) -> None:
        """Run Megatron's pipeline schedule over the selected episodes.

        If gradients are enabled, `finish` returns a loss, and the backward pass follows.
        With no `finish`, only the lower layers run, and their output is kept.
        """
        for chunk in self.chunks if torch.is_grad_enabled() else ():
            chunk.zero_grad_buffer()
        pp, lower = self.groups.pp, self.lower_outputs
        owners = lower.owners(batch, episodes) if lower and finish else None
        # This pass binds segments to ranks. Mini-batches take episodes in turn, so the ranks must not do so too.
        seed = lower.segment_count if lower and not finish else None
        micro_batches = MicroBatches(batch, episodes, self._split_of(batch), self.device, owners, seed)

        def forward_step(remaining: Iterator[MicroBatch], chunk: torch.nn.Module) -> tuple[Tensor, Callable]:
            micro = next(remaining)

            def apply_head(hidden_states: Tensor, **_: Any) -> Tensor:
                """A loss sees whole sequences. Each context-parallel rank takes its gradient to its own tokens only."""
                if not finish:
                    return hidden_states[:0]
                own = self.head(self.modules[-1], hidden_states, micro)
                if micro.own is None:
                    return own
                actions = int(batch.segment_action_counts[micro.segments].sum())
                outputs = own.new_zeros(actions, own.shape[1]).index_copy(0, micro.own, own)
                return reduce_from_tensor_model_parallel_region(outputs, self.groups.cp)

            sequences = PackedSequences.of(micro.lengths, self.device, micro.sharing)
            if counts or micro.experts is not None:
                sequences.routing = self._routing(micro, counts)
            if lower and finish:
                sequences.recall_lower_output = partial(lower.recall, batch, micro)
            elif lower:
                sequences.keep_lower_output = partial(lower.keep, batch, micro)
            outputs = chunk(micro.tokens[None], None, None, packed_seq_params=sequences, output_processor=apply_head)
            return outputs, lambda outputs: (finish(outputs, micro) if finish else outputs, 0, {})

        get_forward_backward_func(pp_size=pp.size(), vp_size=self.megatron_config.virtual_pipeline_model_parallel_size)(
            forward_step_func=forward_step,
            data_iterator=[iter(micro_batches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(micro_batches.sizes),
            seq_length=micro_batches.sizes[0],  # for virtual stages; others tell each other their shapes
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
            pg_collection=self.groups,
            p2p_communicator=P2PCommunicator(pp, self.megatron_config) if pp.size() > 1 else None,
        )
        if lower and not finish:
            lower.record_owners(batch, micro_batches.owners)


def _by_segment(outputs: Tensor, batch: Batch, micro: MicroBatch) -> list[tuple[Tensor, int]]:
    """The outputs of each segment that has actions, with its index."""
    pieces = outputs.split(batch.segment_action_counts[micro.segments].tolist()) if micro.segments else ()
    return [(piece, segment) for piece, segment in zip(pieces, micro.segments, strict=True) if len(piece)]
