"""The tensors that a trainer rank holds at its peak, in bytes, when every response reaches the length limit.

Activations are counted from what each layer saves for its backward pass. `tools/benchmark_memory.py` checks the sums.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from megatron_easyppo.batch import expert_index_type
from megatron_easyppo.config import Config
from megatron_easyppo.config.sections import ParallelConfig
from megatron_easyppo.losses.vocab_parallel import tokens_in_a_chunk
from megatron_easyppo.team import teams_of
from megatron_easyppo.trainer.reward_model import offloads_reward_model
from megatron_easyppo.weights.architecture import Architecture
from megatron_easyppo.weights.blocks.block import Pass
from megatron_easyppo.weights.classifier import ClassifierFolder
from megatron_easyppo.weights.table import Row, is_expert
from megatron_easyppo.weights.trainable import Trainable

GIB = 2**30
ADAM_BYTES = 12  # for a parameter: its fp32 copy and two moments
LOWER_OUTPUT_DEVICE_BYTES = GIB  # a rank keeps this much of `LowerOutputs` on its GPU, and the rest on the host
REPLAYED_EPISODE_BYTES = 6000  # in the replay buffer, for the Python objects around its numbers
_REPLAYED_TOKEN_BYTES = 13  # its id, its mask, its reward and its log-prob


def count(rows: list[Row]) -> int:
    return sum(row.size for row in rows)


@dataclass(frozen=True)
class Model:
    """The parameter counts of the actor or the critic."""

    architecture: Architecture
    is_policy: bool
    value_bins: tuple[float, ...] = ()
    trainable: Trainable = field(default_factory=Trainable)

    @cached_property
    def rows(self) -> list[Row]:
        return self.architecture.policy_rows() if self.is_policy else self.architecture.critic_rows(self.value_bins)

    @cached_property
    def parameters(self) -> int:
        return count(self.rows)

    @cached_property
    def largest_tensor(self) -> int:
        return max(row.size for row in self.rows)

    @cached_property
    def largest_layer_tensor(self) -> int:
        return max(row.size for row in self.rows if row.layer is not None)

    @cached_property
    def carried_bytes(self) -> int:
        """The size in bf16 of the multi-token prediction layers, which are only copied into checkpoints.

        Each is like the last layer, with an embedding and a head.
        """
        hf = self.architecture.hf
        last_layer = sum(count(block.rows()) for block in self.architecture.layers[-1])
        each = last_layer + 2 * (hf.vocab_size + hf.hidden_size) * hf.hidden_size
        return 2 * each * len(self.architecture.mtp_layers) if self.trainable.is_whole else 0

    @cached_property
    def trained_parameters(self) -> int:
        outside_layers = [row for row in self.rows if row.layer is None and self.trainable.trains(row)]
        return count(outside_layers) + int(self.layer_parameters[:, 0].sum())

    @cached_property
    def layer_parameters(self) -> np.ndarray:
        """[layers, 2, 3] Each layer's parameter counts.

        The second axis has the trained parameters and the frozen ones. The third has those that tensor parallelism
        shards, those that it replicates, and the experts' parameters.
        """
        counts = np.zeros((self.architecture.hf.num_hidden_layers, 2, 3))
        for row in (row for row in self.rows if row.layer is not None):
            kind = 2 if is_expert(row.key) else int(row.cut is None)
            counts[row.layer, int(not self.trainable.trains(row)), kind] += row.size
            if adapter := self.trainable.adapter(row):  # an overestimate, as one of its two factors is sharded
                counts[row.layer, 0, max(1, kind)] += sum(map(math.prod, adapter.shapes))
        return counts


def trained_models(config: Config, actor: Architecture, critic: Architecture) -> dict[str, Model]:
    models = {"actor": Model(actor, True, (), Trainable.of("actor", config, actor))}
    if config.critic.loss:
        models["critic"] = Model(critic, False, config.value_bins, Trainable.of("critic", config, critic))
    return models


def reward_model_of(config: Config) -> ClassifierFolder | None:
    """The reward model that the job's ranks run, if there is one. Only its config.json is read."""
    name = config.task.local_reward_model
    return ClassifierFolder.find_config(name) if name and not config.run.replay else None


