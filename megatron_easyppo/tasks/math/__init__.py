"""The math tasks, and the two rules by which they judge an answer."""

from megatron_easyppo.tasks.math.task import Math, MathWithPython

__all__ = ["Math", "MathWithPython"]
