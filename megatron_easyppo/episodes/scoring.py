"""An episode's final reward: its score, a fixed reward for a truncation or a failure, or none at all."""

from dataclasses import dataclass, replace

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.conversation import Turn
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.tasks.failures import Failure
from megatron_easyppo.tasks.scores import Score


@dataclass(frozen=True)
class PlayedEpisode:
    """An episode that has ended. It has the rewards of its turns, but not yet its final score."""

    episode: Episode
    turns: list[Turn]
    # What playing it has already decided: that a tool or an agent failed, or the reward that an agent returned.
    outcome: Score | Failure | None

    @property
    def has_failed(self) -> bool:
        return isinstance(self.outcome, Failure)

    def needs_a_score(self, config: TaskConfig) -> bool:
        return self.outcome is None and not self._has_the_truncated_reward(config)

    def scored(self, score: Score | Failure | None, config: TaskConfig) -> Episode:
        """The episode with its final reward. `score` is ignored unless the episode needs one."""
        if self._has_the_truncated_reward(config) and not self.has_failed:
            return self.episode.with_final_reward(config.truncated_reward or 0.0, keep_turn_rewards=False)
        score = self.outcome or score
        if isinstance(score, Failure):
            episode = self.episode.with_final_reward(config.failure_reward or 0.0, keep_turn_rewards=False)
            is_left_out = config.failure_reward is None or not episode.segments
            return replace(episode, error=score.reason, is_left_out=is_left_out)
        assert score
        return replace(self.episode.with_final_reward(score.reward), extras=score.extras)

    def _has_the_truncated_reward(self, config: TaskConfig) -> bool:
        return self.episode.truncated and config.truncated_reward is not None
