"""The validated result of a reward function."""

import math
import numbers
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_easyppo.config.task_section import TaskConfig


@dataclass(frozen=True)
class Score:
    reward: float
    extras: dict[str, float] = field(default_factory=dict)  # the other numbers that a reward function returned

    @classmethod
    def of(cls, result: Any) -> "Score":
        fields = result if isinstance(result, dict) else {"score": result}
        # `item` unwraps numpy's and torch's scalars.
        values = {key: v.item() if getattr(v, "shape", None) == () else v for key, v in fields.items()}
        finite = {str(key): float(v) for key, v in values.items() if isinstance(v, numbers.Real) and math.isfinite(v)}
        if "score" not in finite:
            raise ValueError(
                f"the reward must be a finite number, or a dict with one under 'score', not {result!r:.200}"
            )
        return cls(finite.pop("score"), finite)


def describe_reward_out_of_range(reward: float, prompt_id: str, config: "TaskConfig") -> str:
    return (
        f"a reward of {reward:g}, for {prompt_id}, lies outside task.reward_range {config.reward_range}. That "
        "range sets the critic's scale and what counts as a success: set task.reward_range to the lowest and highest "
        "total reward of an episode"
    )
