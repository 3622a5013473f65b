"""Batches in the run folder: a few responses of every step, all of the latest steps, and on request all of all."""

import json
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from megatron_easyppo.config import Config
from megatron_easyppo.episodes import tree
from megatron_easyppo.episodes.array_pickles import RunLengthEncoded, read_pickle, write_pickle
from megatron_easyppo.episodes.episode import Episode, Segment, scored_only
from megatron_easyppo.errors import UserError, writing
from megatron_easyppo.runs.folder import RunFolder, abridged, step_of, write_lines

RECENT_STEPS = 30
_SHOWN_PART_CHARACTERS = 500  # from each end of a turn or an observation in a sample's tree

Line = dict[str, Any]
_LISTS = ("prompt_tokens", "response_tokens", "action_mask", "logprobs", "rewards", "weight_versions")


class Archive:
    def __init__(self, config: Config, run: RunFolder, tokenizer: PreTrainedTokenizerBase) -> None:
        self._config, self._run, self._tokenizer = config, run, tokenizer
        self._writer = ThreadPoolExecutor(1)
        self._write: Future[None] | None = None

    def keep(self, step: int, episodes: list[Episode], spared: range = range(0)) -> None:
        """The batches of the `spared` steps stay beside the recent ones."""
        self.finish()
        with writing(f"the responses of step {step} in {self._run.path}"):
            write_lines(self._run.samples(step), self._samples(scored_only(episodes)))
            for superseded in (self._run.rollouts(step), self._run.recent_batch(step)):  # a resumed run repeats steps
                superseded.unlink(missing_ok=True)
            if self._config.run.save_rollouts:
                write_lines(self._run.rollouts(step), map(_as_line, episodes))
            elif self._config.guard.action != "ignore":
                # A large batch takes seconds to write, for which the GPUs need not wait.
                self._write = self._writer.submit(self._keep_for_now, step, episodes, spared)

    def finish(self) -> None:
        """Wait for the batch that is being written."""
        if self._write:
            with writing(f"the latest batch in {self._run.path}"):
                self._write.result()

    def close(self) -> None:
        """A job that fails leaves its last batch for a replay."""
        self._writer.shutdown()

    def forget_recent(self) -> None:
        self.close()
        shutil.rmtree(self._run.recent_batch(0).parent, ignore_errors=True)

    def _keep_for_now(self, step: int, episodes: list[Episode], spared: range) -> None:
        """Pickled arrays, as writing millions of numbers as text would take seconds."""
        path = self._run.recent_batch(step)
        path.parent.mkdir(exist_ok=True)
        for other in path.parent.glob("step_*.pickle"):
            if step_of(other) not in [*range(step - RECENT_STEPS + 1, step), *spared]:
                other.unlink()
        draft = path.with_suffix(".partial")
        write_pickle(draft, [_as_line(episode, RunLengthEncoded) for episode in episodes])
        draft.replace(path)

    def _samples(self, episodes: list[Episode]) -> Iterable[Line]:
        """The best and the worst that finished, and one that did not."""
        finished = sorted((episode for episode in episodes if not episode.truncated), key=lambda e: -e.reward)
        truncated = [episode for episode in episodes if episode.truncated]
        for episode in [*finished[:1], *finished[1:][-1:], *truncated[:1]]:
            first = episode.segments[0]
            prompt = str(self._tokenizer.decode(first.tokens[: first.action_mask.argmax()].tolist()))
            texts = {"prompt": abridged(prompt), "text": abridged(episode.text)}
            outcome = {"prompt_id": episode.prompt_id, "reward": episode.reward, "truncated": episode.truncated}
            yield outcome | texts | ({"tree": self._tree(episode)} if episode.turns > 1 else {})

    def _tree(self, episode: Episode) -> list[Line]:
        def decode(tokens: list[int]) -> str:
            return abridged(str(self._tokenizer.decode(tokens)), _SHOWN_PART_CHARACTERS)

        return [vars(branch) for branch in tree.branches(episode.segments, decode)]


def saved_batch(run: RunFolder, step: int) -> Path | None:
    return next((path for path in (run.rollouts(step), run.recent_batch(step)) if path.exists()), None)


def copy_batches(source: RunFolder, destination: RunFolder, steps: Iterable[int]) -> list[int]:
    """Returns the steps that were there to copy."""
    found = {step: path for step in steps if (path := saved_batch(source, step))}
    for step, path in found.items():
        write_lines(destination.rollouts(step), (line for _, line in _read_lines(path)))
    return list(found)


