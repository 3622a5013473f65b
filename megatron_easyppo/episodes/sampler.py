"""A batch of prompts as scored episodes. All are played at once, so that tools and rewards overlap with sampling."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from itertools import chain

from megatron_easyppo import event_loop
from megatron_easyppo.config import Config
from megatron_easyppo.config.sections import TaskConfig
from megatron_easyppo.data.prompts import Prompt
from megatron_easyppo.episodes.assignment import Assignment
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.scoring import PlayedEpisode
from megatron_easyppo.episodes.session import seed_from
from megatron_easyppo.episodes.turn_loop import TurnRules
from megatron_easyppo.episodes.workers import EpisodeWorkers
from megatron_easyppo.errors import UserError
from megatron_easyppo.sampling.engine import Engine, Stream
from megatron_easyppo.sampling.requests import SamplingParams
from megatron_easyppo.tasks.catalog import Tasks, is_agent, takes_turns
from megatron_easyppo.tasks.failures import Failure
from megatron_easyppo.tasks.reward_function import conversation_of
from megatron_easyppo.tasks.scores import Score, describe_reward_out_of_range

log = logging.getLogger(__name__)

type Conversation = list[dict[str, str]]
type ScoreConversations = Callable[[list[Conversation]], Awaitable[list[float | str]]]  # a text says why it failed


class EpisodeSampler:
    """It lives on rank 0, and its coroutines run on the lasting event loop there."""

    def __init__(
        self, config: Config, tasks: Tasks, engine: Engine, workers: EpisodeWorkers, reward_model: ScoreConversations
    ) -> None:
        self._config = config
        self._tasks = tasks
        self._engine = engine
        self._workers = workers
        self._reward_model = reward_model

    async def sample(
        self,
        prompts: Iterable[Prompt],
        samples: int,
        params: SamplingParams,
        occasion: str,
        on_finish: Callable[[Episode], None] = lambda _: None,
    ) -> list[Episode]:
        """`samples` consecutive episodes for each prompt. Their seeds follow from the run's and the `occasion`."""
        prompts = list(prompts)
        limits = _BatchLimits(self._config.task, len(prompts) * samples)

        def deliver(episode: Episode | PlayedEpisode) -> None:
            if isinstance(episode, Episode):
                limits.add(episode)
                on_finish(episode)

        async with self._engine.sampling() as open_stream:
            plays = []
            for index, prompt in enumerate(prompts):
                task = self._tasks.of(prompt.problem.data_source)
                streams = [open_stream(index, is_agent(task)) for _ in range(samples)]
                plays.append(
                    self._workers.play(self._assign(index, prompt, streams, params, occasion), streams, deliver)
                )
            episodes = list(chain.from_iterable(await event_loop.gather(*plays)))
        if self._config.task.local_reward_model:  # only now, when a colocated engine has left the GPUs
            episodes = await self._score_by_the_reward_model(episodes, prompts)
            for episode in episodes:
                deliver(episode)
        limits.warn_of_failures()
        return episodes

    def _assign(
        self, index: int, prompt: Prompt, streams: list[Stream], params: SamplingParams, occasion: str
    ) -> Assignment:
        config, name = self._config.task, self._tasks.name_for(prompt.problem.data_source)
        task = self._tasks.by_name[name]
        limits = (config.max_turns, config.max_turn_tokens) if takes_turns(task) else (1, None)
        return Assignment(
            index=index,
            prompt=prompt,
            seeds={sample: seed_from(self._config.run.seed, occasion, index, sample) for sample in range(len(streams))},
            params=params,
            rules=TurnRules(*limits, tuple(task.stop)),
            is_agent=is_agent(task),
            has_a_scorer=self._tasks.has_a_scorer(name),
            is_scored_together=self._tasks.scores_groups(name),
            server=streams[0].server,
        )

    async def _score_by_the_reward_model(self, played: list[PlayedEpisode], prompts: list[Prompt]) -> list[Episode]:
        config, conversations = self._config.task, {}
        for index, each in enumerate(played):
            if each.needs_a_score(config):
                problem = prompts[each.episode.group].problem
                conversations[index] = conversation_of(self._tasks.of(problem.data_source), problem, each.turns)
        results = await self._reward_model(list(conversations.values())) if conversations else []
        scores: dict[int, Score | Failure] = {
            index: Failure(result) if isinstance(result, str) else Score(result)
            for index, result in zip(conversations, results, strict=True)
        }
        return [each.scored(scores.get(index), config) for index, each in enumerate(played)]


class _BatchLimits:
    """It sees a batch's episodes as they finish, so that a broken reward ends the batch at once."""

    def __init__(self, config: TaskConfig, total: int) -> None:
        self._config = config
        self._total = total
        self._failed: list[Episode] = []

    def add(self, episode: Episode) -> None:
        config = self._config
        if episode.error is not None:
            self._failed.append(episode)
            if len(self._failed) > config.max_error_fraction * self._total:
                limit = f"more than task.max_error_fraction ({config.max_error_fraction:g}) allows"
                raise UserError(self._describe_failures(limit))
        elif not config.is_in_range(episode.reward):
            raise UserError(describe_reward_out_of_range(episode.reward, episode.prompt_id, config))

    def warn_of_failures(self) -> None:
        if self._failed:
            is_left_out = self._config.failure_reward is None
            log.warning(
                self._describe_failures("which are left out" if is_left_out else "which get task.failure_reward")
            )

    def _describe_failures(self, consequence: str) -> str:
        count, first = f"{len(self._failed)} of {self._total}", self._failed[0]
        return f"the reward or a tool failed for {count} responses, {consequence}; for {first.prompt_id}: {first.error}"
