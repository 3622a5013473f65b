"""The policy's episodes on the evaluation files."""

from collections.abc import Callable, Coroutine, Iterator
from itertools import islice
from typing import Any

from megatron_easyppo import event_loop
from megatron_easyppo.config import Config
from megatron_easyppo.data.mix import MOST_REPORTED_SOURCES
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.leader import Leader
from megatron_easyppo.episodes.metrics import evaluation_metrics
from megatron_easyppo.episodes.rows import EpisodeRow, with_sources
from megatron_easyppo.episodes.sampler import EpisodeSampler
from megatron_easyppo.sampling.requests import SamplingParams
from megatron_easyppo.tasks.prompts import Prompts


def never_cancel() -> None:
    """The default `check`, which never interrupts sampling."""


class Evaluation:
    """Samples and scores responses to the evaluation files. Only rank 0 has the prompts and the sampler."""

    def __init__(self, config: Config, leader: Leader, prompts: Prompts | None, sampler: EpisodeSampler | None) -> None:
        self._config = config
        self._leader = leader
        self._prompts = prompts
        self._sampler = sampler

    def run(
        self, step: int, check: Callable[[], None] = never_cancel, most_prompts: int | None = None
    ) -> dict[str, float]:
        """Return the metrics of each file's first `most_prompts` prompts, or of all.

        Every rank calls this. `check` can interrupt the evaluation by raising an error.
        """

        def evaluate() -> dict[str, float]:
            metrics: dict[str, float] = {}
            assert self._sampler
            for name, rows in self._by_file(self._sampler.sample_rows, step, check, most_prompts):
                metrics |= self.metrics(name, rows)
            return metrics

        return self._leader.sample(evaluate)

    def metrics(self, name: str, rows: list[EpisodeRow]) -> dict[str, float]:
        """The metrics of one evaluation file, and of each of its data sources if it has several."""
        assert self._prompts
        file = self._prompts.eval[name]
        if 1 < len(file.by_source) <= MOST_REPORTED_SOURCES:
            sources = {index: source for source, indices in file.by_source.items() for index in indices}
            rows = with_sources(rows, [sources[index] for index in range(len(file))])
        return evaluation_metrics(name, rows, self._config.task.reward_range)

    def episodes(self, step: int) -> Iterator[tuple[str, list[Episode]]]:
        """Yield each file's name and episodes. Call it on rank 0, within `Leader.sample`."""
        assert self._sampler
        return self._by_file(self._sampler.sample_whole, step, never_cancel, None)

    def _by_file[T](
        self,
        sample: Callable[..., Coroutine[Any, Any, T]],
        step: int,
        check: Callable[[], None],
        most_prompts: int | None,
    ) -> Iterator[tuple[str, T]]:
        assert self._prompts
        options = self._config.eval
        params = SamplingParams(self._config.rollout.max_response_tokens, options.temperature, options.top_p)
        for name, file in self._prompts.eval.items():
            prompts = islice(file, most_prompts)
            sampling = sample(prompts, options.samples_per_prompt, params, f"eval/{name}/{step}")
            yield name, self._leader.main_thread.wait_for(event_loop.submit(event_loop.interruptible(sampling, check)))
