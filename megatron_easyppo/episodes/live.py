"""Episodes that the policy samples now, for the prompts in their training order."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

from megatron_easyppo import event_loop
from megatron_easyppo.config import Config
from megatron_easyppo.episodes.arrivals import Arrivals
from megatron_easyppo.episodes.dynamic_sampling import draw_batch
from megatron_easyppo.episodes.metrics import staleness_metrics
from megatron_easyppo.episodes.rows import EpisodeRow, with_sources
from megatron_easyppo.episodes.sampler import EpisodeSampler
from megatron_easyppo.episodes.source import Draw, EpisodeSource
from megatron_easyppo.runs.checkpoints import Progress
from megatron_easyppo.sampling.requests import SamplingParams
from megatron_easyppo.sampling.vllm.speculation import AcceptanceRate
from megatron_easyppo.tasks.prompts import Prompts


@dataclass(frozen=True)
class _UnderWay:
    draw: Future[Draw]
    arrivals: Arrivals


class LiveSource(EpisodeSource):
    def __init__(
        self,
        config: Config,
        prompts: Prompts,
        sampler: EpisodeSampler,
        main_thread: event_loop.WaitingThread,
        loaded_versions: Sequence[int],
        ranks: int,
        check: Callable[[], None],
        acceptance: AcceptanceRate | None = None,
        reports_routing: bool = False,
    ) -> None:
        """`loaded_versions` grows with each weight sync. `check` can interrupt the sampling by raising an error."""
        self._config = config
        self._prompts = prompts
        self._sampler = sampler
        self._main_thread = main_thread
        self._loaded_versions = loaded_versions
        self._tokens_for_a_pass = config.model.micro_batch_tokens * ranks
        self._check = check
        self._acceptance = acceptance
        self._reports_routing = reports_routing
        self._under_way: dict[Progress, _UnderWay] = {}

    def prefetch(self, progress: Progress) -> None:
        """If the engine has its own devices, start this batch and as many later ones as the staleness limit allows.

        A batch is a fixed slice of the prompts, so none is passed over for being slow, and a resume needs no more.
        """
        rollout = self._config.rollout
        if rollout.placement == "separate":
            for ahead in range(min(1 + rollout.max_staleness_steps, self._config.run.steps - progress.step)):
                self._start(Progress(progress.step + ahead, progress.data_position + ahead * rollout.prompts_per_step))

    def take_early(self, progress: Progress) -> list[EpisodeRow]:
        """Wait for some finished episodes, if vLLM has its own GPUs and the trainer can use them early.

        Timing decides which episodes come together, and so the rounding, as it does within vLLM anyway. None are taken
        under dynamic sampling, which would throw most of them away, or with the job's own reward model, which scores
        them all at the end.
        """
        rollout = self._config.rollout
        is_worthwhile = not (rollout.dynamic_sampling or self._config.task.local_reward_model)
        if rollout.engine == "vllm" and rollout.placement == "separate" and is_worthwhile:
            return self._start(progress).arrivals.take()
        return []

    def collect(self, progress: Progress) -> Draw:
        draw = self._main_thread.wait_for(self._start(progress).draw)
        del self._under_way[progress]
        metrics = draw.metrics | (event_loop.run(self._acceptance.metrics()) if self._acceptance else {})
        if self._config.rollout.max_staleness_steps:
            metrics |= staleness_metrics(draw.episodes, self._loaded_versions)
        return replace(draw, metrics=metrics)

    def close(self) -> None:
        for batch in self._under_way.values():
            batch.draw.cancel()

    def _start(self, progress: Progress) -> _UnderWay:
        if progress not in self._under_way:
            arrivals = Arrivals(self._tokens_for_a_pass)
            drawing = draw_batch(partial(self._sample, progress, arrivals), self._config.rollout)
            draw = event_loop.submit(event_loop.interruptible(drawing, self._check))
            draw.add_done_callback(lambda _: arrivals.close())
            self._under_way[progress] = _UnderWay(draw, arrivals)
        return self._under_way[progress]

    async def _sample(self, progress: Progress, arrivals: Arrivals, refill: int) -> list[EpisodeRow]:
        rollout, step = self._config.rollout, progress.step + 1
        position = progress.data_position + refill * rollout.prompts_per_step
        prompts = self._prompts.training_slice(position, rollout.prompts_per_step)
        params = SamplingParams(rollout.max_response_tokens, rollout.temperature, reports_routing=self._reports_routing)
        occasion = f"train/{step}/{refill}" if refill else f"train/{step}"
        rows = await self._sampler.sample(prompts, rollout.samples_per_prompt, params, occasion, arrivals.add)
        return with_sources(rows, [self._prompts.mix.source_of(prompt) for prompt in prompts])
