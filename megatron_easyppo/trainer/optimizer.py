"""Megatron's distributed AdamW for one network, its learning rate, and its state in a form that fits any layout."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.optimizer import DistributedOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from torch import Tensor

from megatron_easyppo.config.method_sections import UpdateConfig
from megatron_easyppo.errors import RunError
from megatron_easyppo.trainer.network import Network
from megatron_easyppo.trainer.offload import HostOffload
from megatron_easyppo.trainer.schedule import learning_rate
from megatron_easyppo.trainer.shards import Shard
from megatron_easyppo.weights.storage import MegatronWeights

_MOMENTS = ("exp_avg", "exp_avg_sq")


class _Share:
    """The span of a flattened parameter that this rank updates, with its fp32 copy and Adam's moments."""

    def __init__(self, distributed: DistributedOptimizer, parameter: Tensor, offload: bool) -> None:
        group, index = distributed.model_param_group_index_map[parameter]
        span = distributed._get_model_param_range_map(parameter)["param"]
        self.parameter = parameter
        self.span = slice(span.start, span.end)
        self.adam = distributed.optimizer
        self.group = distributed.optimizer.param_groups[group]
        self.main = self.group["params"][index]
        self.offload = HostOffload(self._tensors, offload)

    @property
    def state(self) -> dict[str, Tensor]:
        return self.adam.state[self.main]

    def _tensors(self) -> list[Tensor]:
        # An fp32 parameter has no copy: the optimizer works on a view of it.
        copy = [] if self.parameter.dtype == torch.float32 else [self.main]
        return copy + [self.state[moment] for moment in _MOMENTS if self.state]

    def step_alone(self, steps_taken: int) -> None:
        """Run Adam on this parameter alone, so that only its optimizer state need be on the device."""
        groups = self.adam.param_groups
        self.adam.param_groups = [self.group | {"params": [self.main], "step": steps_taken}]
        with self.offload.on_device():
            self.adam.step()
            self.parameter.detach().view(-1)[self.span] = self.main.detach()
        self.adam.param_groups = groups


