"""Dynamic sampling keeps the first groups whose rewards differ, and skips no prompt that it could have used."""

import asyncio

import numpy as np
import pytest
from support.ranks import config_from

from megatron_easyppo.episodes.dynamic_sampling import draw_batch
from megatron_easyppo.episodes.episode import Episode, Segment
from megatron_easyppo.episodes.rows import EpisodeRow

REWARDS = {"m": (0, 1), "0": (0, 0), "1": (1, 1)}


def segment_with(reward):
    return Segment(np.arange(2), np.array([False, True]), np.array([reward]), np.zeros(1), np.zeros(1, int))


@pytest.mark.parametrize(
    ("prompts", "kept", "used", "refills"),
    [("mm", "01", 2, 0), ("0mmm", "12", 3, 1), ("m0110m", "05", 6, 2), ("001m01", "03", 6, 2), ("111111", "01", 6, 2)],
)
def test_refills(prompts, kept, used, refills, caplog):
    async def sample(refill):
        return [
            EpisodeRow.of(Episode(str(index), index % 2, [segment_with(reward)], False, ""))
            for index in (2 * refill, 2 * refill + 1)
            for reward in REWARDS[prompts[index]]
        ]

    sizes = {"rollout.prompts_per_step": 2, "rollout.samples_per_prompt": 2, "rollout.max_refills": 2}
    draw = asyncio.run(draw_batch(sample, config_from({"overlay": "dapo"} | sizes).rollout))
    assert [(episode.group, episode.prompt_id) for episode in draw.episodes[::2]] == list(enumerate(kept))
    assert len(draw.episodes) + len(draw.discarded) == 2 * len(prompts)
    assert (draw.prompts_used, draw.metrics["rollout/refills"]) == (used, refills)
    assert draw.metrics["reward/mean"] == pytest.approx(np.mean([REWARDS[prompt] for prompt in prompts]))
    assert ("rollout.max_refills" in caplog.text) == (prompts.count("m") < 2)
