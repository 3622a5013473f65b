"""Rank 0's side of a rollout: all of a batch's episodes at once, so that tools and rewards overlap with sampling."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, product

from megatron_easyppo.config import Config
from megatron_easyppo.data.prompts import Prompt
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.transcript import Transcript
from megatron_easyppo.episodes.turn_loop import Player, seed_from
from megatron_easyppo.errors import UserError
from megatron_easyppo.sampling.engine import Check, Engine, Request, Sampler, Sampling
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.tasks.workers import Score, Workers, describe_reward_out_of_range
from megatron_easyppo.weights.folder import ModelFolder

log = logging.getLogger(__name__)

_PROBE_LINES, _PROBE_TOKENS = 4, 32  # for each group, and at most in a sample

OnFinish = Callable[[Episode], None] | None


class Driver:
    def __init__(self, config: Config, model: ModelFolder, prompts: Prompts, workers: Workers, engine: Engine) -> None:
        self._config, self._prompts, self.engine = config, prompts, engine
        self._player = Player(config.task, model, prompts, workers)

    def training_episodes(
        self, step: int, position: int, check: Check, on_finish: OnFinish, refill: int
    ) -> list[Episode]:
        rollout, occasion = self._config.rollout, f"train/{step}/{refill}" if refill else f"train/{step}"
        prompts = self._prompts.training_slice(position + refill * rollout.prompts_per_step, rollout.prompts_per_step)
        sampling = Sampling(rollout.max_response_tokens, rollout.temperature)
        return self._episodes(prompts, rollout.samples_per_prompt, sampling, occasion, check, on_finish)

    def evaluation_episodes(
        self, step: int, check: Check, most_prompts: int | None = None
    ) -> Iterator[tuple[str, list[Episode]]]:
        """File by file."""
        options = self._config.eval
        sampling = Sampling(self._config.rollout.max_response_tokens, options.temperature, options.top_p)
        for name, file in self._prompts.eval.items():
            prompts, occasion = islice(file, most_prompts), f"eval/{name}/{step}"
            yield name, self._episodes(prompts, options.samples_per_prompt, sampling, occasion, check, None)

    def probe(self, step: int, position: int, groups: int, check: Check) -> list[Episode]:
        """The beginnings of a few responses, with no tool and no reward."""
        rollout, (prompt,) = self._config.rollout, self._prompts.training_slice(position, 1)
        length = min(_PROBE_TOKENS, rollout.max_response_tokens, self._config.task.max_turn_tokens or _PROBE_TOKENS)
        episodes: list[Episode] = []

        async def begin(sampler: Sampler, group: int, line: int) -> None:
            spent = 0
            with sampler.line(group) as sample:
                while spent < _PROBE_TOKENS // 4:  # so that one token's rounding cannot decide a group's mean
                    transcript, seed = Transcript(prompt.tokens), seed_from("probe", step, group, line, spent)
                    request = Request(prompt.tokens, Sampling(length, rollout.temperature), seed)
                    transcript.add_turn(await sample(request), "")
                    episodes.append(Episode(prompt.id, group, transcript.segments(), True, "", Score(0)))
                    spent += transcript.spent

        async def begin_all(sampler: Sampler) -> None:
            await asyncio.gather(*(begin(sampler, *place) for place in product(range(groups), range(_PROBE_LINES))))

        self.engine.run(begin_all, check)
        return sorted(episodes, key=lambda episode: episode.group)

    def _episodes(
        self,
        prompts: Iterable[Prompt],
        samples: int,
        sampling: Sampling,
        occasion: str,
        check: Check,
        on_finish: OnFinish,
    ) -> list[Episode]:
        starts = [(group, prompt, sample) for group, prompt in enumerate(prompts) for sample in range(samples)]
        failed: list[Episode] = []

        async def play(sampler: Sampler, group: int, prompt: Prompt, sample: int) -> Episode:
            seed = seed_from(self._config.run.seed, occasion, group, sample)
            episode = await self._player.play(sampler, prompt, group, sampling, seed)
            if episode.score.error:
                failed.append(episode)
                if len(failed) > self._config.task.max_error_fraction * len(starts):
                    limit = f"more than task.max_error_fraction ({self._config.task.max_error_fraction:g}) allows"
                    raise UserError(_describe_failures(failed, len(starts), limit))
            if not self._config.task.is_in_range(episode.reward):
                raise UserError(describe_reward_out_of_range(episode.reward, prompt.id, self._config.task))
            if on_finish:
                on_finish(episode)
            return episode

        async def play_all(sampler: Sampler) -> list[Episode]:
            return await asyncio.gather(*(play(sampler, *start) for start in starts))

        episodes = self.engine.run(play_all, check)
        if failed:
            log.warning(_describe_failures(failed, len(starts), "which get the lowest reward"))
        return episodes


def _describe_failures(failed: list[Episode], total: int, consequence: str) -> str:
    example = f"for {failed[0].prompt_id}: {failed[0].score.error}"
    return f"the reward or a tool failed for {len(failed)} of {total} responses, {consequence}; {example}"
