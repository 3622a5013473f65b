"""Credit within an episode that has several contexts, such as an agent's and those of its sub-agents.

A trajectory is a segment together with those that continue it after a compaction. Values are only ever compared within
one trajectory. To a trajectory, whatever the episode does elsewhere between two of its turns is one environment step.
"""

import numpy as np
import torch
from torch import Tensor

from megatron_easyppo.batch import Batch, Timeline


def as_trajectories(batch: Batch, rewards: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """The rewards as each action's own trajectory receives them, [actions], and the trajectories' lengths.

    An estimator can treat these as it would treat whole episodes.
    """
    if not batch.timelines:
        return rewards, batch.held_action_counts
    rewards = rewards.clone()
    lengths: list[int] = []
    for episode, own in batch.by_episode(rewards).items():
        if timeline := batch.timelines.get(episode):
            own[timeline.last_actions] += torch.from_numpy(_paid_elsewhere(own.numpy(), timeline, gamma))
            lengths += np.diff(timeline.last_actions[timeline.ends_trajectory], prepend=-1).tolist()
        else:
            lengths.append(len(own))
    return rewards, torch.tensor(lengths)


def _paid_elsewhere(rewards: np.ndarray, timeline: Timeline, gamma: float) -> np.ndarray:
    """[turns] What the episode is paid between each turn and the next one of the same trajectory.

    After a trajectory's last turn, that is all that is still to come. It stands for the value of the next state, and
    so is discounted once.
    """
    by_turn = np.add.reduceat(rewards, timeline.last_actions + 1 - timeline.turn_lengths)
    # paid_before[n] is the sum of the rewards of the episode's first n turns, in the order of time.
    paid_before = np.append(0, by_turn[timeline.turn_numbers.argsort()].cumsum())
    paid_so_far = paid_before[timeline.turn_numbers + 1]
    until_the_next_turn = paid_before[np.roll(timeline.turn_numbers, -1)] - paid_so_far
    return np.where(timeline.ends_trajectory, gamma * (paid_before[-1] - paid_so_far), until_the_next_turn)
