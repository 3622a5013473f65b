"""What a sampling engine does: it takes the actor's weights, and answers requests for tokens."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from torch import Tensor

from megatron_easyppo.errors import RunError
from megatron_easyppo.sampling.requests import Completion, Request
from megatron_easyppo.weights.folder import ModelFolder

Weights = Iterable[tuple[str, Tensor]]  # whole tensors under their HF names

NO_WEIGHTS = "refusing to sample: the engine does not hold a complete set of the actor's weights"


class Stream(Protocol):
    """Answers one episode's requests. Only an agent's requests may overlap."""

    async def generate(self, request: Request) -> Completion: ...

    def close(self) -> None:
        """Tell the engine that the episode will send no more requests."""


class OpenStream(Protocol):
    def __call__(self, group: int, is_agent: bool = False) -> Stream:
        """Open a stream for an episode. A group's episodes share a prompt. An agent's stream need not be closed."""


class Engine(Protocol):
    """Samples from the actor's weights. It refuses to sample until a `load` has succeeded."""

    def load(self, weights: Weights, version: int = ...) -> None: ...

    def sampling(self) -> AbstractAsyncContextManager[OpenStream]:
        """A context in which to sample one batch, on this process's long-lived event loop.

        On devices of its own, an engine samples several batches at once, and goes on with them across a `load`.
        """


def checked(weights: Weights, model: ModelFolder) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights, and fail unless they are exactly the model's: vLLM silently accepts half of a fused layer."""
    remaining = {name: shape for row in model.rows for name, shape in row.parts.items()}
    for name, tensor in weights:
        if remaining.pop(name, None) != tensor.shape:
            raise RunError(f"the weight update holds an unexpected tensor: {name} of shape {tuple(tensor.shape)}")
        yield name, tensor
    if remaining:
        raise RunError(f"the weight update lacks {len(remaining)} tensors, such as {next(iter(remaining))}")
