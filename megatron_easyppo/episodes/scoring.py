"""An episode's final reward: its score, a fixed reward for a truncation or a failure, or none at all."""

from dataclasses import dataclass, replace

import numpy as np

from megatron_easyppo.config.sections import TaskConfig
from megatron_easyppo.data.conversation import Turn
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.tasks.failures import Failure
from megatron_easyppo.tasks.scores import Score


@dataclass(frozen=True)
class PlayedEpisode:
    """It has the rewards of its turns, but no score yet."""

    episode: Episode
    turns: list[Turn]
    tool_failure: Failure | None

    def needs_a_score(self, config: TaskConfig) -> bool:
        return not self.tool_failure and not self._has_the_truncated_reward(config)

    def scored(self, score: Score | Failure | None, config: TaskConfig) -> Episode:
        """`score` is ignored unless the episode needs one."""
        if self.tool_failure:
            return self._failed(self.tool_failure, config)
        if self._has_the_truncated_reward(config):
            return self._paid(config.truncated_reward or 0.0, keep_turn_rewards=False)
        if isinstance(score, Failure):
            return self._failed(score, config)
        assert score
        return replace(self._paid(score.reward, keep_turn_rewards=True), extras=score.extras)

    def _has_the_truncated_reward(self, config: TaskConfig) -> bool:
        return self.episode.truncated and config.truncated_reward is not None

    def _failed(self, failure: Failure, config: TaskConfig) -> Episode:
        episode = self._paid(config.failure_reward or 0.0, keep_turn_rewards=False)
        return replace(episode, error=failure.reason, is_left_out=config.failure_reward is None)

    def _paid(self, reward: float, keep_turn_rewards: bool) -> Episode:
        """The reward goes to the last action."""
        start_from = np.copy if keep_turn_rewards else np.zeros_like
        segments = [replace(segment, rewards=start_from(segment.rewards)) for segment in self.episode.segments]
        segments[-1].rewards[-1] += reward
        return replace(self.episode, segments=segments)
