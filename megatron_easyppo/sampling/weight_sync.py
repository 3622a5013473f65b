"""The actor's weights, from the trainer's ranks to the engine."""

from collections import deque

from megatron_easyppo.cluster.world import World
from megatron_easyppo.sampling.engine import Engine, Weights
from megatron_easyppo.sampling.shared_gpus import SharedGpus
from megatron_easyppo.sampling.vllm.transports import Transport


class WeightSync:
    """Sends the actor's weights to the engine.

    Every rank calls `push`. Only rank 0 has the engine, and only vLLM needs a transport.
    """

    def __init__(self, world: World, gpus: SharedGpus, engine: Engine | None, transport: Transport | None) -> None:
        self._world = world
        self._gpus = gpus
        self._engine = engine
        self._transport = transport
        self.versions: list[int] = []  # the steps whose weights have been pushed

    def push(self, weights: Weights, step: int) -> None:
        self._gpus.hand_over()
        self.versions.append(step)
        weights = self._once_the_engine_is_free(weights)
        if self._engine:
            self._engine.load(weights, step)
        elif self._transport:
            self._transport.send(weights)
        else:
            deque(weights, maxlen=0)  # contributes this rank's pieces
        self._world.barrier()

    def _once_the_engine_is_free(self, weights: Weights) -> Weights:
        """Yield the weights, but make all ranks wait until the engine asks for the first tensor.

        With asynchronous rollouts, the engine first has to pause or finish a turn. That may take longer than the other
        ranks can wait in the training collective that gathers the tensor.
        """
        self._world.wait_for_all()
        yield from weights
