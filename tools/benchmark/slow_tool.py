"""A task whose tool usually answers at once, and now and then takes seconds."""

import random
import time

from megatron_easyppo import Observation, Problem, Task, Turn


class SlowTool(Task):
    def observe(self, problem: Problem, turns: list[Turn]) -> Observation:
        """Log-normal: half of the calls take under 0.1 s, and 1 in 100 over 3 s. The same turn takes the same time."""
        time.sleep(min(10, 0.1 * random.Random(turns[-1].text).lognormvariate(0, 1.5)))
        return Observation(" w2 w3")
