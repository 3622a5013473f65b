"""Megatron's distributed AdamW for one network, with its warm-up, and its state in a form that fits any layout."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from megatron_easyppo.config.schema import UpdateConfig
from megatron_easyppo.errors import RunError
from megatron_easyppo.models.network import Network
from megatron_easyppo.models.offload import Stash
from megatron_easyppo.models.shards import Shard
from megatron_easyppo.models.storage import MegatronWeights

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, name: str, network: Network, config: UpdateConfig) -> None:
        self.name, self.network, self.config = name, network, config
        self.updates = 0  # rollout steps in which this model has trained; the warm-up counts these
        self.adam_steps = 0  # one for each mini-batch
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
        with network.stash.on_device(read_only=True):
            (self._distributed,) = get_megatron_optimizer(
                options,
                network.chunks,
                config_overrides={},
                use_gloo_process_groups=False,
                pg_collection=network.groups,
            ).chained_optimizers
        self._adam = self._distributed.optimizer
        for group in self._adam.param_groups:
            group["fused"] = True  # for torch's AdamW; Transformer Engine's is always fused
        offload = bool(network.config.offload)
        self._state = Stash(self._state_tensors, offload)
        self._gradients = Stash(lambda: (s.parameter.main_grad for s in network.shards), offload, keep_values=False)  # type: ignore[attr-defined]

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Everything that an update needs is on the device meanwhile."""
        with self.network.stash.on_device(), self._gradients.on_device(), self._state.on_device():
            yield

    @property
    def lr(self) -> float:
        warmup = self.config.lr_warmup_steps
        return self.config.lr * (min(1, self.updates / warmup) if warmup else 1)

    def step(self, loss: float) -> float:
        """Clip and apply the network's gradient of `loss`. Returns its norm before clipping."""
        self._distributed.prepare_grads()
        norm = float(self._distributed.clip_grad_norm(self.config.max_grad_norm))
        if not (math.isfinite(norm) and math.isfinite(loss)):
            raise RunError(
                f"the {self.name}'s gradient norm is {norm:g} and its loss is {loss:g}; "
                "the update was not applied, and nothing from this step is saved"
            )
        for group in self._adam.param_groups:
            group["lr"] = self.lr
        self._distributed.step_with_ready_grads()
        self._distributed.zero_grad()
        self.adam_steps += 1
        return norm

    @property
    def counters(self) -> dict[str, int]:
        return {"updates": self.updates, "adam_steps": self.adam_steps}

    @property
    def snapshot_bytes(self) -> int:
        """Of host memory, on average over the data-parallel ranks."""
        parameters = sum(shard.parameter.numel() for shard in self.network.shards)
        return 4 * (1 + len(_MOMENTS)) * parameters // self.network.groups.dp.size()

    def snapshot(self) -> Callable[[Path], None]:
        """Copy the fp32 weights and Adam's moments to the host. The result writes them as a Megatron checkpoint.

        Megatron's own reshardable optimizer format would hold a whole model's state on every data-parallel rank.
        Here the ranks take the parameters in turn, so that each holds only its share.
        """
        dp, pieces = self.network.groups.dp, []
        for index, shard in enumerate(self.network.shards):
            writer, owned = index % dp.size(), self._owned_part(shard)
            for key, moment in self._stored_tensors(shard):
                local = torch.zeros(shard.parameter.shape, device=self.network.device)
                if owned:
                    span, main = owned
                    tensor = self._adam.state[main][moment] if moment else main.detach()
                    local.view(-1)[span] = self._state.readable(self.network.stash.readable(tensor))
                dist.reduce(local, dist.get_global_rank(dp, writer), group=dp)
                if dp.rank() == writer:
                    if not local.isfinite().all():
                        raise RunError(f"the {self.name}'s {key} is not finite, so this step is not saved")
                    # A replica id is (pipeline, tensor, data), and Megatron writes only the replica that is all zeros.
                    pieces += [
                        replace(p, key=key, replica_id=(*p.replica_id[:2], 0)) for p in shard.pieces(local.cpu())
                    ]
        return lambda folder: dist_checkpointing.save({"tensors": pieces}, str(folder))

    def restore(self, folder: Path, counters: dict[str, int]) -> None:
        """Only state is restored: every setting comes from the config."""
        self.updates, self.adam_steps = counters["updates"], counters["adam_steps"]
        for group in self._adam.param_groups:
            group["step"] = self.adam_steps  # where Transformer Engine's and Apex's Adam count
        with self.turn():
            self._load(MegatronWeights(folder))

    def _load(self, stored: MegatronWeights) -> None:
        self.network.load(stored.read)
        for shard in self.network.shards:
            if not (owned := self._owned_part(shard)):
                continue
            span, main = owned
            for key, moment in self._stored_tensors(shard):
                local = shard.fill(torch.empty_like(shard.parameter, dtype=torch.float32), stored.read(key))
                if moment:
                    self._adam.state[main][moment] = local.view(-1)[span].clone()
                    # torch counts steps in a tensor for each parameter, which must not be shared.
                    self._adam.state[main]["step"] = main.new_tensor(self.adam_steps)
                else:
                    main.detach().copy_(local.view(-1)[span])

    def _state_tensors(self) -> Iterator[Tensor]:
        for shard in self.network.shards:
            # An fp32 parameter has no copy: the optimizer works on a view of it.
            if shard.parameter.dtype != torch.float32 and (owned := self._owned_part(shard)):
                yield owned[1]
        yield from (state[moment] for state in self._adam.state.values() for moment in _MOMENTS)

    def _stored_tensors(self, shard: Shard) -> Iterator[tuple[str, str | None]]:
        """The checkpoint's keys for one parameter: its weights, then its moments once there are any."""
        yield shard.key, None
        if self.adam_steps:
            yield from ((f"optimizer.state.{moment}.{shard.key}", moment) for moment in _MOMENTS)

    def _owned_part(self, shard: Shard) -> tuple[slice, Tensor] | None:
        """The span of the flattened parameter that this data-parallel rank updates, and its fp32 copy."""
        if (place := self._distributed.model_param_group_index_map.get(shard.parameter)) is None:
            return None
        span = self._distributed._get_model_param_range_map(shard.parameter)["param"]
        return slice(span.start, span.end), self._adam.param_groups[place[0]]["params"][place[1]]
