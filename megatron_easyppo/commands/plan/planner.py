"""Whether a job fits on some GPUs, and the layouts in which it would."""

import logging
import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from megatron_easyppo.cluster.placement import Placement, fewest_ranks, place, ranks_asked
from megatron_easyppo.commands.plan.host import host_bytes
from megatron_easyppo.config import Config, resolve
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.checkpoints import find_model
from megatron_easyppo.sampling.rounds import MAX_ROWS
from megatron_easyppo.sampling.vllm.cache_size import cache_room, longest_sequence_bytes
from megatron_easyppo.sampling.vllm.command import gpu_memory_share
from megatron_easyppo.trainer.layouts import check_critic, check_layout, check_servers
from megatron_easyppo.trainer.memory import (
    GIB,
    Model,
    TrainerMemory,
    reward_model_of,
    sampler_weight_bytes,
    trained_models,
)
from megatron_easyppo.weights.architecture import Architecture
from megatron_easyppo.weights.folder import ModelFolder, fetch_config

log = logging.getLogger(__name__)

GPU_GIB = {"h100": 79, "h200": 139, "b200": 178, "a100": 79, "a100-40": 39, "l40s": 44}
# Allowances for the GPU memory that tensors do not account for.
_RANK_BYTES = 3 * GIB  # a CUDA context, with NCCL's buffers and the libraries' workspaces
_SLEEPING_SERVER_BYTES = 2 * GIB
_FRAGMENTATION = 1.1


@dataclass(frozen=True)
class Estimate:
    config: Config
    placement: Placement
    trainer: TrainerMemory
    gpu_bytes: dict[str, int]  # on the fullest GPU in each phase, allowances included
    host_bytes: int  # on the fullest node
    cached_sequences: int  # how many sequences at the length limit fit in the smallest server's KV cache
    problems: list[str]


