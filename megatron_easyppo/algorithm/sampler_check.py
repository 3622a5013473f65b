"""Whether the sampler runs the actor's present weights, judged by the gap between their log-probs."""

import logging

from megatron_easyppo.algorithm.actor import Actor
from megatron_easyppo.algorithm.records import PreparedStep
from megatron_easyppo.batch import Batch
from megatron_easyppo.config import Config
from megatron_easyppo.episodes.fresh_samples import FreshSamples
from megatron_easyppo.errors import RunError
from megatron_easyppo.runs.checkpoints import Progress

log = logging.getLogger(__name__)


class SamplerCheck:
    """Raises an error if the log-prob gap is too large. Every rank calls every method.

    With asynchronous rollouts a batch rightly differs from the actor, so a faulty sync has to show in fresh samples.
    """

    def __init__(self, config: Config, actor: Actor, fresh_samples: FreshSamples | None) -> None:
        """`fresh_samples` is None in a replay, which has no sampler."""
        self._config = config
        self._actor = actor
        self._fresh_samples = fresh_samples
        self._batches_are_stale = bool(fresh_samples and config.rollout.max_staleness_steps)
        self._has_warned = False

    def prefetch(self, progress: Progress) -> None:
        if self._fresh_samples and self._batches_are_stale:
            self._fresh_samples.prefetch(progress)

    def on_fresh_samples(self, progress: Progress) -> dict[str, float]:
        """Compare fresh samples with the actor, if the batch may come from older weights. Otherwise do nothing."""
        return {"rollout/fresh_logprob_gap": self.sample_and_compare(progress)} if self._batches_are_stale else {}

    def sample_and_compare(self, progress: Progress) -> float:
        assert self._fresh_samples
        samples = self._fresh_samples.collect(progress)
        gap = self._actor.largest_sampler_gap(samples, samples.episode_mask())
        self._require_small(gap)
        return gap

    def on_batch(self, gap: float) -> None:
        if not self._config.run.replay:
            if not self._batches_are_stale:
                self._require_small(gap)
        elif gap > self._config.max_logprob_gap and not self._has_warned:
            self._has_warned = True
            log.warning(
                "the actor's log-probs differ from those in the replayed batch by %.3g on average, so this actor is "
                "not the one that sampled the batch, and it trains off policy",
                gap,
            )

    def without_an_update(self, batch: Batch, prepared: PreparedStep | None = None) -> dict[str, float]:
        self.on_batch(gap := self._actor.sampler_gap(batch, prepared))
        return {"rollout/logprob_gap": gap}

    def _require_small(self, gap: float) -> None:
        limit = self._config.max_logprob_gap
        if not gap <= limit:
            raise RunError(
                f"the sampler's log-probs differ from the trainer's by {gap:.3g} on average, more than {limit:g} "
                f"(rollout.max_logprob_gap) in {self._config.model.dtype}: the two are not running the same model"
            )
