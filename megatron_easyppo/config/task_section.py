"""The keys of the `task` section, each with its default and its line in the manual, and what follows from them."""

import math
import re
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from megatron_easyppo.config.values import (
    Count,
    Range,
    Seconds,
    Section,
    SmallCount,
    Text,
    Texts,
    ToolEntries,
    UnitInterval,
    Url,
    one_of,
)

_USUAL_CALLS_AT_ONCE = 128
_LOOPBACK_URL = re.compile(r"://([^/\s]*@)?(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\])(?![\w.-])", re.IGNORECASE)
_ONE_TURN_TASKS = ("math", "frontiercs", "humaneval")
TaskName = Annotated[str, one_of(*_ONE_TURN_TASKS, "math_python", "search", "tools", own="CLASS")]


class TaskConfig(Section):
    """A task turns a row of data into a prompt, answers the model's turns, and computes the reward. An episode is one
    attempt by the model at one prompt. See [Tasks](tasks.md)."""

    name: TaskName = "math"
    """The task that presents the problems and scores the episodes: `math`, `math_python`, `frontiercs`, `humaneval`,
    `search`, `tools`, or your own as `FILE.py:CLASS`."""
    by_source: dict[Text, TaskName] = {}
    """The tasks that replace `task.name` for particular data sources, as in `{nq: search}`."""
    args: dict[Text, JsonValue] = {}
    """A mapping of your own settings, which your task reads as `self.args`. Entries named like an API key or a password
    are [never saved](#keys-and-passwords)."""
    tools: ToolEntries = []
    """The [tools](tools.md) that the `tools` task offers the model: `python`, `search`, your own functions as
    `FILE.py:FUNCTION`, and MCP servers as a URL, as `mcp:COMMAND` or in a JSON file."""
    reward: Text | None = None
    """Your own reward function, as `FILE.py:FUNCTION`. `FILE.py` alone means its function `compute_score`. It replaces
    the reward of every task."""
    reward_model: Text | None = None
    """The reward model, which is a Hugging Face sequence classifier with one output, or the URL of a server that runs
    one. Its score replaces the reward of every task. It cannot be combined with `task.reward`."""
    math_rule: Literal["equivalent", "dapo"] = "equivalent"
    """The rule by which [the math tasks](math.md) judge an answer. `equivalent` takes [the final
    answer](math.md#the-final-answer) from `<answer>` tags, from a LaTeX box, from after `####` or a label such as
    "Answer:", or from the last number or formula, in that order of preference. It compares that answer with the
    reference by value. `dapo` takes the rest of the line after the last "Answer:" in the response's last 300
    characters, as the EasyPPO paper's runs do. That text must equal the reference once both are normalised, which
    removes spaces, some units and some LaTeX formatting."""
    reward_range: Range = [0.0, 1.0]
    """The lowest and the highest reward that an episode can earn. The range sets the scale of the built-in tasks'
    rewards, the defaults of `critic.std_floor` and `critic.value_clip`, and a categorical critic's bins. A reward in
    its upper half counts as a success. A reward outside the range stops the run, except with `task.reward_model`, whose
    scores are unbounded: any finite reward is then accepted."""
    max_identical_rewards: Count | None = 1000
    """The number of responses after which a run saves and stops if [every response so far has earned the same
    reward](tasks.md#rewards-that-teach-nothing), because the model can learn nothing from such rewards. Null turns this
    check off."""
    truncated_reward: float | None = None
    """A fixed reward for every truncated episode. It replaces both the final reward and any rewards for single turns.
    With null, a truncated episode is scored like any other."""
    failure_reward: float | None = None
    """A fixed reward for every episode that fails, because a call to the reward function or to a tool failed or because
    [an agent](agents.md#rewards) raised an error. It must be a reward that `task.reward_range` allows. With null,
    failed episodes are left out of training. An episode that fails before the model's first turn is always left out."""
    max_turns: Count = 5
    """The most turns that the model may take in one episode. This limit does not apply to [an agent](agents.md#limits),
    whose requests to the model are limited by `task.max_calls`."""
    max_calls: Count = 200
    """The most requests that [an agent](agents.md#limits) may make of the model in one episode, those of its sub-agents
    included. An episode that makes more is truncated."""
    max_episode_seconds: Seconds = 3600.0
    """The time limit of [an agent's](agents.md#limits) episode, in seconds. Time spent waiting for the model does not
    count. An episode that takes longer is truncated."""
    max_turn_tokens: Count | None = None
    """The most tokens that the model may generate in one turn of a multi-turn task. The limit ends only that turn, and
    the episode goes on if the task replies. With null, only `rollout.max_response_tokens` limits a turn."""
    max_observation_tokens: Count = 500
    """The most tokens that one observation, such as a tool's output, may have. A longer one is shortened."""
    max_context_tokens: Count | None = None
    """The most tokens, prompt included, that an episode's context may hold before it is shortened by
    [compaction](episodes.md#longer-than-the-context). Compaction also needs `task.max_turn_tokens`. With null, the
    context is never compacted. An agent manages its own context, so it gets the error `context_length_exceeded`
    instead."""
    compaction: Literal["drop_turns", "summary"] = "drop_turns"
    """The way a full context is compacted. `drop_turns` drops the oldest turns, and `summary` replaces the turns with a
    summary that the model writes."""
    summary_request: Text = "Sum up what you have learnt and what is left to do. Only that and the task will be kept."
    """The text that asks the model for a summary under `task.compaction=summary`. It follows the observation that fills
    the context."""
    workers: Annotated[int, Field(gt=0, le=1024)] | None = None
    """The number of worker processes on each node that run episodes. Each reward function and tool also gets this many
    processes on each node, so this many of its calls can use a CPU at once. Null means one for each core, up to 16."""
    concurrency: SmallCount | None = None
    """The most calls to reward functions and tools that may be in progress at once in the whole job. It can exceed
    `task.workers`, since calls that only wait, as for a judge's reply, can share a process. It also limits how many
    episodes of [agents](agents.md#processes) run at once. Null means 128 on each node."""
    nodes: SmallCount | None = None
    """How many of the job's nodes may [run episodes, with their reward functions and tools](tasks.md#on-several-nodes),
    counting from the first node. Null means all nodes, but only the first node in two cases. One is that you use
    Frontier-CS's judge server (`task.judge_url`) or Search-R1's retrieval server (`task.retriever_url`), which must get
    one request at a time. The other is that `task.reward_model`, `task.tools` or `task.args` has a URL on localhost. A
    number that you set overrides both cases: the servers then get requests from several nodes at once, and each node
    looks for a localhost URL on itself."""
    timeout_seconds: Seconds = 30.0
    """The time limit for one call to a reward or a tool, in seconds. [Failures](tasks.md#failures) says what happens to
    a call that exceeds it."""
    retries: Annotated[int, Field(ge=0, le=6)] = 2
    """The number of times, up to 6, that a call to a reward or a tool is retried after a rate limit, an outage or a
    crashed process. The delay grows with each retry."""
    max_error_fraction: UnitInterval = 0.5
    """The largest fraction of a batch's episodes in which the call to the reward function or to a tool may fail. If
    more episodes fail, the run stops."""
    corpus: Texts = []
    """The files of passages that the `search` task and the `search` tool retrieve from."""
    retriever_url: Url | None = None
    """The URL of a Search-R1 retrieval server, which the `search` task and the `search` tool then use instead of
    `task.corpus`."""
    top_k: SmallCount = 3
    """The number of passages that the `search` task and the `search` tool retrieve for each query."""
    problems_dir: Text | None = None
    """The folder of problems for the `frontiercs` task, with one subfolder for each Frontier-CS problem."""
    testlib: Text | None = None
    """The path of `testlib.h`, the header that Frontier-CS checkers include. With null, it is looked for in the
    problem's own folder, and as `testlib.h` or `judge/include/testlib.h` in the parent folder of
    `task.problems_dir`."""
    judge_url: Url | None = None
    """The URL of a Frontier-CS judge server, which the `frontiercs` task then uses instead of judging locally from
    `task.problems_dir`."""
    python: Text = "/usr/bin/python3"
    """The Python interpreter that runs the model's code in the sandbox."""
    python_cpu_seconds: Seconds = 10.0
    """The CPU time limit of each Python process in the sandbox, in seconds."""
    python_memory_megabytes: Count = 1024
    """The address space limit of each Python process in the sandbox, in megabytes."""

    @model_validator(mode="after")
    def require_one_source_of_rewards(self) -> Self:
        if self.reward and self.reward_model:
            raise ValueError("task.reward and task.reward_model both replace the tasks' rewards: set one to null")
        return self

    @model_validator(mode="after")
    def require_tools_with_their_task(self) -> Self:
        if "tools" in self.names and not self.tools:
            raise ValueError("the tools task needs task.tools, as in task.tools=[python]")
        if self.tools and "tools" not in self.names:
            raise ValueError("task.tools would have no effect, as only the tools task offers them: set task.name=tools")
        return self

    @model_validator(mode="after")
    def require_failure_reward_in_range(self) -> Self:
        if self.failure_reward is not None and not self.is_in_range(self.failure_reward):
            raise ValueError(
                f"task.failure_reward ({self.failure_reward:g}) lies outside task.reward_range {self.reward_range}: "
                "change one of them"
            )
        return self

    @property
    def calls_at_once(self) -> int:
        """The most calls to rewards and tools that one node may have under way."""
        return self.concurrency or _USUAL_CALLS_AT_ONCE

    def divided_among(self, nodes: int) -> list[Self]:
        """Return the settings of each node that plays episodes. Their concurrency limits add up to `concurrency`."""
        nodes = min(nodes, self.nodes or (1 if self._has_a_server_for_one_node else nodes), self.concurrency or nodes)
        limits = [self.concurrency and len(range(node, self.concurrency, nodes)) for node in range(nodes)]
        return [self.model_copy(update={"concurrency": limit}) for limit in limits]

    @property
    def _has_a_server_for_one_node(self) -> bool:
        """The Frontier-CS and Search-R1 servers take one request at a time, and no other node can reach localhost."""
        return bool(
            self.judge_url
            or self.retriever_url
            or _LOOPBACK_URL.search(str([self.reward_model, self.tools, self.args]))
        )

    @property
    def replaces_the_tasks_rewards(self) -> bool:
        return bool(self.reward or self.reward_model)

    @property
    def reward_model_url(self) -> str | None:
        return self.reward_model if (self.reward_model or "").startswith(("http://", "https://")) else None

    @property
    def local_reward_model(self) -> str | None:
        """The name or folder of the reward model, if the job itself runs it."""
        return None if self.reward_model_url else self.reward_model

    def is_in_range(self, reward: float) -> bool:
        """Whether a reward lies in `reward_range`, with some slack for the rounding of a sum in single precision."""
        if self.reward_model:  # a reward model's scores have no bounds
            return math.isfinite(reward)
        lowest, highest = self.reward_range
        slack = 1e-6 * max(abs(lowest), abs(highest))
        return lowest - slack <= reward <= highest + slack

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name, *self.by_source.values()]))

    @property
    def may_take_turns(self) -> bool:
        return any(name not in _ONE_TURN_TASKS for name in self.names)
