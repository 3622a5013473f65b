"""Turns a batch of prompts into scored episodes. All run at once, so that tools and rewards overlap with sampling."""

import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any

from megatron_easyppo import event_loop
from megatron_easyppo.config import Config
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.prompts import Prompt
from megatron_easyppo.episodes.assignment import Assignment
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.nodes import EpisodeNodes
from megatron_easyppo.episodes.rollout_progress import RolloutProgress
from megatron_easyppo.episodes.rows import EpisodeRow
from megatron_easyppo.episodes.session import seed_from
from megatron_easyppo.episodes.turn_loop import TurnRules
from megatron_easyppo.errors import UserError
from megatron_easyppo.sampling.engine import Engine
from megatron_easyppo.sampling.requests import SamplingParams
from megatron_easyppo.sampling.vllm.loads import ServerLoads
from megatron_easyppo.sampling.vllm.server import Server
from megatron_easyppo.tasks.catalog import Tasks, is_agent, takes_turns
from megatron_easyppo.tasks.failures import Failure
from megatron_easyppo.tasks.scores import Score, describe_reward_out_of_range

log = logging.getLogger(__name__)

_GENERATED_TOKENS = "vllm:generation_tokens_total"

type ScoreEpisodes = Callable[[list[EpisodeRow]], Awaitable[list[float | str]]]  # a string says why it failed


