"""One episode: the model's turns, the task's replies to them, and the score."""

import hashlib
from dataclasses import dataclass, field, replace

import numpy as np

from megatron_easyppo.config.schema import TaskConfig
from megatron_easyppo.models.folder import ModelFolder
from megatron_easyppo.rollout.engine import Completion, Request, Sample, Sampler, Sampling, has_stopped
from megatron_easyppo.rollout.episodes import Episode, Segment
from megatron_easyppo.tasks.catalog import takes_turns
from megatron_easyppo.tasks.interface import Observation, Turn
from megatron_easyppo.tasks.prompts import Prompt, Prompts
from megatron_easyppo.tasks.workers import Failure, Score, Workers


@dataclass
class _Transcript:
    """Tokens are only ever appended, never made again from text, so what is trained on is what was sampled."""

    tokens: list[int]
    action_mask: list[bool]
    logprobs: list[float] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    text: str = ""
    truncated: bool = False

    def add_turn(self, completion: Completion, text: str) -> None:
        self._extend(completion.tokens, text, are_actions=True)
        self.logprobs += completion.logprobs
        self.turns.append(Turn(text))

    def add_observation(self, observation: Observation, tokens: list[int], text: str) -> None:
        self._extend(tokens, text, are_actions=False)
        self.turns[-1] = replace(self.turns[-1], observation=observation)

    def segment(self, reward: float, weight_version: int) -> Segment:
        rewards = np.zeros(len(self.logprobs))
        rewards[-1] = reward
        versions = np.full(len(rewards), weight_version)
        return Segment(np.array(self.tokens), np.array(self.action_mask), rewards, np.array(self.logprobs), versions)

    def _extend(self, tokens: list[int], text: str, are_actions: bool) -> None:
        self.tokens = self.tokens + tokens
        self.action_mask += [are_actions] * len(tokens)
        self.text += text


class Player:
    def __init__(self, config: TaskConfig, model: ModelFolder, prompts: Prompts, workers: Workers) -> None:
        self._config, self._model, self._workers = config, model, workers
        self._tasks, self._format = prompts.tasks, prompts.format

    async def play(
        self, sampler: Sampler, prompt: Prompt, group: int, sampling: Sampling, seed: int, weight_version: int
    ) -> Episode:
        """`sampling.max_tokens` is for all turns and observations together."""
        transcript = _Transcript(prompt.tokens, [False] * len(prompt.tokens))
        with sampler.line(group) as sample:
            failure = await self._converse(sample, prompt, transcript, sampling, seed)
        if failure:
            score = self._workers.score_of(failure)
        elif transcript.truncated and self._config.truncated_reward is not None:
            score = Score(self._config.truncated_reward)
        else:
            score = await self._workers.score(prompt.problem, transcript.turns)
        segments = [transcript.segment(score.reward, weight_version)]
        return Episode(prompt.id, group, segments, transcript.truncated, transcript.text, score, len(transcript.turns))

    async def _converse(
        self, sample: Sample, prompt: Prompt, transcript: _Transcript, sampling: Sampling, seed: int
    ) -> Failure | None:
        config, task = self._config, self._tasks.of(prompt.problem.data_source)
        turns, turn_tokens = (config.max_turns, config.max_turn_tokens) if takes_turns(task) else (1, None)
        end = len(prompt.tokens) + sampling.max_tokens
        for turn in range(turns):
            room = end - len(transcript.tokens)
            sampling = replace(sampling, max_tokens=min(room, turn_tokens or room), stop=tuple(task.stop))
            completion = await sample(Request(transcript.tokens, sampling, seed_from(seed, turn) if turn else seed))
            last = completion.tokens[-1]
            shown = completion.tokens[:-1] if last in self._model.stop_tokens else completion.tokens
            transcript.add_turn(completion, self._format.decode(shown))
            transcript.truncated = not has_stopped(completion.tokens, sampling, self._model)
            if turn == turns - 1 or (transcript.truncated and len(transcript.tokens) == end):
                break

            observation = await self._workers.observe(prompt.problem, transcript.turns)
            if not isinstance(observation, Observation):
                return observation
            try:
                tokens = self._format.encode_observation(observation, last, config.max_observation_tokens)
            except Exception as error:  # a chat template can raise anything
                return Failure(f"an observation cannot be shown to the model: {error}")
            if max(tokens, default=0) >= self._model.vocab_size:
                return Failure(f"an observation holds token {max(tokens)}, which the model does not have")
            if len(transcript.tokens) + len(tokens) >= end:
                transcript.truncated = True
                break
            transcript.add_observation(observation, tokens, self._format.decode(tokens))
        return None


def seed_from(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])