class Planner:
    def __init__(
        self, config: Config, gpu: str, gpus: int | None, gpus_per_node: int, host_gib: float | None = None
    ) -> None:
        """Plan as if the GPU libraries were installed, because a login node may lack them."""
        config = resolve(config, on_gpus=True, has_transformer_engine=True)
        self.config = config
        self.gpu = gpu
        self.capacity = _capacity(gpu)
        self.host_capacity = None if host_gib is None else int(host_gib * GIB)  # of a node
        actor = _architecture(config.model.path, False)
        limit, positions = config.rollout.max_response_tokens, actor.hf.max_position_embeddings
        if limit >= positions and not config.task.max_context_tokens:
            raise UserError(
                f"rollout.max_response_tokens ({limit}) leaves no room for a prompt "
                f"in the model's max_position_embeddings ({positions})"
            )
        critic = _architecture(config.critic.path, True) if config.critic.loss and config.critic.path else actor
        self.models = trained_models(config, actor, critic)
        self.actor = self.models["actor"]
        self.reward_model = reward_model_of(config)
        gpus = gpus or _gpus_needed(config, gpus_per_node)
        self.nodes = [min(gpus_per_node, gpus - first) for first in range(0, gpus, gpus_per_node)]

    def estimate(self, config: Config) -> Estimate:
        check_layout(self.actor.architecture, config.parallel, config.model, "parallel")
        if config.critic.loss:
            check_critic(self.models["critic"].architecture, self.actor.architecture, config)
        check_servers(self.actor.architecture, config.rollout)
        placement = place(config, self.nodes)
        trainer = TrainerMemory.of(
            self.models, config, len(placement.ranks), on_gpu=True, reward_model=self.reward_model
        )
        share, width = gpu_memory_share(config) * self.capacity, min(config.rollout.widths)
        weights = sampler_weight_bytes(self.actor, config)
        colocated = bool(placement.servers) and config.rollout.placement == "colocated"

        if placement.servers:
            room = cache_room(self.actor, config, width, self.capacity)
            sequences = max(0, int(room / longest_sequence_bytes(self.actor, config, width)))
            sampler_bytes = _SLEEPING_SERVER_BYTES * colocated
            # To quantize a layer, each of a server's GPUs holds all of it in 16 bits, as it has arrived.
            arriving = 2 * self.actor.layer_parameters.sum((1, 2)).max() * bool(config.rollout.fp8)
            syncing = weights / width + arriving + sampler_bytes + trainer.syncing.max()
            rollout = max(share + trainer.resting.max(), syncing) + _RANK_BYTES if colocated else share + arriving
        else:  # the transformers engine keeps a whole model on the first rank
            sequences, sampler_bytes = max(MAX_ROWS, config.rollout.samples_per_prompt), weights
            cache = sequences * longest_sequence_bytes(self.actor, config, 1)
            rollout = _RANK_BYTES + sampler_bytes + trainer.resting[0] + cache
        updates = {name: peaks.max() for name, peaks in trainer.updates.items()}
        updates["actor"] = max(updates["actor"], trainer.syncing.max())
        if trainer.scoring is not None:
            updates["reward"] = trainer.scoring.max()
        phases = {"rollout": rollout} | {name: _with_allowances(peak) + sampler_bytes for name, peak in updates.items()}

        host = max(host_bytes(config, self.actor, trainer, placement).values())
        problems = [
            f"the {name} phase needs {size / GIB:.1f} GiB" for name, size in phases.items() if size > self.capacity
        ]
        if self.host_capacity is not None and host > self.host_capacity:
            problems.append(f"a node needs {host / GIB:,.1f} GiB of host memory")
        if not sequences:
            problems.append("a vLLM server has no room for its weights and one sequence: raise rollout.tensor_parallel")
        gpu_bytes = {name: int(size) for name, size in phases.items()}
        return Estimate(config, placement, trainer, gpu_bytes, host, sequences, problems)

    def layouts_that_fit(self) -> list[tuple[dict[str, Any], Estimate]]:
        """Return the overrides and the estimate of each layout that fits, the likely fastest first.

        Each layout has the least recomputation and offloading with which it fits.
        """
        found = []
        for layout in self._layouts():
            if fitting := self._with_fewest_savings(layout):
                overrides, estimate = fitting
                data = len(estimate.placement.ranks) // estimate.config.parallel.replica_ranks
                found.append((overrides | {"parallel.data": data}, estimate))
        return sorted(found, key=lambda entry: self._relative_time(entry[1]))

    def fewest_recomputed_layers(self, overrides: dict[str, Any]) -> int | None:
        """The least model.recompute_layers at which the job fits with these overrides, if there is one."""

        def fits(layers: int) -> bool:
            recomputing = {"model.recompute_layers": layers, "model.offload_activations": False}
            return self._if_it_fits(overrides | recomputing) is not None

        most = self._stage_layers(self.config.with_changes(overrides))
        return bisect_left(range(most), True, key=fits) if fits(most) else None

    def _with_fewest_savings(self, layout: dict[str, Any]) -> tuple[dict[str, Any], Estimate] | None:
        """Return the overrides and the estimate for the cheapest memory savings with which `layout` fits, if any.

        Recomputation is tried first. Each kind of offloading saves more GPU memory than that, and costs more time.
        """
        on_gpu = layout | {"model.offload_optimizer": False, "model.offload_activations": False}
        all_layers = self._stage_layers(self.config.with_changes(layout))
        offloading = on_gpu | {"model.recompute_layers": all_layers, "model.offload_optimizer": True}
        most_savings = offloading | {"model.offload_activations": True}
        # Most layouts of a large model never fit, which this shows with a single estimate.
        smallest = self._with_wide_enough_servers(most_savings)
        if not smallest or max(smallest[1].gpu_bytes.values()) > self.capacity:
            return None
        layers = self.fewest_recomputed_layers(on_gpu)
        if layers is None:
            candidates = [offloading, most_savings]
        elif layers or self.config.model.recomputed_layers(1):
            candidates = [on_gpu | {"model.recompute_layers": layers}]
        else:
            candidates = [on_gpu]
        return next(filter(None, map(self._if_it_fits, candidates)), None)

    def _stage_layers(self, config: Config) -> int:
        """The number of layers in the longest pipeline stage of either model."""
        layouts = {"actor": config.parallel, "critic": config.critic.parallel or config.parallel}
        return max(
            math.ceil(model.architecture.hf.num_hidden_layers / layouts[name].pipeline / layouts[name].virtual_pipeline)
            for name, model in self.models.items()
        )

    def _layouts(self) -> Iterator[dict[str, Any]]:
        gpus, experts = sum(self.nodes), self.actor.architecture.expert_count or 1
        sizes = [size for size in range(1, gpus + 1) if any(n % size == 0 for n in (gpus, gpus - gpus // 2))]
        within_a_node = [size for size in sizes if size <= self.nodes[0]]
        expert_sizes = [size for size in sizes if experts % size == 0]
        for tensor, context, pipeline, expert in product(within_a_node, sizes, sizes, expert_sizes):
            if max(tensor * context, expert) * pipeline <= gpus:
                layout = {"tensor": tensor, "context": context, "pipeline": pipeline, "expert": expert}
                yield {
                    f"parallel.{name}": size for name, size in (layout | {"virtual_pipeline": 1, "data": None}).items()
                }

    def _if_it_fits(self, overrides: dict[str, Any]) -> tuple[dict[str, Any], Estimate] | None:
        found = self._with_wide_enough_servers(overrides)
        return found if found and not found[1].problems else None

    def _with_wide_enough_servers(self, overrides: dict[str, Any]) -> tuple[dict[str, Any], Estimate] | None:
        """Return the overrides and their estimate, or None if they describe a job that cannot run.

        The result doubles rollout.tensor_parallel until a vLLM server has room for at least one sequence.
        """
        with suppress(UserError):
            while not (estimate := self.estimate(self.config.with_changes(overrides))).cached_sequences:
                width = 2 * max(estimate.config.rollout.widths)
                overrides = overrides | {"rollout.tensor_parallel": width, "rollout.replicas": None}
            return overrides, estimate
        return None

    def _relative_time(self, estimate: Estimate) -> float:
        """Estimate a step's relative time, in order to rank layouts.

        This rule of thumb counts the pipeline's bubble and its fullest stage, and adds a cost for each kind of
        communication, for recomputation and for offloading.
        """
        model, layout = estimate.config.model, estimate.config.parallel
        passes = min(estimate.trainer.micro_batches.values())
        layers = self.actor.architecture.hf.num_hidden_layers
        fullest = math.ceil(layers / layout.pipeline) * layout.pipeline / layers
        communication = 0.08 * math.log2(layout.tensor) + 0.06 * math.log2(layout.context)
        communication += 0.04 * math.log2(layout.expert)
        communication += 0.3 * (layout.tensor * layout.context > self.nodes[0]) + 0.3 * (layout.expert > self.nodes[0])
        stage = self._stage_layers(estimate.config)
        recomputed = model.recomputed_layers(stage) / stage
        savings = recomputed / 3 + 0.1 * model.offload_optimizer + 0.1 * model.offload_activations
        bubble = (layout.pipeline - 1) / passes
        return (1 + bubble) * fullest * (1 + communication + 0.03 * (layout.pipeline - 1) + savings)


def warn_if_an_update_may_not_fit(
    config: Config, models: dict[str, Model], placement: Placement, gpu_bytes: int
) -> None:
    """Warn if an update may not fit on the GPU. This is no error, as responses may never reach the length limit."""
    sampler_bytes = _SLEEPING_SERVER_BYTES * (bool(placement.servers) and config.rollout.placement == "colocated")
    memory = TrainerMemory.of(models, config, len(placement.ranks), on_gpu=True, reward_model=reward_model_of(config))
    for name, peaks in memory.updates.items():
        if (needed := _with_allowances(peaks.max()) + sampler_bytes) > gpu_bytes:
            log.warning(
                "at the length limit, the %s's update may need %.1f GiB of a GPU that has %.1f GiB. The plan command "
                "suggests a model.recompute_layers that fits, and the verify command measures the real peak",
                *(name, needed / GIB, gpu_bytes / GIB),
            )


def _with_allowances(tensor_bytes: float) -> float:
    return _FRAGMENTATION * tensor_bytes + _RANK_BYTES


def _capacity(gpu: str) -> int:
    with suppress(ValueError, OverflowError):
        if (size := int(float(GPU_GIB.get(gpu.lower(), gpu)) * GIB)) > 0:
            return size
    raise UserError(f"--gpu is {gpu}, but must be a number of GiB or one of {', '.join(GPU_GIB)}")


def _architecture(name: str, critic: bool) -> Architecture:
    """Read a model's architecture. For a hub model this downloads the config, and no weights."""
    if Path(name).exists():
        return find_model(name, critic).architecture
    return ModelFolder(fetch_config(name), critic).architecture


def _gpus_needed(config: Config, per_node: int) -> int:
    rollout, asked = config.rollout, ranks_asked(config)
    ranks = asked or math.lcm(fewest_ranks(config), per_node)
    servers = sum(rollout.widths) * (1 if isinstance(rollout.tensor_parallel, list) else rollout.replicas or 1)
    if rollout.engine != "vllm" or rollout.placement == "colocated":
        gpus = max(ranks, servers * (rollout.engine == "vllm"))
    else:
        gpus = ranks + (servers if asked else ranks)
    return gpus if gpus < per_node else math.ceil(gpus / per_node) * per_node
