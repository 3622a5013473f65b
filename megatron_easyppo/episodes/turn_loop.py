"""One episode: the model's turns, the task's replies to them, the compaction of a full context, and the score."""

import hashlib
import math
from dataclasses import dataclass, replace

from megatron_easyppo.config.sections import TaskConfig
from megatron_easyppo.data.chat import ChatFormat
from megatron_easyppo.data.conversation import Observation, Problem
from megatron_easyppo.data.prompts import Prompt
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.transcript import Transcript
from megatron_easyppo.sampling.engine import Completion, Request, Sample, Sampler, Sampling, has_stopped
from megatron_easyppo.tasks.catalog import takes_turns
from megatron_easyppo.tasks.interface import Task
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.tasks.workers import Failure, Score, Workers
from megatron_easyppo.weights.folder import ModelFolder


class Player:
    def __init__(self, config: TaskConfig, model: ModelFolder, prompts: Prompts, workers: Workers) -> None:
        self._config, self._model, self._workers = config, model, workers
        self._tasks, self._format = prompts.tasks, prompts.format

    async def play(self, sampler: Sampler, prompt: Prompt, group: int, sampling: Sampling, seed: int) -> Episode:
        """`sampling.max_tokens` is for all turns, observations and summaries together."""
        transcript, task = Transcript(prompt.tokens), self._tasks.of(prompt.problem.data_source)
        with sampler.line(group) as sample:
            conversation = _Conversation(self._config, self._model, self._format, transcript, sample, sampling, seed)
            failure = await conversation.hold(task, prompt.problem, self._workers)
        if failure:
            score = self._workers.score_of(failure)
        elif transcript.truncated and self._config.truncated_reward is not None:
            transcript.forfeit_rewards()
            score = Score(self._config.truncated_reward)
        else:
            score = await self._workers.score(prompt.problem, transcript.turns)
        if score.error:
            transcript.forfeit_rewards()
        transcript.add_reward(score.reward)
        turns = transcript.turns
        calls = tuple(_call_in(turn.text, task) for turn in turns if turn.observation)
        return Episode(
            prompt_id=prompt.id,
            group=group,
            segments=transcript.segments(),
            truncated=transcript.truncated,
            text=transcript.text,
            score=score,
            turns=len(turns),
            calls=calls,
            observation_tokens=transcript.observation_tokens,
        )


class _CannotBeShown(Exception):
    pass


@dataclass(frozen=True)
class _Conversation:
    config: TaskConfig
    model: ModelFolder
    format: ChatFormat
    transcript: Transcript
    sample: Sample
    sampling: Sampling
    seed: int

    async def hold(self, task: Task, problem: Problem, workers: Workers) -> Failure | None:
        config, transcript = self.config, self.transcript
        turns, turn_tokens = (config.max_turns, config.max_turn_tokens) if takes_turns(task) else (1, None)
        for turn in range(turns):
            seed = seed_from(self.seed, turn) if turn else self.seed
            completion, has_ended = await self._ask(turn_tokens, tuple(task.stop), seed)
            transcript.add_turn(completion, self._text_of(completion))
            transcript.truncated = not has_ended
            if turn == turns - 1 or (transcript.truncated and not self._room):
                break

            observation = await workers.observe(problem, transcript.turns)
            if not isinstance(observation, Observation):
                return observation
            transcript.add_reward(observation.reward)
            try:
                if not await self._show(observation):
                    transcript.truncated = True
                    break
            except _CannotBeShown as error:
                return Failure(str(error))
        return None

    @property
    def _window(self) -> float:
        return self.config.max_context_tokens or math.inf

    @property
    def _budget(self) -> int:
        return self.sampling.max_tokens - self.transcript.spent

    @property
    def _room(self) -> int:
        return int(min(self._budget, self._window - len(self.transcript.context)))

    async def _ask(self, limit: int | None, stop: tuple[str, ...], seed: int) -> tuple[Completion, bool]:
        sampling = replace(self.sampling, max_tokens=min(self._room, limit or self._room), stop=stop)
        completion = await self.sample(Request(self.transcript.context, sampling, seed))
        return completion, has_stopped(completion.tokens, sampling, self.model)

    def _text_of(self, completion: Completion) -> str:
        return self.format.decode_turn(completion.tokens, self.model.stop_tokens)

    def _without_stop_token(self, tokens: list[int]) -> list[int]:
        return tokens[:-1] if tokens[-1] in self.model.stop_tokens else tokens

    def _encode(self, observation: Observation, last_token: int, request: str = "") -> list[int]:
        try:
            tokens = self.format.encode_observation(
                observation, last_token, self.config.max_observation_tokens, request
            )
        except Exception as error:  # a chat template can raise anything
            raise _CannotBeShown(f"an observation cannot be shown to the model: {error}") from None
        if max(tokens, default=0) >= self.model.vocab_size:
            raise _CannotBeShown(f"an observation holds token {max(tokens)}, which the model does not have")
        return tokens

    async def _show(self, observation: Observation) -> bool:
        """Whether it could be shown, with room left for a reply."""
        config, transcript = self.config, self.transcript
        tokens, needed = self._encode(observation, transcript.context[-1]), config.max_turn_tokens or 0
        if len(tokens) >= self._budget:
            transcript.leave_out_observation(tokens)
            return False
        summarises = config.max_context_tokens and config.compaction == "summary"
        if summarises:  # after the next turn, its observation, the request and a summary must still fit
            request = self._encode(replace(observation, text=""), -1, config.summary_request)
            needed += config.max_observation_tokens + len(request) + needed
        needed = min(needed, self._budget - len(tokens))
        is_full = len(transcript.context) + len(tokens) + needed > self._window
        if is_full and summarises:
            return await self._go_on_from_a_summary(observation)
        if len(transcript.prompt) + len(transcript.exchanges[-1]) + len(tokens) >= self._window:
            return False
        transcript.add_observation(observation, tokens, self.format.decode(tokens))
        return not is_full or self._go_on_from(self._latest_exchanges(self._window - len(transcript.prompt) - needed))

    def _latest_exchanges(self, room: float) -> list[int]:
        """Half of the room is left free, or every further turn would begin a segment."""
        kept, *earlier = reversed(self.transcript.exchanges)
        for exchange in earlier:
            if len(exchange) + len(kept) > room / 2:
                break
            kept = exchange + kept
        return kept

    async def _go_on_from_a_summary(self, observation: Observation) -> bool:
        """The summary takes the place of the model's turns, and the last observation follows it again."""
        config, transcript = self.config, self.transcript
        tokens = self._encode(observation, transcript.context[-1], config.summary_request)
        if len(tokens) >= self._room:
            transcript.leave_out_observation(tokens)
            return False
        transcript.add_observation(observation, tokens, self.format.decode(tokens))
        summary, _ = await self._ask(config.max_turn_tokens, (), seed_from(self.seed, len(transcript.turns), "summary"))
        transcript.add_actions(summary, self._text_of(summary))
        own = summary.tokens if observation.role else self._without_stop_token(summary.tokens)
        return self._go_on_from(own + self._encode(observation, summary.tokens[-1]))

    def _go_on_from(self, kept: list[int]) -> bool:
        fits = self._budget > 0 and len(self.transcript.prompt) + len(kept) < self._window
        if fits:
            self.transcript.begin_segment(kept)
        return fits


def _call_in(text: str, task: Task) -> str:
    """Without the reasoning before it, if the task's stop strings are closing tags."""
    openings = [text.rfind(stop.replace("</", "<", 1)) for stop in task.stop if stop.startswith("</") and stop in text]
    return " ".join(text[max([0, *openings]) :].split())


def seed_from(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])
