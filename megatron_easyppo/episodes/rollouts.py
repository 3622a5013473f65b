"""Rollouts as the loop sees them, the same on every rank. Rank 0 does the work and the others receive the result."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import torch

from megatron_easyppo.batch import Batch
from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.world import World
from megatron_easyppo.episodes.archive import Archive
from megatron_easyppo.episodes.arrivals import Arrivals
from megatron_easyppo.episodes.driver import Driver
from megatron_easyppo.episodes.dynamic_sampling import Draw, draw_batch
from megatron_easyppo.episodes.episode import Episode, to_batch
from megatron_easyppo.episodes.metrics import evaluation_metrics, staleness_metrics
from megatron_easyppo.errors import RunError
from megatron_easyppo.sampling.engine import Check, Engine, Weights, carry_on
from megatron_easyppo.sampling.shared_gpus import SharedGpus
from megatron_easyppo.sampling.transformers_engine import TransformersEngine
from megatron_easyppo.sampling.vllm.engine import VllmEngine
from megatron_easyppo.sampling.vllm.transports import Transport, open_transport
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.tasks.workers import Workers
from megatron_easyppo.weights.folder import ModelFolder

Metrics = dict[str, float]
Keep = Callable[[str, list[Episode]], None]  # is shown each evaluation file's episodes, on rank 0


@contextmanager
def open_rollouts(
    launch: Launch,
    world: World,
    model: ModelFolder,
    prompts: Prompts | None,
    check: Check = carry_on,
    archive: Archive | None = None,
) -> Iterator["Rollouts"]:
    """Waits for the servers. Only rank 0 has `prompts` and an archive."""
    config, driver = launch.config, None
    with ExitStack() as stack:
        if prompts:
            workers = stack.enter_context(closing(Workers(config.task)))
            for server in launch.servers:
                server.wait_until_ready()
        world.wait_for_all()
        gpus = SharedGpus(launch, world)
        transport = open_transport(launch, world, gpus) if launch.servers else None
        if prompts:
            engine: Engine
            if transport:
                colocated, ahead = config.rollout.placement == "colocated", config.rollout.max_staleness_steps
                engine = VllmEngine(launch.servers, model, transport, colocated, runs_at_once=1 + ahead)
            else:
                engine = TransformersEngine(model, getattr(torch, config.model.dtype), world.device)
            driver = Driver(config, model, prompts, workers, engine)
        world.wait_for_all()
        yield Rollouts(launch, world, gpus, driver, transport, check, archive)


class Rollouts:
    def __init__(
        self,
        launch: Launch,
        world: World,
        gpus: SharedGpus,
        driver: Driver | None,
        transport: Transport | None,
        check: Check,
        archive: Archive | None,
    ) -> None:
        self._config, self._world, self._archive = launch.config, world, archive
        self._gpus, self._driver, self._transport, self._check = gpus, driver, transport, check
        self.step = self.position = 0  # batches and prompts collected so far; what is only submitted does not count
        self._versions: list[int] = []  # the steps whose weights were loaded
        self._threads = ThreadPoolExecutor(
            2 + launch.config.rollout.max_staleness_steps, initializer=world.claim_device
        )
        self._submitted: deque[tuple[Callable[[], Draw], Arrivals]] = deque()  # from the next step on
        self._probe: Callable[[], list[Episode]]
        widths = [server.width for server in launch.servers] or [1]
        self._probed_groups = math.ceil(sum(widths) / min(widths))  # enough for every server to be dealt one
        self._ranks, rollout = len(launch.placement.ranks), launch.config.rollout
        # Timing decides which episodes come together, and so the rounding, as it does within vLLM anyway.
        # Dynamic sampling would throw most of them away.
        self._shows_episodes_early = (
            bool(transport) and rollout.placement == "separate" and not rollout.dynamic_sampling
        )

    def load(self, weights: Weights) -> None:
        self._gpus.hand_over()
        weights = self._once_the_engine_is_free(weights)
        if self._driver:
            self._versions.append(self.step)
            self._driver.engine.load(weights, self.step)
        elif self._transport:
            self._transport.send(weights)
        else:
            deque(weights, maxlen=0)  # contributes this rank's pieces
        self._world.barrier()

    def submit(self, step: int) -> None:
        """This step's batch, and as many later ones as may be sampled from the present weights.

        A batch is a fixed slice of the prompts, so none is passed over for being slow, and a resume needs no more.
        """
        rollout = self._config.rollout
        if rollout.max_staleness_steps and self._driver:
            self._probe = self._threads.submit(self._sample_probe, step, self.position).result
        last = min(step + rollout.max_staleness_steps, self._config.run.steps)
        for later in range(step + len(self._submitted), last + 1):
            self._submit(later, self.position + (later - step) * rollout.prompts_per_step)

    def collect(self, meanwhile: Callable[[Batch], None] = lambda _: None) -> tuple[Batch, Metrics]:
        """`meanwhile` may be shown some of the episodes early."""
        self._gpus.hand_over()
        draw, arrivals = self._submitted.popleft()
        while self._shows_episodes_early and (part := self._world.from_leader(arrivals.take)):
            meanwhile(part)
        batch, metrics, prompts_used = self._world.from_leader(lambda: self._for_training(draw()))
        self.step, self.position = self.step + 1, self.position + prompts_used
        return batch, metrics

    def probe(self) -> Batch:
        """A few tokens from each server's latest weights, when sampling runs ahead. No two servers share a group."""
        return self._world.from_leader(lambda: to_batch(self._probe()))

    def probe_now(self) -> Batch:
        """Sample a few tokens from each server's latest weights, when no batch has been submitted."""
        self._gpus.hand_over()
        return self._world.from_leader(lambda: to_batch(self._sample_probe(self.step, self.position)))

    def evaluate(self, step: int, keep: Keep | None = None, most_prompts: int | None = None) -> Metrics:
        """On each file's first `most_prompts`, or on all.

        It gives way to a shutdown request, except in the last step, which no later job would come back to.
        """
        self._gpus.hand_over()
        check = self._check if step < self._config.run.steps else carry_on
        return self._world.from_leader(partial(self._evaluate, step, check, keep, most_prompts))

    def require_faithful_sampler(self, metrics: Metrics) -> None:
        gap = metrics.get("rollout/fresh_logprob_gap", metrics["rollout/logprob_gap"])
        limit = self._config.max_logprob_gap
        if not gap <= limit:
            raise RunError(
                f"the sampler's log-probs differ from the trainer's by {gap:.3g} on average, more than {limit:g} "
                f"(rollout.max_logprob_gap) in {self._config.model.dtype}: the two are not running the same model"
            )

    def _once_the_engine_is_free(self, weights: Weights) -> Weights:
        """It may first finish sampling ahead, for longer than the other ranks can wait in a training collective."""
        self._world.wait_for_all()
        yield from weights

    def _submit(self, step: int, position: int) -> None:
        """With devices of its own, sampling starts now. On shared ones it starts in `collect`."""
        arrivals = Arrivals(self._config.model.micro_batch_tokens * self._ranks)
        draw: Callable[[], Draw] = partial(self._draw, step, position, arrivals)
        if self._driver and self._config.rollout.placement == "separate":
            future = self._threads.submit(draw)
            future.add_done_callback(lambda _: arrivals.close())
            draw = future.result
        self._submitted.append((draw, arrivals))

    def _draw(self, step: int, position: int, arrivals: Arrivals) -> Draw:
        assert self._driver
        sample = partial(self._driver.training_episodes, step, position, self._check, arrivals.add)
        return draw_batch(sample, self._config.rollout)

    def _for_training(self, draw: Draw) -> tuple[Batch, Metrics, int]:
        assert self._archive
        self._archive.keep(self.step + 1, draw.episodes)
        lag = staleness_metrics(draw.episodes, self._versions) if self._config.rollout.max_staleness_steps else {}
        return to_batch(draw.episodes), draw.metrics | lag, draw.prompts_used

    def _sample_probe(self, step: int, position: int) -> list[Episode]:
        assert self._driver
        return self._driver.probe(step, position, self._probed_groups, self._check)

    def _evaluate(self, step: int, check: Check, keep: Keep | None, most_prompts: int | None) -> Metrics:
        assert self._driver
        metrics: Metrics = {}
        for name, episodes in self._driver.evaluation_episodes(step, check, most_prompts):
            metrics |= evaluation_metrics(name, episodes)
            if keep:
                keep(name, episodes)
        return metrics
