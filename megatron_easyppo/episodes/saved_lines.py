"""Episodes in files: as lines of JSON for people, and as pickled arrays, which are much faster, for the guard."""

import base64
import io
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from megatron_easyppo.episodes.array_pickles import RunLengthEncoded, pickled, read_pickles
from megatron_easyppo.episodes.episode import Episode, Segment
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.folder import json_line, write_lines

if TYPE_CHECKING:  # an episode's node needs no torch
    from megatron_easyppo.weights.architecture import Architecture

Line = dict[str, Any]
_LISTS = ("prompt_tokens", "response_tokens", "action_mask", "logprobs", "rewards", "weight_versions")


def encode(episode: Episode, path: Path) -> bytes:
    """The episode's bytes in the format of `path`. A saved batch is the bytes of its episodes, end to end."""
    if path.suffix == ".pickle":
        return pickled([_as_line(episode, RunLengthEncoded)])
    return json_line(_as_line(episode)).encode()


def copy_as_json(source: Path, destination: Path) -> None:
    write_lines(destination, (line for _, line in _read_lines(source)))


def read_batch(
    path: Path, samples_per_prompt: int, vocab_size: int, mixture: "Architecture | None" = None
) -> list[Episode]:
    """Read and validate a saved batch.

    The sampler's choices of experts are read only if given the `mixture` of experts that will replay them.
    """
    episodes: list[Episode] = []
    for number, line in _read_lines(path):
        try:
            episodes.append(_as_episode(line, len(episodes) // samples_per_prompt, vocab_size, mixture))
        except (KeyError, TypeError, ValueError, MemoryError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{path}, line {number}, is not a saved response: {reason}") from None
    groups = {(episode.group, episode.prompt_id) for episode in episodes}
    if not episodes or len(groups) * samples_per_prompt != len(episodes):
        raise UserError(f"{path} does not hold rollout.samples_per_prompt ({samples_per_prompt}) lines for each prompt")
    return episodes


def _read_lines(path: Path) -> Iterable[tuple[int, Line]]:
    if path.suffix == ".pickle":
        try:
            yield from enumerate((line for lines in read_pickles(path) for line in lines), 1)
        except Exception as error:
            raise UserError(f"{path} is not a saved batch: {error}") from None
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            try:
                yield from [(number, json.loads(text))] if text.strip() else []
            except ValueError as error:
                raise UserError(f"{path}, line {number}, is not JSON: {error}") from None


def _as_line(episode: Episode, pack: Callable[[np.ndarray], object] = np.asarray) -> Line:
    """The episode as a record to save. `pack` is applied to the arrays whose numbers seldom change."""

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
        } | ({} if segment.experts is None else {"routed_experts": _as_base64(segment.experts)})

    first, *later = list(map(lists, episode.segments)) or [dict.fromkeys(_LISTS, ())]
    reward = None if episode.is_left_out else episode.reward
    outcome = {"reward": reward, "truncated": episode.truncated, "text": episode.text, "later_segments": later}
    course = {"turns": episode.turns, "calls": episode.calls, "observation_tokens": episode.observation_tokens}
    score = {"extras": episode.extras, "error": episode.error}
    return {"prompt_id": episode.prompt_id} | first | outcome | course | score


def _as_episode(line: Line, group: int, vocab_size: int, mixture: "Architecture | None") -> Episode:
    def segment(index: int, lists: Line) -> Segment:
        tokens = np.concatenate([lists["prompt_tokens"], lists["response_tokens"]]).astype(np.int32)
        mask = np.concatenate([np.zeros(len(lists["prompt_tokens"])), lists["action_mask"]]).astype(bool)
        logprobs, rewards = np.array(lists["logprobs"], float), np.array(lists["rewards"], float)
        if not (len(tokens) == len(mask) and len(logprobs) == len(rewards) == mask.sum() > 0) or mask[0]:
            raise ValueError(
                "the lengths of its lists do not agree: it needs a prompt, an action_mask entry for each response "
                "token, and a log-prob and a reward for each of its one or more actions"
            )
        if not 0 <= tokens.min() <= tokens.max() < vocab_size:
            raise ValueError(f"it has a token that is not among the model's {vocab_size} tokens")
        # The first release recorded no turns, and all of its later segments came from compactions.
        lengths, numbers = lists.get("turn_lengths", [len(rewards)]), lists.get("turn_numbers", [index])
        place = tuple(lengths), tuple(numbers), lists.get("is_continuation", index > 0), lists.get("parent")
        versions, experts = np.array(lists["weight_versions"], np.int32), None
        if mixture and lists.get("routed_experts"):
            experts = _as_experts(lists["routed_experts"], int(np.flatnonzero(mask)[-1]), mixture)
        return Segment(tokens, mask, rewards, logprobs, versions, *place, experts)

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


def _as_base64(array: np.ndarray) -> str:
    np.save(file := io.BytesIO(), array)
    return base64.b64encode(file.getbuffer()).decode()


def _as_experts(text: str, tokens: int, mixture: "Architecture") -> np.ndarray:
    experts = np.lib.format.read_array(io.BytesIO(base64.b64decode(text)))
    shape, count = (tokens, len(mixture.layers), mixture.hf.num_experts_per_tok), mixture.expert_count
    if experts.shape != shape or experts.dtype.kind not in "iu" or not 0 <= experts.min() <= experts.max() < count:
        raise ValueError(
            f"its routed_experts are not {shape} numbers below {count}, as its tokens and this model call for. "
            "Delete that key from a line whose tokens you have edited, or set actor.routing_replay=false"
        )
    return experts


def _require_a_timeline(episode: Episode) -> None:
    """An episode of several trajectories must say when each turn was taken, since its credit depends on that."""
    segments = episode.segments
    numbers = sorted(number for segment in segments for number in segment.turn_numbers)
    cover_the_actions = all(
        len(own.turn_lengths) == len(own.turn_numbers) and sum(own.turn_lengths) == len(own.rewards) for own in segments
    )
    if episode.trajectory_count > 1 and not (cover_the_actions and numbers == list(range(len(numbers)))):
        raise ValueError(
            "its turn_lengths must add up to its actions, and its turn_numbers must count its turns from 0"
        )
