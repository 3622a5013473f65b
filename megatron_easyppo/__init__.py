"""PPO with a critic for LLMs.

The commands, config keys and run folder are public, and so are these names, for writing a task. Modules are internal.
"""

from megatron_easyppo.tasks.interface import Observation, Problem, Task, Turn

__all__ = ["Observation", "Problem", "Task", "Turn"]
