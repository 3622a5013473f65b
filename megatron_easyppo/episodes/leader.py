"""How the other ranks wait while rank 0 samples episodes. Meanwhile they run the job's reward model for it."""

import asyncio
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from megatron_easyppo.cluster.world import World
from megatron_easyppo.config.secrets import without_secrets
from megatron_easyppo.episodes.nodes import Fetcher, Location
from megatron_easyppo.episodes.rows import EpisodeRow
from megatron_easyppo.errors import Fault, RunError, is_a_fault, unwrap
from megatron_easyppo.event_loop import WaitingThread
from megatron_easyppo.sampling.shared_gpus import SharedGpus
from megatron_easyppo.trainer.reward_model import RewardModel


@dataclass(frozen=True)
class _ScoreRequest:
    places: list[Location]
    lengths: list[int]  # in tokens


class Leader:
    def __init__(
        self,
        world: World,
        gpus: SharedGpus,
        reward_model: RewardModel | None,
        fetcher: Fetcher,
        main_thread: WaitingThread,
    ) -> None:
        self._world = world
        self._gpus = gpus
        self._reward_model = reward_model
        self._fetcher = fetcher
        self.main_thread = main_thread

    def sample[T](self, compute: Callable[[], T]) -> T:
        """Run `compute` on rank 0, and give every rank its result or its error, as `World.from_leader` does.

        `compute` may sample, and must wait for its coroutines through `main_thread`.
        """
        self._gpus.hand_over()
        self._world.barrier()
        if self._world.is_leader:
            return unwrap(self._world.broadcast(_outcome(compute)))
        while isinstance(message := self._world.broadcast(None), _ScoreRequest):
            with suppress(RunError):  # rank 0 has the same error, and makes it the outcome
                self._score(message)
        return unwrap(message)

    async def score_on_all_ranks(self, rows: list[EpisodeRow]) -> list[float | str]:
        """Score the episodes with the job's reward model.

        Rank 0 awaits this, and it runs once all ranks are in `sample`.
        """
        request = _ScoreRequest([(row.node, row.number) for row in rows], [sum(row.segment_lengths) for row in rows])
        return await asyncio.wrap_future(self.main_thread.submit(lambda: self._score(self._world.broadcast(request))))

    def _score(self, request: _ScoreRequest) -> list[float | str]:
        assert self._reward_model
        scores = self._reward_model.score(
            request.lengths,
            lambda share: self._fetcher.get("conversations", (request.places[index] for index in share)),
        )
        self._gpus.hand_over()  # more sampling may follow at once
        return scores


def _outcome[T](compute: Callable[[], T]) -> T | RunError:
    """The result of `compute`, or its error as a value.

    A failure in sampling leaves the trainer's models unharmed, so all ranks must hear of it, and save them.
    """
    try:
        return compute()
    except RunError as error:
        return error
    except Exception as error:
        print(without_secrets(traceback.format_exc()), end="", file=sys.stderr)
        kind = Fault if is_a_fault(error) else RunError
        return kind(f"sampling failed with {type(error).__name__}: {error}\nThe traceback is in the log of rank 0")
