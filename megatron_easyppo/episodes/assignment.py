"""What rank 0 tells an episode worker: once as it starts, and then for each group."""

from dataclasses import dataclass

from megatron_easyppo.config.sections import TaskConfig
from megatron_easyppo.data.prompts import Prompt
from megatron_easyppo.episodes.session import PolicyFormat
from megatron_easyppo.episodes.turn_loop import TurnRules
from megatron_easyppo.sampling.requests import SamplingParams
from megatron_easyppo.sampling.vllm.server import Server


@dataclass(frozen=True)
class WorkerSettings:
    task: TaskConfig
    policy: PolicyFormat
    servers: int
    has_weight_versions: bool  # false if the servers have read their weights from disk


@dataclass(frozen=True)
class Assignment:
    index: int  # of the group in its batch
    prompt: Prompt
    seeds: dict[int, int]  # of the episodes to play, by their places in the group
    params: SamplingParams
    rules: TurnRules
    is_agent: bool  # its task has a `run` of its own
    has_a_scorer: bool  # false for an agent whose only rewards are those of its `run`
    is_scored_together: bool
    server: Server | None  # None if rank 0 itself samples
