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
    count: int  # of the job's teams
    ranks: list[int]
    members: Any  # a gloo group of `ranks`
    everyone: Any  # a group of all ranks, for tensors on `device`
    device: torch.device

    @property
    def is_led_here(self) -> bool:
        """Whether this is the rank that does what the team has to do only once."""
        return dist.get_rank() == self.ranks[0]

    def total(self, own: Tensor) -> Tensor:
        """The sum of all teams' tensors, on the host."""
        summand = own.to(self.device, copy=True) if self.is_led_here else torch.zeros_like(own, device=self.device)
        dist.all_reduce(summand, group=self.everyone)
        return summand.cpu()

    def largest(self, own: int) -> int:
        number = torch.tensor(own, device=self.device)
        dist.all_reduce(number, dist.ReduceOp.MAX, group=self.everyone)
        return int(number)


def teams_of(config: Config, ranks: int) -> list[list[int]]:
    """Each team's ranks."""
    lowest = torch.arange(ranks)  # the lowest rank that each one is known to share a team with
    while True:
        before = lowest.clone()
        for layout in config.layouts.values():
            by_replica = lowest.view(layout.pipeline, -1, layout.context * layout.tensor)
            by_replica[:] = by_replica.amin((0, 2), keepdim=True)
        if torch.equal(lowest, before):
            return [(lowest == first).nonzero()[:, 0].tolist() for first in lowest.unique()]


def join_team(config: Config, everyone: Any, device: torch.device) -> Team | None:
    """Every rank calls this. None if the job has a single team, whose share of a batch is all of it."""
    teams = teams_of(config, dist.get_world_size())
    if len(teams) == 1:
        return None
    index = next(index for index, ranks in enumerate(teams) if dist.get_rank() in ranks)
    timeout = timedelta(seconds=config.run.hang_timeout_seconds)
    members, _ = dist.new_subgroups_by_enumeration(teams, timeout, "gloo")
    return Team(index, len(teams), teams[index], members, everyone, device)
