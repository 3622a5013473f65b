"""The ranks that hold the same share of a batch."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_easyppo.config import Config


@dataclass(frozen=True)
class Team:
    """The fewest ranks that make up whole data-parallel replicas of every model. With one layout, that is one replica.

    Every rank of the job calls `total` and `largest` together.
    """

    index: int
    count: int  # the number of teams in the job
    ranks: list[int]
    members: Any  # a gloo group of `ranks`
    everyone: Any  # a group of all ranks, for tensors on `device`
    device: torch.device

    @property
    def is_led_here(self) -> bool:
        """Whether this is the team's first rank, which does the work that the team needs done only once."""
        return dist.get_rank() == self.ranks[0]

    def total(self, own: Tensor) -> Tensor:
        """Return the sum of all teams' tensors, in host memory."""
        summand = own.to(self.device, copy=True) if self.is_led_here else torch.zeros_like(own, device=self.device)
        dist.all_reduce(summand, group=self.everyone)
        return summand.cpu()

    def largest(self, own: int) -> int:
        number = torch.tensor(own, device=self.device)
        dist.all_reduce(number, dist.ReduceOp.MAX, group=self.everyone)
        return int(number)


def teams_of(config: Config, ranks: int) -> list[list[int]]:
    """Return the ranks of each team, for a job with `ranks` trainer ranks."""
    lowest = torch.arange(ranks)  # the lowest rank that each one is known to share a team with
    while True:
        before = lowest.clone()
        for layout in config.layouts.values():
            by_replica = lowest.view(layout.pipeline, -1, layout.context * layout.tensor)
            by_replica[:] = by_replica.amin((0, 2), keepdim=True)
        if torch.equal(lowest, before):
            return [(lowest == first).nonzero()[:, 0].tolist() for first in lowest.unique()]


def join_team(config: Config, everyone: Any, device: torch.device) -> Team | None:
    """Return this rank's team, or None if a single team holds the whole batch. Every rank must call this."""
    teams = teams_of(config, dist.get_world_size())
    if len(teams) == 1:
        return None
    index = next(index for index, ranks in enumerate(teams) if dist.get_rank() in ranks)
    timeout = timedelta(seconds=config.run.hang_timeout_seconds)
    members, _ = dist.new_subgroups_by_enumeration(teams, timeout, "gloo")
    return Team(index, len(teams), teams[index], members, everyone, device)
