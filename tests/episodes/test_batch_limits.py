"""A batch that exceeds a limit ends with one error, whichever of its workers reports that error first."""

from dataclasses import replace

import pytest

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.rows import EpisodeRow
from megatron_easyppo.episodes.sampler import _BatchLimits
from megatron_easyppo.errors import UserError

CONFIG = TaskConfig(max_error_fraction=0.5, reward_range=[0, 1])


def scored(number, reward):
    episode = Episode(f"train:{1 + number // 4}", number // 4, [], truncated=False, text="")
    return replace(EpisodeRow.of(episode, number), reward=reward)


def failed(number):
    return replace(scored(number, 0), error="ZeroDivisionError", is_left_out=True)


def error_of(call, *arguments):
    with pytest.raises(UserError) as raised:
        call(*arguments)
    return str(raised.value)


@pytest.mark.parametrize("order", [range(8), range(7, -1, -1), [4, 0, 5, 1, 6, 2, 7, 3]])
def test_too_many_failures_give_the_same_error_in_any_order_of_arrival(order):
    limits = _BatchLimits(CONFIG, 8)
    for number in order[:4]:
        limits.add(failed(number))
    errors = {error_of(limits.add, failed(number)) for number in order[4:]}
    assert errors == {
        "the reward or a tool failed for 5 of 8 responses, more than task.max_error_fraction (0.5) allows; "
        "for train:1: ZeroDivisionError"
    }


def test_the_first_error_is_repeated_until_the_batch_ends():
    limits = _BatchLimits(CONFIG, 8)
    first = error_of(limits.add, scored(0, reward=2))
    assert "task.reward_range" in first
    for later in (scored(1, reward=3), scored(2, reward=1), failed(3)):
        assert error_of(limits.add, later) == first
    assert error_of(limits.finish) == first  # in case the worker that was told has died
