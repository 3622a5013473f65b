"""Where a step's episodes come from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from megatron_easyppo.episodes.rows import EpisodeRow
from megatron_easyppo.runs.checkpoints import Progress


@dataclass(frozen=True)
class Draw:
    """The episodes that a source gives for one step."""

    episodes: list[EpisodeRow]  # whole groups, with any that are left out of training
    prompts_used: int  # how far the data position moves
    metrics: dict[str, float]  # of all that was sampled: the groups that are kept would hide progress
    discarded: list[EpisodeRow] = field(default_factory=list)  # the groups that dynamic sampling replaced


class EpisodeSource(ABC):
    """Provides each step's episodes, on rank 0.

    Each method concerns the step after `progress`, which is all that a checkpoint needs to keep of a source.
    """

    @abstractmethod
    def collect(self, progress: Progress) -> Draw: ...

    def prefetch(self, progress: Progress) -> None:  # noqa: B027 (a source need not work ahead)
        """Start sampling the step's episodes, so that the trainer can do something else meanwhile."""

    def take_early(self, progress: Progress) -> list[EpisodeRow]:
        """Wait for some more of the step's episodes. Returns none once `collect` has all of them."""
        return []
