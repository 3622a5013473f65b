"""Chooses the episodes that the report shows with the critic's values, and saves them through rank 0."""

from collections.abc import Iterator
from typing import Any

import torch

from megatron_easyppo.batch import Batch
from megatron_easyppo.cluster.world import World
from megatron_easyppo.episodes.batches import Rollout
from megatron_easyppo.errors import writing
from megatron_easyppo.losses.advantages import Targets
from megatron_easyppo.runs.folder import RunFolder, write_lines
from megatron_easyppo.runs.inspections import segment_parts
from megatron_easyppo.weights.folder import ModelFolder


def save_inspection(world: World, run: RunFolder, model: ModelFolder, rollout: Rollout, targets: Targets) -> None:
    """Save the values and advantages of the step's contrasting episodes. Every rank calls this."""
    batch, chosen = rollout.batch, contrasting_episodes(rollout.batch)
    speaks_for_its_team = batch.team.is_led_here if batch.team else world.is_leader
    held = set(batch.held_episodes.tolist()) if speaks_for_its_team else set()
    own = [(episode, list(_segments(batch, episode, targets))) for episode in chosen if episode in held]
    by_episode = dict(world.gather_from_few(own))

    def lines() -> Iterator[dict[str, Any]]:
        backend = model.tokenizer.backend_tokenizer  # which is ten times as fast for a few tokens

        def decode(tokens: list[int]) -> str:
            return backend.decode(tokens, skip_special_tokens=False)

        for episode in chosen:
            yield {
                "prompt_id": rollout.prompt_ids[int(batch.groups[episode])],
                "reward": float(batch.episode_rewards[episode]),
                "truncated": bool(batch.truncated[episode]),
                "segments": [segment_parts(decode, *segment) for segment in by_episode[episode]],
            }

    def write() -> None:
        with writing(f"the critic's values in {run.path}"):
            write_lines(run.inspection(rollout.progress.step), lines())

    world.from_leader(write)


def contrasting_episodes(batch: Batch) -> list[int]:
    """The best and the worst response to the prompt whose rewards differ most, preferring responses that finished."""
    rewards, groups = batch.episode_rewards, batch.groups
    for eligible in (~batch.truncated, batch.episode_mask()):
        highest, lowest = (
            rewards.new_zeros(int(groups.max()) + 1).scatter_reduce(
                0, groups[eligible], rewards[eligible], end, include_self=False
            )
            for end in ("amax", "amin")
        )
        if (highest > lowest).any():
            (members,) = torch.where(eligible & (groups == (highest - lowest).argmax()))
            return [int(members[rewards[members].argmax()]), int(members[rewards[members].argmin()])]
    # With one response to each prompt, or equal rewards within every group, the two answer different prompts.
    return list(dict.fromkeys([int(rewards.argmax()), int(rewards.argmin())]))


def _segments(batch: Batch, episode: int, targets: Targets) -> Iterator[tuple]:
    for segment in (batch.segment_episodes == episode).nonzero()[:, 0].tolist():
        span = batch.segment_spans[segment]
        numbers = targets.values[span].numpy(), targets.advantages[span].numpy()
        yield batch.segment_tokens[segment], batch.segment_masks[segment], *numbers
