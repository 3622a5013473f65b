"""Which of a model's weights train, which are frozen, and which of those have a LoRA adapter."""

from dataclasses import dataclass

from megatron_easyppo.config import Config
from megatron_easyppo.errors import UserError
from megatron_easyppo.weights.architecture import Architecture
from megatron_easyppo.weights.lora import ALL_LINEAR, Adapter, module_name
from megatron_easyppo.weights.table import EMBEDDING, Row, is_expert


@dataclass(frozen=True)
class Trainable:
    """Says which weights of a model train. By default, all do. Checkpoints store these fields by name."""

    lora_rank: int = 0
    lora_alpha: float = 0.0
    lora_target_modules: tuple[str, ...] = ()
    lower_layers: int | None = None  # how many are frozen, together with the embedding
    freezes_attention: bool = False
    has_value_head: bool = False  # a value head always trains

    @classmethod
    def of(cls, name: str, config: Config, architecture: Architecture) -> "Trainable":
        """What trains in the model `name`, the actor or the critic. Settings that do not fit it are refused."""
        update, is_critic = config.updates[name], name == "critic"
        layers, own = architecture.hf.num_hidden_layers, config.critic.own_layers if is_critic else None
        if own is not None and own > layers:
            raise UserError(f"critic.own_layers is {own}, but the critic has only {layers} layers")
        if update.lora_rank:
            _check_targets(f"{name}.lora_target_modules", update.lora_target_modules, architecture)
        trainable = cls(
            lora_rank=update.lora_rank,
            lora_alpha=update.lora_alpha if update.lora_rank else 0.0,
            lora_target_modules=tuple(sorted(set(update.lora_target_modules))) if update.lora_rank else (),
            lower_layers=None if own is None else layers - own,
            freezes_attention=is_critic and config.critic.freeze == "attention",
            has_value_head=is_critic,
        )
        if update.lora_rank and not trainable.adapters(architecture.body_rows):
            raise UserError(
                "critic.lora_rank is set, but critic.own_layers and critic.freeze leave none of "
                "critic.lora_target_modules to train: set critic.lora_rank=0, or change one of those"
            )
        return trainable

    @property
    def is_whole(self) -> bool:
        return not self.lora_rank and self.lower_layers is None and not self.freezes_attention

    def trains(self, row: Row) -> bool:
        """Whether the weight itself changes."""
        return self.stores(row) and not row.is_fixed

    def stores(self, row: Row) -> bool:
        """Whether a checkpoint holds the weight. A fixed weight is stored if the weights around it train."""
        if self.has_value_head and row.key.startswith("output_layer."):
            return True
        return not self.lora_rank and not self._is_frozen(row)

    def adapter(self, row: Row) -> Adapter | None:
        if not self.lora_rank or not row.is_projection or self._is_frozen(row):
            return None
        wanted = self.lora_target_modules
        targets = tuple(name for name in row.parts if ALL_LINEAR in wanted or module_name(name) in wanted)
        return Adapter(row, targets, self.lora_rank, self.lora_alpha / self.lora_rank) if targets else None

    def adapters(self, rows: list[Row]) -> list[Adapter]:
        return list(filter(None, map(self.adapter, rows)))

    def _is_frozen(self, row: Row) -> bool:
        """Whether critic.own_layers or critic.freeze keeps the weight from training, even through an adapter."""
        if row.layer is None:
            return row.key == EMBEDDING and self.lower_layers is not None
        # Megatron files the norm before the attention under the attention, where transformers does not.
        is_attention = ".self_attention." in row.key and not row.key.endswith(".layer_norm_weight")
        return row.layer < (self.lower_layers or 0) or (self.freezes_attention and is_attention)


def _check_targets(key: str, wanted: list[str], architecture: Architecture) -> None:
    rows = [row for row in architecture.body_rows if row.is_projection]
    known = dict.fromkeys(module_name(name) for row in rows for name in row.parts)
    if unknown := [name for name in wanted if name not in (*known, ALL_LINEAR)]:
        raise UserError(f"{key} has {unknown[0]!r}, but takes {ALL_LINEAR} or a list of these: {', '.join(known)}")
    of_experts = {module_name(name) for row in rows if is_expert(row.key) for name in row.parts}
    if ALL_LINEAR not in wanted and set() < of_experts.intersection(wanted) < of_experts:
        raise UserError(
            f"{key} must have all of {', '.join(sorted(of_experts))} or none of them, "
            "since peft and vLLM adapt an expert only as a whole"
        )