class Optimizer:
    def __init__(self, name: str, network: Network, config: UpdateConfig) -> None:
        self.name = name
        self.network = network
        self.config = config
        self.updates = 0  # the steps in which this model has trained; the warm-up counts these
        self.adam_steps = 0  # one for each mini-batch whose gradient was applied
        self.steps_left = math.inf  # in the run, including the present step. The job sets it as each step begins.
        offload = network.config.offload
        self._state_stays_on_host = network.config.offload_optimizer
        self._gradients = HostOffload(
            lambda: (shard.parameter.main_grad for shard in network.trained_shards),  # type: ignore[attr-defined]
            offload,
            keep_values=False,
        )
        options = OptimizerConfig(
            lr=config.lr,
            adam_beta1=config.adam_beta1,
            adam_beta2=config.adam_beta2,
            weight_decay=config.weight_decay,
            clip_grad=config.max_grad_norm,
            bf16=network.megatron_config.bf16,
            params_dtype=network.megatron_config.params_dtype,
            use_distributed_optimizer=True,
        )
        # No overrides: as in the paper's runs, norms and biases decay like every other weight.
        with network.offload.on_device(read_only=True):
            self._chain = get_megatron_optimizer(  # experts with their own groups get a second optimizer
                options,
                network.chunks,
                config_overrides={},
                use_gloo_process_groups=False,
                pg_collection=network.groups,
            )
        for group in self._chain.param_groups:
            group["fused"] = True  # for torch's AdamW; Transformer Engine's is always fused
        self.shares = {
            parameter: _Share(distributed, parameter, offload or self._state_stays_on_host)
            for distributed in self._chain.chained_optimizers
            if not distributed.is_stub_optimizer  # as on a pipeline stage whose weights are all frozen
            for parameter in distributed.model_param_group_index_map
        }

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Hold everything that an update needs on the GPU within the block.

        It is offloaded again after a RunError too, such as for a gradient that is not finite. After any other error the
        GPU may no longer answer, so nothing is moved.
        """
        state = [] if self._state_stays_on_host else [share.offload for share in self.shares.values()]
        with ExitStack() as stack:
            stack.enter_context(self.network.on_device())
            for offload in (self._gradients, *state):
                stack.enter_context(offload.on_device())
            try:
                yield
            except RunError:
                stack.close()
                raise

    @property
    def lr(self) -> float:
        return learning_rate(self.config, self.updates, self.steps_left)

    def continue_update(self) -> None:
        """Count the next update as part of the same step as the last, so that it has the same learning rate."""
        self.updates -= 1

    def discard_gradient(self) -> float:
        """Drop the network's gradient without applying it. Returns its norm."""
        self._chain.prepare_grads()
        norm = self._chain.get_grad_norm()
        self._chain.zero_grad()
        return float(norm)

    def step(self, loss: float) -> float:
        """Clip and apply the network's gradient of `loss`. Returns its norm before clipping.

        If either is not finite, every rank drops the gradient and raises, with weights, moments and counters unchanged.
        """
        self._chain.prepare_grads()
        norm = self._chain.get_grad_norm()
        if not (math.isfinite(norm) and math.isfinite(loss)):
            self._chain.zero_grad()
            raise RunError(
                f"the {self.name}'s gradient norm is {float(norm):g} and its loss is {loss:g}; "
                "the update was not applied, and nothing from this step is saved"
            )
        if mains := [share.main for share in self.shares.values()]:
            clip_grad_by_total_norm_fp32(mains, self.config.max_grad_norm, norm)
        for group in self._chain.param_groups:
            group["lr"] = self.lr
        if self._state_stays_on_host:
            for share in self.shares.values():
                share.step_alone(self.adam_steps)
            for chunk in self.network.chunks:
                chunk.start_param_sync(force_sync=True)
        else:
            self._chain.step_with_ready_grads()
        self._chain.zero_grad()
        self.adam_steps += 1
        return float(norm)

    @property
    def counters(self) -> dict[str, int]:
        return {"updates": self.updates, "adam_steps": self.adam_steps}

    @property
    def snapshot_bytes(self) -> int:
        """The host memory that `snapshot` takes, on average over the data-parallel ranks."""
        parameters = sum(
            shard.parameter.numel() // self.replicas(shard).size() for shard in self.network.trained_shards
        )
        return 4 * (1 + len(_MOMENTS)) * parameters

    def replicas(self, shard: Shard) -> Any:
        """The ranks that hold the same shard, and each update a span of it."""
        groups = self.network.groups
        return groups.dp_cp if getattr(shard.parameter, "allreduce", True) else groups.expt_dp

    def snapshot(self) -> Callable[[Path], None]:
        """Copy what trains, in fp32, and Adam's moments to the host. The result writes them as a Megatron checkpoint.

        Megatron's own reshardable optimizer format would hold a whole model's state on every data-parallel rank.
        Here the ranks take the parameters in turn, so that each holds only its share.
        """
        pieces = [piece for shard in self.network.fixed_shards for piece in shard.pieces(shard.parameter.data.cpu())]
        for index, shard in enumerate(self.network.trained_shards):
            replicas = self.replicas(shard)
            share = self.shares.get(shard.parameter)
            writer = index // 2 % replicas.size()  # in pairs, as an MLP's two weights differ in size
            for key, moment in self._stored_tensors(shard):
                local = torch.zeros(shard.parameter.shape, device=self.network.device)
                if share:
                    tensor = share.state[moment] if moment else share.main.detach()
                    local.view(-1)[share.span] = share.offload.readable(self.network.offload.readable(tensor))
                dist.reduce(local, dist.get_global_rank(replicas, writer), group=replicas)
                if replicas.rank() == writer:
                    if not local.isfinite().all():
                        raise RunError(f"the {self.name}'s {key} is not finite, so this step is not saved")
                    # A replica id is (pipeline, tensor, data), and Megatron writes only the replica that is all zeros.
                    pieces += [
                        replace(p, key=key, replica_id=(*p.replica_id[:2], 0)) for p in shard.pieces(local.cpu())
                    ]
        return lambda folder: dist_checkpointing.save({"tensors": pieces} if pieces else {}, str(folder))

    def restore(self, folder: Path, counters: dict[str, int]) -> None:
        """Load the trained weights, Adam's moments and the counters. Every setting still comes from the config."""
        self.updates = counters["updates"]
        self.adam_steps = counters["adam_steps"]
        for group in self._chain.param_groups:
            group["step"] = self.adam_steps  # where Transformer Engine's and Apex's Adam count
        stored = MegatronWeights(folder)
        for shard in self.network.fixed_shards:
            shard.fill(shard.parameter.detach(), partial(stored.read, shard.key))
        with self.network.offload.on_device():
            for shard in self.network.trained_shards:
                weights = shard.fill(
                    torch.empty_like(shard.parameter, dtype=torch.float32), partial(stored.read, shard.key)
                )
                shard.parameter.detach().copy_(weights)
                if share := self.shares.get(shard.parameter):
                    with share.offload.on_device():
                        self._load(shard, share, weights, stored)

    def _load(self, shard: Shard, share: _Share, weights: Tensor, stored: MegatronWeights) -> None:
        """Restore a share's fp32 weights and moments. It reads only the moments' rows that hold its own span."""
        for key, moment in self._stored_tensors(shard):
            if moment:
                local = shard.fill(torch.empty_like(weights), partial(stored.read, key), share.span)
                share.state[moment] = local.view(-1)[share.span].clone()
                # torch counts steps in a tensor for each parameter, which must not be shared.
                share.state["step"] = share.main.new_tensor(self.adam_steps)
            else:
                share.main.detach().copy_(weights.view(-1)[share.span])

    def _stored_tensors(self, shard: Shard) -> Iterator[tuple[str, str | None]]:
        """The checkpoint's keys for one parameter: its weights, then its moments once there are any."""
        yield shard.key, None
        if self.adam_steps:
            yield from ((f"optimizer.state.{moment}.{shard.key}", moment) for moment in _MOMENTS)