def read_batch(path: Path, samples_per_prompt: int, vocab_size: int) -> list[Episode]:
    episodes: list[Episode] = []
    for number, line in _read_lines(path):
        try:
            episodes.append(_as_episode(line, len(episodes) // samples_per_prompt, vocab_size))
        except (KeyError, TypeError, ValueError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{path}, line {number}, is not a saved response: {reason}") from None
    groups = {(episode.group, episode.prompt_id) for episode in episodes}
    if not episodes or len(groups) * samples_per_prompt != len(episodes):
        raise UserError(f"{path} does not hold rollout.samples_per_prompt ({samples_per_prompt}) lines for each prompt")
    return episodes


def _read_lines(path: Path) -> Iterable[tuple[int, Line]]:
    if path.suffix == ".pickle":
        try:
            lines = list(read_pickle(path))
        except Exception as error:
            raise UserError(f"{path} is not a saved batch: {error}") from None
        yield from enumerate(lines, 1)
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            try:
                yield from [(number, json.loads(text))] if text.strip() else []
            except ValueError as error:
                raise UserError(f"{path}, line {number}, is not JSON: {error}") from None


def _as_line(episode: Episode, pack: Callable[[np.ndarray], object] = np.asarray) -> Line:
    """`pack` is for the lists whose numbers seldom change."""

    def lists(segment: Segment) -> Line:
        start = segment.action_mask.argmax()
        return {
            "prompt_tokens": segment.tokens[:start],
            "response_tokens": segment.tokens[start:],
            "action_mask": pack(segment.action_mask[start:].astype(np.int8)),
            "logprobs": segment.logprobs,
            "rewards": pack(segment.rewards),
            "weight_versions": pack(segment.weight_versions),
            "turn_lengths": segment.turn_lengths,
            "turn_numbers": segment.turn_numbers,
            "is_continuation": segment.is_continuation,
            "parent": segment.parent,
        }

    first, *later = list(map(lists, episode.segments)) or [dict.fromkeys(_LISTS, ())]
    reward = None if episode.is_left_out else episode.reward
    outcome = {"reward": reward, "truncated": episode.truncated, "text": episode.text, "later_segments": later}
    course = {"turns": episode.turns, "calls": episode.calls, "observation_tokens": episode.observation_tokens}
    score = {"extras": episode.extras, "error": episode.error}
    return {"prompt_id": episode.prompt_id} | first | outcome | course | score


def _as_episode(line: Line, group: int, vocab_size: int) -> Episode:
    def segment(index: int, lists: Line) -> Segment:
        tokens = np.concatenate([lists["prompt_tokens"], lists["response_tokens"]]).astype(np.int32)
        mask = np.concatenate([np.zeros(len(lists["prompt_tokens"])), lists["action_mask"]]).astype(bool)
        logprobs, rewards = np.array(lists["logprobs"], float), np.array(lists["rewards"], float)
        if not (len(tokens) == len(mask) and len(logprobs) == len(rewards) == mask.sum() > 0) or mask[0]:
            raise ValueError("the lengths of its lists do not agree")
        if not 0 <= tokens.min() <= tokens.max() < vocab_size:
            raise ValueError(f"it has a token that is not among the model's {vocab_size}")
        # The first release recorded no turns, and all of its later segments came from compactions.
        lengths, numbers = lists.get("turn_lengths", [len(rewards)]), lists.get("turn_numbers", [index])
        place = tuple(lengths), tuple(numbers), lists.get("is_continuation", index > 0), lists.get("parent")
        return Segment(tokens, mask, rewards, logprobs, np.array(lists["weight_versions"], np.int32), *place)

    has_no_turn = line["reward"] is None and not len(line["logprobs"])
    segments = [] if has_no_turn else [segment(*entry) for entry in enumerate([line, *line["later_segments"]])]
    numbers = [line["reward"] or 0, *(own for segment in segments for own in (segment.rewards, segment.logprobs))]
    if not all(np.isfinite(own).all() for own in numbers):
        raise ValueError("a reward or a log-prob is not finite")
    # The first release did not count the observations' tokens, but its masks show those that the model saw.
    seen = sum(np.count_nonzero(~own.action_mask[own.action_mask.argmax() :]) for own in segments)
    episode = Episode(
        prompt_id=line["prompt_id"],
        group=group,
        segments=segments,
        truncated=bool(line["truncated"]),
        text=line["text"],
        turns=line["turns"],
        calls=tuple(line["calls"]),
        observation_tokens=line.get("observation_tokens", int(seen)),
        extras=line["extras"],
        error=line["error"],
        is_left_out=line["reward"] is None,
    )
    _require_a_timeline(episode)
    # `reward` has the last word, so that it can be edited. Null leaves the episode out.
    return episode.with_final_reward((line["reward"] or 0) - episode.reward)


def _require_a_timeline(episode: Episode) -> None:
    """Credit across several trajectories follows from when each turn was taken."""
    segments = episode.segments
    numbers = sorted(number for segment in segments for number in segment.turn_numbers)
    cover_the_actions = all(
        len(own.turn_lengths) == len(own.turn_numbers) and sum(own.turn_lengths) == len(own.rewards) for own in segments
    )
    if episode.trajectory_count > 1 and not (cover_the_actions and numbers == list(range(len(numbers)))):
        raise ValueError("its turn_lengths and turn_numbers do not describe its actions")
