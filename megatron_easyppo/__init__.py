"""PPO with a critic for LLMs.

The commands, config keys and run folder are public, and so are these names, for writing a task. Modules are internal.
"""

from megatron_easyppo.data.conversation import Observation, Problem, ToolCall, Turn
from megatron_easyppo.tasks.agent_session import AgentSession, ChatError
from megatron_easyppo.tasks.interface import Task

__all__ = ["AgentSession", "ChatError", "Observation", "Problem", "Task", "ToolCall", "Turn"]
