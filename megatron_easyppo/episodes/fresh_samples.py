"""A few tokens from each server's latest weights, with no tool and no reward, by which to check the weight sync."""

from collections.abc import Callable
from concurrent.futures import Future
from itertools import chain, product

from megatron_easyppo import event_loop
from megatron_easyppo.batch import Batch
from megatron_easyppo.config import Config
from megatron_easyppo.data.prompts import Prompt
from megatron_easyppo.episodes.batches import to_batch
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.leader import Leader
from megatron_easyppo.episodes.session import seed_from
from megatron_easyppo.episodes.transcript import OpenSegment, Transcript
from megatron_easyppo.runs.checkpoints import Progress
from megatron_easyppo.sampling.engine import Engine, Stream
from megatron_easyppo.sampling.requests import Request, SamplingParams
from megatron_easyppo.tasks.prompts import Prompts

_MOST_SERVERS_IN_A_STEP = 32  # so that the check costs the same in a larger job, whose servers take turns
_STREAMS_IN_A_GROUP = 4
_MOST_TOKENS_IN_A_SAMPLE = 32
_FEWEST_TOKENS_IN_A_STREAM = 8  # so that one token's rounding cannot decide a group's mean


class FreshSamples:
    """Samples the short responses. Every rank calls every method, but only rank 0 has the prompts and the engine."""

    def __init__(
        self,
        config: Config,
        leader: Leader,
        prompts: Prompts | None,
        engine: Engine | None,
        servers: int,
        check: Callable[[], None],
        reports_routing: bool = False,
    ) -> None:
        self._config = config
        self._leader = leader
        self._prompts = prompts
        self._engine = engine
        self._servers = max(1, servers)
        self._check = check
        self._reports_routing = reports_routing
        self._under_way: dict[Progress, Future[list[Episode]]] = {}

    def prefetch(self, progress: Progress) -> None:
        if self._engine and progress not in self._under_way:
            self._under_way[progress] = event_loop.submit(event_loop.interruptible(self._sample(progress), self._check))

    def collect(self, progress: Progress) -> Batch:
        """Wait for the samples. Each group comes from one server, so that a faulty server shows in its mean."""

        def wait() -> Batch:
            self.prefetch(progress)
            return to_batch(self._leader.main_thread.wait_for(self._under_way.pop(progress)))

        return self._leader.sample(wait)

    async def _sample(self, progress: Progress) -> list[Episode]:
        assert self._prompts and self._engine
        (prompt,) = self._prompts.training_slice(progress.data_position, 1)
        async with self._engine.sampling() as open_stream:
            groups, step = min(self._servers, _MOST_SERVERS_IN_A_STEP), progress.step + 1
            places = product(range(groups), range(_STREAMS_IN_A_GROUP))
            streams = [
                self._sample_beginnings(open_stream((step * groups + g) % self._servers), prompt, step, g, n)
                for g, n in places
            ]
            return list(chain.from_iterable(await event_loop.gather(*streams)))

    async def _sample_beginnings(
        self, stream: Stream, prompt: Prompt, step: int, group: int, number: int
    ) -> list[Episode]:
        """Sample the first tokens of one response, or of several if they end after too few tokens."""
        rollout = self._config.rollout
        limits = _MOST_TOKENS_IN_A_SAMPLE, rollout.max_response_tokens, self._config.task.max_turn_tokens
        params = SamplingParams(min(filter(None, limits)), rollout.temperature, reports_routing=self._reports_routing)
        episodes: list[Episode] = []
        while (spent := sum(episode.action_count for episode in episodes)) < _FEWEST_TOKENS_IN_A_STREAM:
            request = Request(prompt.tokens, params, seed_from("probe", step, group, number, spent))
            transcript = Transcript()
            transcript.add_actions(OpenSegment(prompt.tokens), await stream.generate(request), "")
            episodes.append(Episode(prompt.id, group, transcript.segments(), truncated=True, text=""))
        stream.close()
        return episodes
