"""What the head tells a node and its episode workers: once as they start, and then for each group."""

from dataclasses import dataclass

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.prompts import Prompt
from megatron_easyppo.episodes.session import PolicyFormat
from megatron_easyppo.episodes.turn_loop import TurnRules
from megatron_easyppo.sampling.requests import SamplingParams
from megatron_easyppo.sampling.vllm.server import Server


@dataclass(frozen=True)
class WorkerSettings:
    """What a node and its episode workers are given once, as they start."""

    task: TaskConfig
    policy: PolicyFormat
    servers: list[Server]
    has_weight_versions: bool  # false if the servers have read their weights from disk
    most_groups: int  # the most groups that the node gets in a step, and so the most workers that it needs
    hang_timeout: float


@dataclass(frozen=True)
class Assignment:
    """One group of episodes for a worker to run."""

    index: int  # of the group in its batch
    prompt: Prompt
    seeds: dict[int, int]  # of the episodes to play, by their numbers
    servers: dict[int, int]  # each episode's place in the list of servers; empty if the head itself samples
    params: SamplingParams
    rules: TurnRules
    is_agent: bool  # its task has a `run` of its own
    has_a_scorer: bool  # false for an agent whose only rewards are those of its `run`
    is_scored_together: bool
