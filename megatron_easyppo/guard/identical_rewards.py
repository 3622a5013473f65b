"""A run in which every response has earned the same reward learns nothing, however long it goes on."""

import logging

from megatron_easyppo.config import Config
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.folder import RunFolder, read_lines

log = logging.getLogger(__name__)

# The warning comes with whichever of these is reached first.
_RESPONSES_BEFORE_WARNING, _STEPS_BEFORE_WARNING = 100, 3
_SHOWN_CHARACTERS = 300


class IdenticalRewards:
    def __init__(self, config: Config, run: RunFolder) -> None:
        self._config, self._run = config, run
        self._has_warned = False

    def review(self, rows: list[dict[str, float]]) -> UserError | None:
        """Return the reason to stop, if there is one. `rows` are the metrics since the run's start, over all jobs."""
        steps = [row for row in rows if "reward/mean" in row]
        reward = steps[0].get("reward/min") if steps else None  # a step in which every response failed has no reward
        if reward is None or not all(row.get("reward/min") == reward == row.get("reward/max") for row in steps):
            return None
        batches = sum(1 + int(row.get("rollout/refills", 0)) for row in steps)
        count, limit = batches * self._config.responses_per_step, self._config.task.max_identical_rewards
        finding = f"every reward has been the same: all {count:,} responses of this run have earned {reward:g}"
        if limit is not None and count >= limit:
            return UserError(
                f"{finding}, so there is nothing to learn from. {self._examples(steps)}\n"
                f"{self._advice(reward)} To train on regardless, set task.max_identical_rewards=null"
            )
        if not self._has_warned and (count >= _RESPONSES_BEFORE_WARNING or len(steps) >= _STEPS_BEFORE_WARNING):
            self._has_warned = True
            log.warning("%s. %s\n%s", finding, self._examples(steps), self._advice(reward))
        return None

    def _examples(self, steps: list[dict[str, float]]) -> str:
        samples = [sample for row in steps[-3:] for sample in read_lines(self._run.samples(int(row["step"])))][-3:]
        endings = (f"\n  {sample['prompt_id']}: {sample['text'][-_SHOWN_CHARACTERS:]!r}" for sample in samples)
        return f"The latest responses end in:{''.join(endings)}"

    def _advice(self, reward: float) -> str:
        if reward >= self._config.task.reward_range[1]:
            return "The task may be too easy, or the reward may accept any response."
        own = "; its solution_str is the response alone, without the prompt" if self._config.task.reward else ""
        return f"The task may be too hard, or the reward may expect another form of response{own}."
