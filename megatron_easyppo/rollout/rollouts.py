"""Rollouts as the loop sees them, the same on every rank. Rank 0 does the work and the others receive the result."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from megatron_easyppo.batch import Batch
from megatron_easyppo.cluster.world import World
from megatron_easyppo.config import Config
from megatron_easyppo.errors import RunError
from megatron_easyppo.rollout.driver import Driver
from megatron_easyppo.rollout.engine import Weights
from megatron_easyppo.rollout.episodes import evaluation_metrics, save_episodes, to_batch, training_metrics

Metrics = dict[str, float]


class Rollouts:
    def __init__(
        self, config: Config, world: World, driver: Driver | None, position: int, saved_path: Callable[[int], Path]
    ) -> None:
        """`driver` is None on every rank but 0."""
        self._config, self._world, self._driver, self._saved_path = config, world, driver, saved_path
        self.position = position  # prompts collected so far; a submitted batch does not count
        self._thread = ThreadPoolExecutor(1)
        self._submitted: Callable[[], tuple[Batch, Metrics]]

    def load(self, weights: Weights) -> None:
        self._hand_over_devices()
        if self._driver:
            self._driver.engine.load(weights)
        else:
            deque(weights, maxlen=0)  # sends this rank's pieces
        self._world.barrier()

    def submit(self, step: int) -> None:
        """With devices of its own, sampling starts now. On shared ones it starts in `collect`."""
        self._submitted = partial(self._sample, step, self.position)
        if self._driver and self._config.rollout.placement == "separate":
            self._submitted = self._thread.submit(self._submitted).result

    def collect(self) -> tuple[Batch, Metrics]:
        self._hand_over_devices()
        collected = self._world.from_leader(self._submitted)
        self.position += self._config.rollout.prompts_per_step
        return collected

    def evaluate(self, step: int) -> Metrics:
        self._hand_over_devices()
        return self._world.from_leader(partial(self._evaluate, step))

    def require_faithful_sampler(self, metrics: Metrics) -> None:
        gap, limit = metrics["rollout/logprob_gap"], self._config.max_logprob_gap
        if not gap <= limit:
            raise RunError(
                f"the sampler's log-probs differ from the trainer's by {gap:.3g} on average, more than {limit:g} "
                f"(rollout.max_logprob_gap) in {self._config.model.dtype}: the two are not running the same model"
            )

    def _hand_over_devices(self) -> None:
        if self._config.rollout.placement == "colocated":
            self._world.release_cached_memory()

    def _sample(self, step: int, position: int) -> tuple[Batch, Metrics]:
        assert self._driver
        episodes = self._driver.training_episodes(step, position)
        if self._config.run.save_rollouts:
            save_episodes(episodes, self._saved_path(step))
        return to_batch(episodes), training_metrics(episodes)

    def _evaluate(self, step: int) -> Metrics:
        assert self._driver
        metrics: Metrics = {}
        for name, episodes in self._driver.evaluation_episodes(step).items():
            metrics |= evaluation_metrics(name, episodes)
        return metrics
