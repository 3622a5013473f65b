"""Megatron's distributed AdamW for one network, with its warm-up, and its state in a form that fits any layout."""

import math
from collections.abc import Iterator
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
        self._megatron = get_megatron_optimizer(
            options, network.chunks, config_overrides={}, use_gloo_process_groups=False, pg_collection=network.groups
        )
        (self._distributed,) = self._megatron.chained_optimizers
        self._adam = self._distributed.optimizer
        for group in self._adam.param_groups:
            group["fused"] = True

    @property
    def lr(self) -> float:
        warmup = self.config.lr_warmup_steps
        return self.config.lr * (min(1, self.updates / warmup) if warmup else 1)

    def step(self) -> float:
        """Clip and apply the network's gradient. Returns its norm before clipping."""
        for group in self._adam.param_groups:
            group["lr"] = self.lr
        _, norm, _ = self._megatron.step()
        self._megatron.zero_grad()
        self.adam_steps += 1
        if not math.isfinite(norm):
            raise RunError(f"the {self.name}'s gradient norm is {float(norm)}; nothing from this step is saved")
        return float(norm)

    def save(self, folder: Path) -> dict[str, int]:
        """Write the fp32 weights and Adam's moments as a Megatron checkpoint. Returns the counters for `restore`.

        Megatron's own reshardable optimizer format would hold a whole model's state on every data-parallel rank.
        Here the ranks take the parameters in turn, so that each holds only its share.
        """
        dp, pieces = self.network.groups.dp, []
        for index, shard in enumerate(self.network.shards):
            writer, owned = index % dp.size(), self._owned_part(shard)
            for key, moment in self._stored_tensors(shard):
                local = torch.zeros_like(shard.parameter, dtype=torch.float32)
                if owned:
                    span, main = owned
                    local.view(-1)[span] = self._adam.state[main][moment] if moment else main.detach()
                dist.reduce(local, dist.get_global_rank(dp, writer), group=dp)
                if dp.rank() == writer:
                    # A replica id is (pipeline, tensor, data), and Megatron writes only the replica that is all zeros.
                    pieces += [
                        replace(p, key=key, replica_id=(*p.replica_id[:2], 0)) for p in shard.pieces(local.cpu())
                    ]
        dist_checkpointing.save({"tensors": pieces}, str(folder))
        return {"updates": self.updates, "adam_steps": self.adam_steps}

    def restore(self, folder: Path, counters: dict[str, int]) -> None:
        """Only state is restored: every setting comes from the config."""
        self.updates, self.adam_steps = counters["updates"], counters["adam_steps"]
        stored = MegatronWeights(folder)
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
        for group in self._adam.param_groups:
            group["step"] = self.adam_steps  # where Transformer Engine's and Apex's Adam count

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