@dataclass(frozen=True)
class Footprint:
    """The memory that one model takes, in bytes. Each array has an entry for each rank."""

    weights: np.ndarray  # the weights that it trains, and any cached FP8 weights
    frozen: np.ndarray  # the weights that it takes from its trunk
    lower_outputs: np.ndarray  # the frozen lower layers' cached output for a whole batch
    gradients: np.ndarray
    optimizer: np.ndarray
    working: np.ndarray  # activations and temporaries, at the worst moment of an update
    offloaded_activations: np.ndarray
    micro_batches: int  # how many a data-parallel rank runs in one mini-batch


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
    run = Pass(layout.tensor, layout.context, size, settings.transformer_engine, on_gpu, longest)
    saved = {block: run.input_bytes(hf.hidden_size) + block.saved_bytes(run) for block in model.architecture.blocks}
    hidden = size * hf.hidden_size * tokens
    embedding = hf.vocab_size * hf.hidden_size / layout.tensor
    widest = tokens * max(saved.values())  # the activations of the largest attention or MLP block

    lower_layers, trains_embedding = model.trainable.lower_layers or 0, model.trainable.trains(model.rows[0])
    stages, by_stage = model.architecture.stages(layout.pipeline * layout.virtual_pipeline), []
    # A pack's replayed choices are on the device as 16-bit numbers, with those of the other stages' layers.
    choices = (
        len(model.architecture.layers) * hf.num_experts_per_tok
        if model.is_policy and routing_bytes(model, config)
        else 0
    )
    for stage in range(layout.pipeline):
        chunks = stages[stage :: layout.pipeline]
        layers = np.concatenate(chunks)
        stored = [n for chunk in chunks for n in chunk[settings.recomputed_layers(len(chunk)) :] if n >= lower_layers]
        first, last = stage == 0, stage == layout.pipeline - 1
        # Each of these has two entries: for the trained parameters, and for the frozen ones.
        cut, copied, experts = model.layer_parameters[layers].sum(0).T
        matrices = first + (last and model.is_policy and not (first and hf.tie_word_embeddings))
        dense = cut / layout.tensor + copied + matrices * embedding * np.array([trains_embedding, not trains_embedding])
        trained, frozen = dense + experts / layout.expert
        updated = (dense[0] * layout.tensor + experts[0]) / stage_ranks
        lower_outputs = (lower_layers - 1 in layers) * size * hf.hidden_size * longest * config.responses_per_step

        each = tokens * sum(saved[block] for layer in stored for block in model.architecture.layers[layer])
        recomputed = np.count_nonzero(layers >= lower_layers) - len(stored)
        each += 2 * recomputed * hidden / layout.tensor  # a recomputed layer keeps its halves' inputs
        each += 2 * choices * tokens / layout.tensor
        # A backward pass adds gradients of its own. A recomputed half exists in full, where stored layers were if any.
        backward = widest * (0.25 if stored else 1.25)
        waiting = each * _passes_in_flight(layout, stage, micro_batches)
        offloaded = waiting * settings.offload_activations
        head = last * (tokens * run.norm_bytes(hf.hidden_size) / layout.tensor + 4 * hidden)
        if last and model.is_policy:  # the weight's gradient in fp32 and in its own type, and a chunk's logits twice
            rows = math.ceil(hf.vocab_size / layout.tensor)
            head += 8 * embedding * trains_embedding + 8 * min(tokens_in_a_chunk(rows, on_gpu), tokens) * rows
        temporaries = max(head, backward, first * trains_embedding * size * embedding)
        # Transformer Engine keeps each weight in FP8 and transposed, unless the model is offloaded.
        cached = 2 * (cut / layout.tensor + experts / layout.expert).sum() * bool(settings.fp8 and not settings.offload)
        by_stage.append(
            (
                size * trained + cached,
                size * frozen,
                lower_outputs / stage_ranks,
                4 * trained,
                (ADAM_BYTES - 4 * (size == 4)) * updated,
                waiting - offloaded + temporaries,
                offloaded,
            )
        )
    weights, frozen, lower_outputs, gradients, optimizer, working, offloaded = np.repeat(by_stage, stage_ranks, 0).T
    return Footprint(weights, frozen, lower_outputs, gradients, optimizer, working, offloaded, micro_batches)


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
    """How many micro-batches' activations a rank holds before the first backward pass frees any."""
    ranks, chunks = layout.pipeline, layout.virtual_pipeline
    if chunks == 1:
        return min(ranks - stage, micro_batches)
    return min((2 * (ranks - stage - 1) + (chunks - 1) * ranks + 1) / chunks, math.ceil(micro_batches / ranks) * ranks)


