"""Saved batches in the place of a sampler."""

import logging
from collections.abc import Callable
from pathlib import Path

from megatron_easyppo.batch import Batch
from megatron_easyppo.cluster.world import World
from megatron_easyppo.config import Config
from megatron_easyppo.episodes.archive import Archive, read_batch, saved_batch
from megatron_easyppo.episodes.episode import to_batch
from megatron_easyppo.episodes.metrics import training_metrics
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.sampling.engine import Weights

log = logging.getLogger(__name__)


def require_saved_batches(config: Config, first_step: int) -> None:
    source = RunFolder(Path(str(config.run.replay)))
    if source.path.resolve() == Path(config.run.dir).resolve():
        raise UserError("run.replay is the run's own folder, which the replay would overwrite: change run.dir")
    if not source.path.is_dir():
        raise UserError(f"run.replay: {source.path} is not a folder")
    steps = range(first_step, config.run.steps + 1)
    if missing := next((step for step in steps if not saved_batch(source, step)), None):
        remedy = "set run.fork to the checkpoint before a saved batch; run.save_rollouts saves them all"
        raise UserError(
            f"run.replay: {source.path} has no batch of step {missing}: "
            + (remedy if missing == first_step else f"set run.steps={missing - 1}")
        )


class Replay:
    """Stands in for Rollouts. Only rank 0 has an archive."""

    def __init__(self, config: Config, world: World, vocab_size: int, archive: Archive | None) -> None:
        self._config, self._world, self._vocab_size, self._archive = config, world, vocab_size, archive
        self.step = self.position = 0
        self._warned = False

    def load(self, weights: Weights) -> None:
        """There is no sampler to give them to."""

    def submit(self, step: int) -> None:
        """A batch is read when it is collected."""

    def collect(self, meanwhile: Callable[[Batch], None]) -> tuple[Batch, dict[str, float]]:
        result = self._world.from_leader(lambda: self._read(self.step + 1))
        self.step, self.position = self.step + 1, self.position + self._config.rollout.prompts_per_step
        return result

    def evaluate(self, step: int) -> dict[str, float]:
        raise AssertionError("no evaluation is due in a replay")

    def require_faithful_sampler(self, metrics: dict[str, float]) -> None:
        if metrics["rollout/logprob_gap"] > self._config.max_logprob_gap and not self._warned:
            self._warned = True
            log.warning("step %d: this actor is not the one that sampled the batch, so it trains off policy", self.step)

    def _read(self, step: int) -> tuple[Batch, dict[str, float]]:
        source = RunFolder(Path(str(self._config.run.replay)))
        if not (path := saved_batch(source, step)):
            raise UserError(f"run.replay: {source.path} no longer has a batch of step {step}")
        episodes = read_batch(path, self._config.rollout.samples_per_prompt, self._vocab_size)
        assert self._archive
        self._archive.keep(step, episodes)
        return to_batch(episodes), training_metrics(episodes)