class EpisodeSampler:
    """Hands a batch's groups to the nodes and collects the results. Its coroutines run on rank 0's event loop."""

    def __init__(
        self,
        config: Config,
        tasks: Tasks,
        engine: Engine,
        nodes: EpisodeNodes,
        reward_model: ScoreEpisodes,
        servers: Iterable[Server] = (),
    ) -> None:
        """The workers send their requests straight to the `servers`, or, if there are none, to `engine` on rank 0."""
        self._config = config
        self._tasks = tasks
        self._engine = engine
        self._nodes = nodes
        self._reward_model = reward_model
        self._loads = ServerLoads(list(servers))

    async def sample(
        self,
        prompts: Iterable[Prompt],
        samples: int,
        params: SamplingParams,
        occasion: str,
        on_finish: Callable[[EpisodeRow], None] = lambda _: None,
    ) -> list[EpisodeRow]:
        """Return the rows of `samples` consecutive episodes for each prompt.

        Their seeds follow from `run.seed` and the `occasion`, such as "train/3". The nodes hold the episodes until they
        are told to forget them.
        """
        prompts = list(prompts)
        limits = _BatchLimits(self._config.task, len(prompts) * samples)
        are_scored = not self._config.task.local_reward_model
        by_number: dict[int, EpisodeRow] = {}
        progress = RolloutProgress(_title_of(occasion), len(prompts) * samples, params.max_tokens)

        def receive(row: EpisodeRow) -> None:
            by_number[row.number] = row
            self._loads.release(row.number)
            progress.add(row)
            if are_scored:
                limits.add(row)
                on_finish(row)

        async with self._engine.sampling() as open_stream:
            plays = []
            for index, prompt in enumerate(prompts):
                group = self._assign(index, prompt, samples, len(prompts), params, occasion)
                streams = {} if group.servers else {n: open_stream(index, group.is_agent) for n in group.seeds}
                plays.append(self._nodes.play(group, streams, receive))
            playing = self._while_draining_queues(event_loop.gather(*plays))
            await event_loop.first_of(playing, progress.show(self._generated_tokens))
        rows = [by_number[number] for number in sorted(by_number)]
        if not are_scored:  # only now, when a colocated engine has left the GPUs
            rows = await self._score_by_the_reward_model(rows)
            for row in rows:
                limits.add(row)
        limits.finish()
        return rows

    async def sample_rows(self, *arguments: Any) -> list[EpisodeRow]:
        """Like `sample`, but the nodes discard the episodes at once, so only their rows remain."""
        await self._nodes.forget(rows := await self.sample(*arguments))
        return rows

    async def sample_whole(self, *arguments: Any) -> list[Episode]:
        """Like `sample`, but returns the episodes themselves, with their tokens and texts."""
        episodes = await self._nodes.fetch(rows := await self.sample(*arguments))
        await self._nodes.forget(rows)
        return episodes

    async def _while_draining_queues(self, playing: Coroutine[Any, Any, Any]) -> None:
        if len(self._loads.servers) > 1:
            await event_loop.first_of(playing, self._loads.drain_queues(self._nodes.ask_servers, self._nodes.move))
        else:
            await playing

    async def _generated_tokens(self) -> float | None:
        servers = self._loads.servers
        counts = await self._nodes.ask_servers(servers, "statistics", _GENERATED_TOKENS) if servers else []
        return sum(own[_GENERATED_TOKENS] for own in counts if own) if any(counts) else None

    def _assign(
        self, index: int, prompt: Prompt, samples: int, groups: int, params: SamplingParams, occasion: str
    ) -> Assignment:
        config, name = self._config.task, self._tasks.name_for(prompt.problem.data_source)
        task, numbers = self._tasks.by_name[name], self._nodes.new_numbers(samples)
        limits = (config.max_turns, config.max_turn_tokens) if takes_turns(task) else (1, None)
        servers = {}
        if self._loads.servers:
            # A prompt's responses are alike in length, so they are spread out, unless its prefill is the larger cost.
            fair_share = max(1, groups * samples // len(self._loads.servers))
            servers = self._loads.place(numbers, together=fair_share if len(prompt.tokens) > params.max_tokens else 1)
        return Assignment(
            index=index,
            prompt=prompt,
            seeds={n: seed_from(self._config.run.seed, occasion, index, sample) for sample, n in enumerate(numbers)},
            servers=servers,
            params=params,
            rules=TurnRules(*limits, tuple(task.stop)),
            is_agent=is_agent(task),
            has_a_scorer=self._tasks.has_a_scorer(name),
            is_scored_together=self._tasks.scores_groups(name),
        )

    async def _score_by_the_reward_model(self, rows: list[EpisodeRow]) -> list[EpisodeRow]:
        needs = await self._nodes.for_each(rows, "needs_a_score")
        shown = [row for row, needs_a_score in zip(rows, needs, strict=True) if needs_a_score]
        results = await self._reward_model(shown) if shown else []
        scores = {
            row.number: Failure(result) if isinstance(result, str) else Score(result)
            for row, result in zip(shown, results, strict=True)
        }
        return await self._nodes.for_each(rows, "settle", [scores.get(row.number) for row in rows])


def _title_of(occasion: str) -> str:
    """The title of the progress line for an occasion such as "train/STEP" or "eval/FILE/STEP"."""
    kind, _, rest = occasion.partition("/")
    return f"{'evaluating' if kind == 'eval' else 'sampling step'} {rest.partition('/')[0]}"


class _BatchLimits:
    """Checks a batch's episodes as they finish, so that too many failures or a reward out of range end it at once."""

    def __init__(self, config: TaskConfig, total: int) -> None:
        self._config = config
        self._total = total
        self._failed: list[EpisodeRow] = []
        self._violation: str | None = None  # the message for the first limit that was exceeded

    def add(self, episode: EpisodeRow) -> None:
        """Once a limit is exceeded, every later episode raises the same error.

        Each error travels back through its episode's worker, so any of them may be the first to end the batch.
        """
        if not self._violation:
            self._violation = self._record(episode)
        if self._violation:
            raise UserError(self._violation)

    def finish(self) -> None:
        """Warn of the failed episodes, or raise the error of `add` again if it was lost with a worker that died."""
        if self._violation:
            raise UserError(self._violation)
        if self._failed:
            is_left_out = self._config.failure_reward is None
            log.warning(
                self._describe_failures("which are left out" if is_left_out else "which get task.failure_reward")
            )

    def _record(self, episode: EpisodeRow) -> str | None:
        """Returns a message if the episode exceeds a limit."""
        config = self._config
        if episode.error is not None:
            self._failed.append(episode)
            if len(self._failed) > config.max_error_fraction * self._total:
                limit = f"more than task.max_error_fraction ({config.max_error_fraction:g}) allows"
                return self._describe_failures(limit)
        elif not config.is_in_range(episode.reward):
            return describe_reward_out_of_range(episode.reward, episode.prompt_id, config)
        return None

    def _describe_failures(self, consequence: str) -> str:
        count, first = f"{len(self._failed)} of {self._total}", min(self._failed, key=lambda row: row.number)
        return f"the reward or a tool failed for {count} responses, {consequence}; for {first.prompt_id}: {first.error}"