def routing_bytes(actor: Model, config: Config) -> int:
    """The size of the sampler's choices of experts for one token, or 0 without routing replay."""
    architecture = actor.architecture
    if not architecture.replays_routing(config):
        return 0
    index = np.dtype(expert_index_type(architecture.expert_count))
    return len(architecture.layers) * architecture.hf.num_experts_per_tok * index.itemsize


def batch_routing_bytes(actor: Model, config: Config) -> int:
    return config.responses_per_step * actor.architecture.longest_sequence(config) * routing_bytes(actor, config)


def replay_buffer_bytes(actor: Model, config: Config) -> float:
    token = _REPLAYED_TOKEN_BYTES + routing_bytes(actor, config)
    episode = REPLAYED_EPISODE_BYTES + token * actor.architecture.longest_sequence(config)
    episodes = config.replay_buffer.steps * config.responses_per_step
    return min(episodes * episode, config.replay_buffer.max_megabytes * 2**20)


def _trunk_bytes(parts: dict[str, Footprint], config: Config) -> np.ndarray:
    """The frozen weights on each rank, counted once however many roles use them."""
    actor = parts["actor"]
    starting_model = actor.frozen if config.actor.lora_rank else actor.weights * bool(config.actor.kl_coef)
    if "critic" not in parts:
        return starting_model
    if config.critic.path or config.critic.parallel:
        return starting_model + parts["critic"].frozen
    return np.maximum(starting_model, parts["critic"].frozen)


@dataclass(frozen=True)
class TrainerMemory:
    """The trainer's predicted memory in each phase of a step, in bytes. Each array has an entry for each rank."""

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
        trunks = _trunk_bytes(parts, config)
        lower_outputs = sum(part.lower_outputs for part in parts.values()) * (
            1 + config.replayed_per_step / config.responses_per_step
        )
        kept_on_device = np.minimum(lower_outputs, LOWER_OUTPUT_DEVICE_BYTES)

        def state(part: Footprint) -> np.ndarray:
            return part.weights + part.gradients + part.optimizer * (not settings.offload_optimizer)

        resting = sum(map(state, parts.values()), trunks) * (not settings.offload) + kept_on_device
        scoring, offloaded_reward_model = None, 0
        if reward_model:  # every rank has all of it
            weights = reward_model.parameters * number_bytes(config)
            scoring = resting + weights + scoring_bytes(reward_model, config)
            if on_gpu and offloads_reward_model(config):
                offloaded_reward_model = weights
            else:
                resting = resting + weights
        updates = {
            name: resting + (state(part) + part.frozen) * bool(settings.offload) + part.working
            for name, part in parts.items()
        }
        # A tensor is gathered whole, split into its HF parts and copied, while one bucket fills and another travels.
        sending = 3 * models["actor"].largest_tensor * number_bytes(config)
        if config.actor.lora_rank:  # a merge works in fp32, and draws a random number for each weight
            sending += 12 * models["actor"].largest_layer_tensor
        sending += int(2 * config.rollout.sync_bucket_megabytes * 2**20)
        host = sum((part.weights for part in parts.values()), trunks) * bool(settings.offload)
        host += sum(part.optimizer for part in parts.values()) * bool(settings.offload or settings.offload_optimizer)
        host += np.max([part.offloaded_activations for part in parts.values()], axis=0)
        saving = ADAM_BYTES * max(m.trained_parameters for m in models.values()) / ranks  # one model at a time
        # As the models are built, what a rank has read waits on its host, where offloaded models will be later.
        host += np.maximum(saving, parts["actor"].weights * (not settings.offload))
        host += offloaded_reward_model + lower_outputs - kept_on_device
        of_all_teams = replay_buffer_bytes(models["actor"], config) + batch_routing_bytes(models["actor"], config)
        if of_all_teams:
            host += of_all_teams / len(teams_of(config, ranks))
        host[0] += models["actor"].carried_bytes
        syncing = resting + (parts["actor"].weights + parts["actor"].frozen) * bool(settings.offload) + sending
        return cls(updates, resting, syncing, scoring, host, {name: part.micro_batches for name, part in parts.items()})
