"""The tensors that a trainer rank holds at its peak, in bytes, when every response reaches the length limit.

Activations are counted from what each layer saves for its backward pass. `tools/benchmark_memory.py` checks the sums.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from megatron_easyppo.config import Config
from megatron_easyppo.config.sections import ParallelConfig
from megatron_easyppo.losses.vocab_parallel import tokens_in_a_chunk
from megatron_easyppo.trainer.reward_model import offloads_reward_model
from megatron_easyppo.weights.architecture import Architecture
from megatron_easyppo.weights.classifier import ClassifierFolder
from megatron_easyppo.weights.families.experts import expert_count, is_expert, shared_expert_size
from megatron_easyppo.weights.families.table import Row, head_size, layer_types

GIB = 2**30
ADAM_BYTES = 12  # for a parameter: its fp32 copy and two moments


def count(rows: list[Row]) -> int:
    return sum(math.prod(shape) for row in rows for shape in row.parts.values())


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    is_policy: bool
    value_bins: tuple[float, ...] = ()

    @cached_property
    def rows(self) -> list[Row]:
        hf, family = self.architecture.hf, self.architecture.family
        return family.policy_rows(hf) if self.is_policy else family.critic_rows(hf, self.value_bins)

    @cached_property
    def parameters(self) -> int:
        return count(self.rows)

    @cached_property
    def largest_tensor(self) -> int:
        return max(count([row]) for row in self.rows)

    @cached_property
    def layer_parameters(self) -> dict[str, np.ndarray]:
        """For each type of layer: those that tensor parallelism cuts, those that it copies, and the experts'."""
        hf, family = self.architecture.hf, self.architecture.family
        counts = {kind: np.zeros(3) for kind in family.mixers}
        for kind, mixer in family.mixers.items():
            for row in mixer(hf) + family.mlp(hf):
                copied = "norm" in row.key or row.key.endswith(("router.weight", "gate_weight"))
                counts[kind][2 if is_expert(f".{row.key}") else int(copied)] += count([row])
        return counts


def trained_models(config: Config, actor: Architecture, critic: Architecture) -> dict[str, Model]:
    models = {"actor": Model(actor, True), "critic": Model(critic, False, config.value_bins)}
    return {name: models[name] for name in config.updates}


def reward_model_of(config: Config) -> ClassifierFolder | None:
    """The reward model that the job's ranks run, if there is one. Only its config.json is read."""
    name = config.task.local_reward_model
    return ClassifierFolder.find_config(name) if name and not config.run.replay else None


@dataclass(frozen=True)
class Footprint:
    """One model's. Each array has an entry for each rank."""

    weights: np.ndarray
    gradients: np.ndarray
    optimizer: np.ndarray
    working: np.ndarray  # activations and temporaries, at the worst moment of an update
    offloaded_activations: np.ndarray
    micro_batches: int  # of a data-parallel rank, in one mini-batch


def number_bytes(config: Config) -> int:
    return 4 if config.model.dtype == "float32" else 2


def sampler_weight_bytes(actor: Model, config: Config) -> int:
    return actor.parameters * (1 if config.rollout.fp8 else number_bytes(config))


