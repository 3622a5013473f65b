"""What a sampling engine does: weights in, tokens in, tokens out."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from torch import Tensor

from megatron_easyppo.errors import RunError
from megatron_easyppo.weights.folder import ModelFolder

Weights = Iterable[tuple[str, Tensor]]  # whole tensors under their HF names
Check = Callable[[], None]  # called at least every few seconds of sampling, which it ends by raising


def carry_on() -> None:
    """The check that never ends sampling."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float  # 0 is greedy
    top_p: float = 1.0
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    tokens: list[int]
    sampling: Sampling
    seed: int


@dataclass(frozen=True)
class Completion:
    """Ends with a stop token or with the token that completes a stop string, or else has `max_tokens` tokens."""

    tokens: list[int]
    logprobs: list[float]
    weight_versions: list[int]


Sample = Callable[[Request], Awaitable[Completion]]


class Sampler(Protocol):
    def line(self, group: int) -> AbstractContextManager[Sample]:
        """For one episode's requests, one at a time. The episodes of a group begin with the same tokens."""

    async def serve(self, check: Check) -> NoReturn: ...


type Work[T] = Callable[[Sampler], Coroutine[Any, Any, T]]


class Engine(Protocol):
    """Holds no usable weights until a `load` has succeeded, and refuses to sample until then.

    On devices of its own, several threads may `run` work at once, and it goes on across a `load`.
    """

    def load(self, weights: Weights, version: int = ...) -> None: ...

    def run[T](self, work: Work[T], check: Check = ...) -> T: ...


def run_while_serving[T](work: Work[T], sampler: Sampler, check: Check) -> T:
    async def race() -> T:
        tasks = [asyncio.create_task(work(sampler)), asyncio.create_task(sampler.serve(check))]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        try:
            return done.pop().result()
        finally:
            check()  # it overrules: the signal that asks for a stop may have ended servers and workers too

    return asyncio.run(race())


def has_stopped(tokens: list[int], sampling: Sampling, model: ModelFolder) -> bool:
    """Whether the last token ends a turn, given that none before it did."""
    if tokens[-1] in model.stop_tokens or not sampling.stop:
        return tokens[-1] in model.stop_tokens
    # A token spells at least a byte. Special tokens count too, as a tag such as </answer> may be one.
    enough = 2 * max(len(stop.encode()) for stop in sampling.stop) + 8
    tail = model.tokenizer.decode(tokens[-enough:], skip_special_tokens=False)
    return any(stop in tail for stop in sampling.stop)


NO_WEIGHTS = "refusing to sample: the engine does not hold a complete set of the actor's weights"


def checked(weights: Weights, model: ModelFolder) -> Iterator[tuple[str, Tensor]]:
    """Pass the stream on, and fail unless it is exactly the model: vLLM accepts half of a fused layer in silence."""
    remaining = {name: shape for row in model.rows for name, shape in row.parts.items()}
    for name, tensor in weights:
        if remaining.pop(name, None) != tensor.shape:
            raise RunError(f"the weight update holds an unexpected tensor: {name} of shape {tuple(tensor.shape)}")
        yield name, tensor
    if remaining:
        raise RunError(f"the weight update lacks {len(remaining)} tensors, such as {next(iter(remaining))}")
