"""Which team of ranks trains on each episode. The head decides that from the episodes' rows."""

from itertools import pairwise

import numpy as np
import torch

from megatron_easyppo.batch import split_into_mini_batches
from megatron_easyppo.config import Config
from megatron_easyppo.episodes.rows import EpisodeRow
from megatron_easyppo.trainer.balancing import bundle

_UNDEALT = -1


class Dealer:
    """Assigns each episode to a team of ranks.

    An episode stays with its team for the whole step, so the teams must be balanced in every mini-batch at once.
    """

    def __init__(self, config: Config, teams: int, pair_cost: float, shares_prompts: bool = True) -> None:
        """`pair_cost` is the cost of attending from one token to another, as a multiple of one token's other costs.

        `shares_prompts` says whether the actor or the critic computes a prompt once for several of its responses.
        """
        self._config = config
        self._teams = teams
        self._pair_cost = pair_cost
        self._shares_prompts = shares_prompts
        self._dealt_early: dict[int, int] = {}  # the team, by episode number
        self._early_loads = np.zeros((teams, 1 + sum(update.mini_batches for update in config.updates.values())))

    def deal_early(self, rows: list[EpisodeRow]) -> np.ndarray:
        """[episodes] The team of each, before their batch is complete.

        The mini-batches are guessed, as if no episode were to be dropped.
        """
        numbers, groups = np.array([(row.number, row.group) for row in rows]).T
        passes = [np.ones(len(rows), bool)]
        for name, update in self._config.updates.items():
            places = groups if name == "critic" and self._config.critic.keep_groups_whole else numbers
            passes += [places % update.mini_batches == index for index in range(update.mini_batches)]
        teams = self._balance(rows, passes, np.full(len(rows), _UNDEALT), self._early_loads)
        self._dealt_early |= zip(numbers.tolist(), teams.tolist(), strict=True)
        return teams

    def deal(self, rows: list[EpisodeRow]) -> np.ndarray:
        """[episodes] The team of each in a complete batch.

        An episode that was dealt early keeps its team, which holds the results of its forward passes.
        """
        groups, truncated = torch.tensor([row.group for row in rows]), torch.tensor([row.truncated for row in rows])
        passes = [np.ones(len(rows), bool)]
        for name, update in self._config.updates.items():
            selected = ~truncated if update.filter_truncated else torch.ones_like(truncated)
            keep_whole = name == "critic" and self._config.critic.keep_groups_whole
            passes += [
                own.numpy() for own in split_into_mini_batches(groups, selected, update.mini_batches, keep_whole)
            ]
        teams = np.array([self._dealt_early.get(row.number, _UNDEALT) for row in rows])
        self._dealt_early.clear()
        self._early_loads[:] = 0
        return self._balance(rows, passes, teams, np.zeros((self._teams, len(passes))))

    def _balance(
        self, rows: list[EpisodeRow], passes: list[np.ndarray], teams: np.ndarray, loads: np.ndarray
    ) -> np.ndarray:
        """Fill in `teams`: the costliest episodes first, each to the team with the least work in that episode's passes.

        `passes` has a mask of episodes for each pass. `loads` is [teams, passes], and is updated in place.
        """
        costs = [sum(n + self._pair_cost * n**2 / 2 for n in row.segment_lengths) for row in rows]
        work = np.transpose(passes) * np.array(costs)[:, None]  # [episodes, passes]
        np.add.at(loads, teams[teams != _UNDEALT], work[teams != _UNDEALT])
        undealt = np.flatnonzero(teams == _UNDEALT)
        bundles = [undealt[own] for own in self._bundles([rows[index] for index in undealt])]
        for own in sorted(bundles, key=lambda own: -sum(costs[index] for index in own)):
            added = work[own].sum(0)
            teams[own] = team = (loads @ added).argmin()
            loads[team] += added
        return teams

    def _bundles(self, rows: list[EpisodeRow]) -> list[list[int]]:
        """Runs of neighbouring episodes that should go to one team, so that their prompt is computed only once."""
        lengths, shared = [sum(row.segment_lengths) for row in rows], [0] * len(rows)
        if self._shares_prompts:
            shared[1:] = [row.prompt_tokens * (row.group == before.group) for before, row in pairwise(rows)]
        # Teams cannot be balanced with bundles that are a large part of a team's work.
        return bundle(lengths, shared, min(self._config.model.micro_batch_tokens, sum(lengths) / self._teams / 4))