def footprint(model: Model, config: Config, ranks: int, longest: int, on_gpu: bool) -> Footprint:
    hf, settings = model.architecture.hf, config.model
    layout = config.parallel if model.is_policy else config.critic.parallel or config.parallel
    update = config.actor if model.is_policy else config.critic
    size, stage_ranks = number_bytes(config), ranks // layout.pipeline

    sequences = math.ceil(config.responses_per_step / update.mini_batches / (ranks // layout.replica_ranks))
    micro_batches = math.ceil(sequences / max(1, settings.micro_batch_tokens // longest))
    # Shorter sequences may fill the room that those at the limit leave in a pack.
    tokens = min(max(longest, settings.micro_batch_tokens), sequences * longest) / layout.context
    saved = _Saved(model.architecture, layout, size, settings.transformer_engine, on_gpu, longest)
    hidden = size * hf.hidden_size * tokens
    embedding = hf.vocab_size * hf.hidden_size / layout.tensor
    widest = tokens * max(saved.mlp, *map(saved.mixer, set(layer_types(hf))))  # of a layer's two halves

    stages, by_stage = model.architecture.stages(layout.pipeline * layout.virtual_pipeline), []
    for stage in range(layout.pipeline):
        chunks = stages[stage :: layout.pipeline]
        layers = [kind for chunk in chunks for kind in chunk]
        stored = [kind for chunk in chunks for kind in chunk[settings.recomputed_layers(len(chunk)) :]]
        first, last = stage == 0, stage == layout.pipeline - 1
        cut, copied, experts = sum(map(model.layer_parameters.__getitem__, layers), np.zeros(3))
        matrices = first + (last and model.is_policy and not (first and hf.tie_word_embeddings))
        dense, own_experts = cut / layout.tensor + copied + matrices * embedding, experts / layout.expert
        updated = (dense * layout.tensor + experts) / stage_ranks

        each = tokens * sum(saved.mixer(kind) + saved.mlp for kind in stored)
        each += 2 * (len(layers) - len(stored)) * hidden / layout.tensor  # a recomputed layer keeps its halves' inputs
        # A backward pass adds gradients of its own. A recomputed half exists in full, where stored layers were if any.
        backward = widest * (0.25 if stored else 1.25)
        waiting = each * _passes_in_flight(layout, stage, micro_batches)
        offloaded = waiting * settings.offload_activations
        head = last * (tokens * saved.norm(hf.hidden_size) / layout.tensor + 4 * hidden)
        if last and model.is_policy:  # the weight's gradient in fp32 and in its own type, and a chunk's logits twice
            rows = math.ceil(hf.vocab_size / layout.tensor)
            head += 8 * embedding + 8 * min(tokens_in_a_chunk(rows, on_gpu), tokens) * rows
        temporaries = max(head, backward, first * size * embedding)
        # Transformer Engine keeps each weight in FP8 and transposed, unless the model is offloaded.
        cached = 2 * (cut / layout.tensor + own_experts) * bool(settings.fp8 and not settings.offload)
        by_stage.append(
            (
                size * (dense + own_experts) + cached,
                4 * (dense + own_experts),
                (ADAM_BYTES - 4 * (size == 4)) * updated,
                waiting - offloaded + temporaries,
                offloaded,
            )
        )
    weights, gradients, optimizer, working, offloaded = np.repeat(by_stage, stage_ranks, axis=0).T
    return Footprint(weights, gradients, optimizer, working, offloaded, micro_batches)


def scoring_bytes(reward_model: ClassifierFolder, config: Config) -> int:
    """The temporaries of a reward model's fullest batch, for any architecture. Only one layer's exist at a time."""
    hf, size = reward_model.hf.get_text_config(), number_bytes(config)
    longest = config.data.max_prompt_tokens + config.rollout.max_response_tokens
    longest = min(longest, reward_model.max_tokens or longest)
    tokens = max(longest, config.model.micro_batch_tokens)

    dense = getattr(hf, "intermediate_size", None) or 4 * hf.hidden_size
    routed = getattr(hf, "num_experts_per_tok", 0) * (getattr(hf, "moe_intermediate_size", dense) + hf.hidden_size)
    each_token = 3 * size * max(dense, routed) + (4 * size + 8) * hf.hidden_size  # a norm works in fp32
    each_pair = 1 + size  # the attention mask, as booleans and as numbers
    if not reward_model.has_fused_attention:  # then each head's scores exist in full, several times over
        each_pair += 5 * size * hf.num_attention_heads
    return tokens * (each_token + longest * each_pair)


def _passes_in_flight(layout: ParallelConfig, stage: int, micro_batches: int) -> float:
    """How many times over a rank's layers have run forward before the first backward pass frees anything."""
    ranks, chunks = layout.pipeline, layout.virtual_pipeline
    if chunks == 1:
        return min(ranks - stage, micro_batches)
    return min((2 * (ranks - stage - 1) + (chunks - 1) * ranks + 1) / chunks, math.ceil(micro_batches / ranks) * ranks)


@dataclass(frozen=True)
class _Saved:
    """What the halves of a layer keep for each of a context-parallel rank's tokens."""

    architecture: Architecture
    layout: ParallelConfig
    size: int  # of a number
    transformer_engine: bool
    on_gpu: bool
    longest: int

    def norm(self, width: float) -> float:
        """The plain norm works in fp32, and on a CPU it keeps its result too."""
        return width * (self.size if self.transformer_engine else 4 if self.on_gpu else 8)

    @property
    def _input(self) -> float:
        width = self.architecture.hf.hidden_size / self.layout.tensor
        return self.norm(width) + self.size * width

    @property
    def mlp(self) -> float:
        hf = self.architecture.hf
        swiglu = 3 if self.on_gpu else 5  # in intermediate sizes; the fused kernel keeps only its input and its result
        if not expert_count(hf):
            return self._input + swiglu * self.size * hf.intermediate_size / self.layout.tensor
        # If routing is even, a rank's experts receive as many tokens as it sends.
        routed = hf.num_experts_per_tok * (hf.hidden_size + (swiglu + (not self.on_gpu)) * hf.moe_intermediate_size)
        shared = shared_expert_size(hf) and hf.hidden_size + swiglu * shared_expert_size(hf)
        return self._input + self.size * (routed + shared) / self.layout.tensor

    def mixer(self, kind: str) -> float:
        return self._input + (self._attention if kind == "full_attention" else self._delta_net)

    @property
    def _attention(self) -> float:
        hf, tensor, context = self.architecture.hf, self.layout.tensor, self.layout.context
        options, head = self.architecture.family.megatron_options(hf), head_size(hf)
        queries, keys = hf.num_attention_heads * head / tensor, max(1, hf.num_key_value_heads / tensor) * head
        gated = options.get("attention_output_gate", False)
        whole = (hf.num_attention_heads * (1 + gated) + 2 * hf.num_key_value_heads) * head
        projection = whole if tensor > hf.num_key_value_heads else whole / tensor  # or each rank gathers all of it
        total = self.size * (projection + 2 * queries + 2 * keys + 4 * head) + gated * (4 + self.size) * queries
        if options.get("qk_layernorm"):
            total += self.norm(queries + keys)
        if not self.transformer_engine:
            total += self.size * (queries + 2 * keys * (context - 1))
            # A CPU has no kernel for queries that start in the middle of their keys, and is given a mask.
            total += self.size * self.longest * (context > 1 and not self.on_gpu) * (0.5 + 0.25 / context)
        return total

    @property
    def _delta_net(self) -> float:
        hf = self.architecture.hf
        heads, key, value = hf.linear_num_value_heads, hf.linear_key_head_dim, hf.linear_value_head_dim
        mixed = 2 * hf.linear_num_key_heads * key + heads * value
        around = self.size * (2 * mixed + 2 * heads * value) + 20 * heads * value
        fused = self.size * (4 * key + value + 64)  # the kernel's inputs, and a row of its 64-token chunk's matrix
        plain = 7100 + 18 * (key + value) + key * value / 8  # also each step of inverting that, and each chunk's state
        kernel = fused if self.on_gpu else plain
        return (around + heads * kernel) / self.layout.tensor


@dataclass(frozen=True)
class TrainerMemory:
    """Each array has an entry for each rank."""

    updates: dict[str, np.ndarray]  # on the device, while each model trains
    resting: np.ndarray  # on the device, while neither model trains
    syncing: np.ndarray  # on the device, while the actor's weights are sent
    scoring: np.ndarray | None  # on the device, while the reward model runs; None if the ranks have none
    host: np.ndarray
    micro_batches: dict[str, int]

    @classmethod
    def of(
        cls,
        models: dict[str, Model],
        config: Config,
        ranks: int,
        on_gpu: bool,
        reward_model: ClassifierFolder | None = None,
    ) -> "TrainerMemory":
        settings, longest = config.model, models["actor"].architecture.longest_sequence(config)
        parts = {name: footprint(model, config, ranks, longest, on_gpu) for name, model in models.items()}
        reference = parts["actor"].weights * bool(config.actor.kl_coef)

        def state(part: Footprint) -> np.ndarray:
            return part.weights + part.gradients + part.optimizer * (not settings.offload_optimizer)

        resting = sum(map(state, parts.values()), reference) * (not settings.offload)
        scoring, offloaded_reward_model = None, 0
        if reward_model:  # every rank has all of it
            weights = reward_model.parameters * number_bytes(config)
            scoring = resting + weights + scoring_bytes(reward_model, config)
            if on_gpu and offloads_reward_model(config):
                offloaded_reward_model = weights
            else:
                resting = resting + weights
        updates = {name: resting + state(part) * bool(settings.offload) + part.working for name, part in parts.items()}
        # A tensor is gathered whole, split into its HF parts and copied, while one bucket fills and another travels.
        sending = 3 * models["actor"].largest_tensor * number_bytes(config)
        sending += int(2 * config.rollout.sync_bucket_megabytes * 2**20)
        host = sum((part.weights for part in parts.values()), reference) * bool(settings.offload)
        host += sum(part.optimizer for part in parts.values()) * bool(settings.offload or settings.offload_optimizer)
        host += np.max([part.offloaded_activations for part in parts.values()], axis=0)
        host += ADAM_BYTES * max(model.parameters for model in models.values()) / ranks  # a save, one model at a time
        host += offloaded_reward_model
        syncing = resting + parts["actor"].weights * bool(settings.offload) + sending
        return cls(updates, resting, syncing, scoring, host, {name: part.micro_batches for name, part in parts.items()})
