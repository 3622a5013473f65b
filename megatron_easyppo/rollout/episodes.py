"""Episodes as they were sampled, and their forms as a batch, as metrics and as saved lines."""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from megatron_easyppo.batch import Batch
from megatron_easyppo.tasks.workers import Score


@dataclass(frozen=True)
class Segment:
    """One sequence as the model saw it."""

    tokens: np.ndarray  # [tokens]
    action_mask: np.ndarray  # [tokens] true where the policy chose the token
    rewards: np.ndarray  # [actions]
    logprobs: np.ndarray  # [actions] the sampler's
    weight_versions: np.ndarray  # [actions] the step whose weights chose each


@dataclass(frozen=True)
class Episode:
    prompt_id: str
    group: int
    segments: list[Segment]
    truncated: bool
    text: str  # the turns and the observations between them
    score: Score
    turns: int = 1

    @cached_property
    def reward(self) -> float:
        return float(sum(segment.rewards.sum() for segment in self.segments))

    @property
    def action_count(self) -> int:
        return sum(len(segment.rewards) for segment in self.segments)


def to_batch(episodes: list[Episode]) -> Batch:
    segments = [segment for episode in episodes for segment in episode.segments]

    def joined(field: str, dtype: type) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([getattr(segment, field) for segment in segments], dtype=dtype))

    return Batch(
        tokens=joined("tokens", np.int32),
        action_mask=joined("action_mask", bool),
        segment_lengths=torch.tensor([len(segment.tokens) for segment in segments]),
        segment_episodes=torch.tensor([index for index, episode in enumerate(episodes) for _ in episode.segments]),
        rewards=joined("rewards", np.float32),
        sampler_logprobs=joined("logprobs", np.float32),
        groups=torch.tensor([episode.group for episode in episodes]),
        truncated=torch.tensor([episode.truncated for episode in episodes]),
    )


def training_metrics(episodes: list[Episode]) -> dict[str, float]:
    metrics = {
        "reward/mean": fmean(episode.reward for episode in episodes),
        "reward/errors": sum(episode.score.error is not None for episode in episodes),
        "response/truncated_fraction": fmean(episode.truncated for episode in episodes),
        "response/mean_tokens": fmean(episode.action_count for episode in episodes),
        "response/mean_turns": fmean(episode.turns for episode in episodes),
    }
    if finished := [episode.reward for episode in episodes if not episode.truncated]:
        metrics["reward/finished_mean"] = fmean(finished)
    extras = defaultdict(list)
    for episode in episodes:
        for name, value in episode.score.extras.items():
            extras[name].append(value)
    return metrics | {f"reward/extra/{name}": fmean(values) for name, values in extras.items()}


def evaluation_metrics(name: str, episodes: list[Episode]) -> dict[str, float]:
    metrics = training_metrics(episodes)
    return {
        f"eval/{name}/reward": metrics["reward/mean"],
        f"eval/{name}/errors": metrics["reward/errors"],
        f"eval/{name}/truncated_fraction": metrics["response/truncated_fraction"],
    }


def save_episodes(episodes: list[Episode], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        for episode in episodes:
            (segment,) = episode.segments
            start = segment.action_mask.argmax()
            line = {
                "prompt_id": episode.prompt_id,
                "prompt_tokens": segment.tokens[:start].tolist(),
                "response_tokens": segment.tokens[start:].tolist(),
                "action_mask": segment.action_mask[start:].astype(int).tolist(),
                "logprobs": segment.logprobs.tolist(),
                "reward": episode.reward,
                "truncated": episode.truncated,
                "text": episode.text,
            }
            file.write(json.dumps(line) + "\n")
