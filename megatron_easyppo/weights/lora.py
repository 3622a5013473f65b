"""LoRA on whole tensors: the shapes of an adapter, its initial values, and its sum with the weight that it adapts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
import xxhash
from torch import Tensor

from megatron_easyppo.weights.table import Row, Shape, is_expert

ALL_LINEAR = "all-linear"


def module_name(part: str) -> str:
    """The name of the module that a Hugging Face weight belongs to, such as "q_proj"."""
    return part.split(".")[-2]


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter. It adds `scale` B A to each of the `targets`, which are parts of one Megatron weight.

    A is [blocks x rank, inputs], with a block of rows for each target. As in peft, an expert's gate and up projections
    have one block between them. B is [outputs, rank], with a row for each of the weight's, in Megatron's order. The
    rows of a part that is no target stay 0.
    """

    row: Row
    targets: tuple[str, ...]
    rank: int
    scale: float

    @property
    def keys(self) -> tuple[str, str]:
        """The checkpoint keys of A and of B."""
        return f"{self.row.key}.lora_a", f"{self.row.key}.lora_b"

    @property
    def shapes(self) -> tuple[Shape, Shape]:
        outputs, inputs = zip(*self.row.parts.values(), strict=True)
        return (self.blocks * self.rank, inputs[0]), (sum(outputs), self.rank)

    @property
    def blocks(self) -> int:
        return 1 if is_expert(self.row.key) else len(self.targets)

    @cached_property
    def membership(self) -> Tensor:
        """[outputs, blocks] True where an output takes its update from that block of A."""

        def of_part(name: str) -> Tensor:
            own = torch.zeros(self.row.parts[name][0], self.blocks, dtype=torch.bool)
            if name in self.targets:
                own[:, self._block_of(name)] = True
            return own

        return self.row.join(of_part)

    def _block_of(self, target: str) -> int:
        return self.targets.index(target) if self.blocks > 1 else 0

    def initial_value(self, key: str, seed: str) -> Tensor:
        """As in peft, A is uniform and B is 0. They depend on `seed` and `key` alone, so no layout changes them."""
        shape_a, shape_b = self.shapes
        if key == self.keys[1]:
            return torch.zeros(shape_b)
        bound = 1 / math.sqrt(shape_a[1])
        return torch.empty(shape_a).uniform_(-bound, bound, generator=_generator(f"{seed} {key}", torch.device("cpu")))

    def merge(self, weight: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        """The adapted weight in `dtype`.

        An update is often far smaller than the gap between two bf16 numbers, so rounding to the nearest would give
        back the old weight. It is rounded up or down at random instead, with the chances that keep its mean. The
        random numbers depend on the weight's key alone, so on one kind of device the result always is the same.
        """
        wide_b = widened(b.to(dtype).float(), self.membership.to(b.device))
        exact = torch.addmm(weight.to(dtype).float(), wide_b, a.to(dtype).float(), alpha=self.scale)
        if dtype == torch.float32:
            return exact
        # bf16 is the upper half of fp32's bits. Noise in the lower half carries over with just the right chance.
        noise = torch.empty_like(exact, dtype=torch.int32)
        noise.random_(2**16, generator=_generator(self.row.key, exact.device))
        return noise.add_(exact.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32).to(dtype)

    def by_target(self, a: Tensor, b: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each target's Hugging Face name, with its own A and B."""
        blocks, parts = a.split(self.rank), self.row.split(b)
        return ((name, blocks[self._block_of(name)].clone(), parts[name]) for name in self.targets)


def widened(b: Tensor, membership: Tensor) -> Tensor:
    """[outputs, blocks x rank] B with zeros for the blocks of other parts, so that one product with A serves all."""
    return (membership[:, :, None] * b[:, None, :]).flatten(1)


def _generator(name: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
