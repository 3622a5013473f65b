"""What the rest of the package needs to know about one kind of layer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from megatron_easyppo.weights.table import Row


@dataclass(frozen=True)
class Rule:
    """A condition on a parallel size. `need` completes the sentence "The size must ..."."""

    need: str
    allows: Callable[[int], bool]


def divides(field: str, count: int) -> Rule:
    return Rule(f"divide {field} ({count})", lambda size: count % size == 0)


@dataclass(frozen=True)
class Pass:
    """The conditions of a forward pass that decide what a layer saves for the backward pass."""

    tensor: int  # the parallel sizes
    context: int
    number_bytes: int
    transformer_engine: bool
    on_gpu: bool
    longest: int  # the length of the longest sequence, in tokens

    def norm_bytes(self, width: float) -> float:
        """What a norm saves for each token. The plain norm works in fp32, and on a CPU it keeps its result too."""
        return width * (self.number_bytes if self.transformer_engine else 4 if self.on_gpu else 8)

    def input_bytes(self, hidden_size: int) -> float:
        """What the norm at the start of every block saves for each token, together with its result."""
        width = hidden_size / self.tensor
        return self.norm_bytes(width) + self.number_bytes * width


@dataclass(frozen=True, eq=False)
class Block(ABC):
    """Half of a decoder layer, with the norm before it: the part that mixes tokens, or the MLP that follows.

    A constructor raises ValueError for an option of the config that the block does not implement.
    """

    hf: PreTrainedConfig

    symbol: ClassVar[str]  # in the layer pattern of Megatron's HybridModel
    is_recurrent: ClassVar[bool] = False  # it reads a sequence in order, so sequences cannot share their first tokens
    never_in_fp8: ClassVar[tuple[str, ...]] = ()  # patterns of vLLM's modules that are too sensitive to quantize

    @abstractmethod
    def rows(self) -> list[Row]:
        """Its part of the weight table, with keys and names that are relative to the layer."""

    @abstractmethod
    def megatron_options(self) -> dict[str, Any]:
        """The options that it needs in the model's TransformerConfig."""

    @abstractmethod
    def tensor_rules(self) -> list[Rule]:
        """The conditions that it sets on the trainer's tensor parallel size."""

    @abstractmethod
    def saved_bytes(self, run: Pass) -> float:
        """What it keeps for the backward pass after its first norm, for each of a context-parallel rank's tokens."""

    def context_rules(self, tensor: int) -> list[Rule]:
        return []

    def sampler_rules(self) -> list[Rule]:
        """The conditions that it sets on vLLM's tensor parallel size."""
        return self.tensor_rules()

    def vllm_overrides(self) -> dict[str, Any]:
        """The fields of config.json that vLLM must be given, to compute what transformers does."""
        return {}

    def gpu_libraries(self, generation: int) -> dict[str, str]:
        """The packages that it needs on GPUs of that major compute capability, by the name of their module."""
        return {}

    def cache_bytes(self, tokens: int, width: int, number_bytes: int) -> float:
        """What a sampler keeps of a sequence's tokens, on each of a server's `width` GPUs."""
        return 0

    def state_bytes(self, width: int) -> float:
        """What a sampler keeps for a sequence of any length, on each of a server's `width` GPUs."""
        return 0

    @property
    def flops_per_token(self) -> float:
        """The FLOPs of its matrix products for one token, in a forward pass."""
        return 2 * sum(math.prod(shape) for row in self.rows() for shape in row.parts.values() if len(shape) == 2)

    @property
    def flops_per_attended_pair(self) -> float:
        """The FLOPs of one token's attention to one other token."""
        return 0


def require(hf: PreTrainedConfig, **implemented: Any) -> None:
    """Each of these fields must be absent, or have the one value that is implemented."""
    for field, value in implemented.items():
        if (given := getattr(hf, field, value)) != value:
            raise ValueError(f"{field} = {given!r} is not implemented; only {value!r} is")
