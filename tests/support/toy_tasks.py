"""Tasks in which a random model takes several turns."""

import random
import time
from dataclasses import replace

from megatron_easyppo import Observation, Task


class Chatter(Task):
    """A turn ends at a vowel, or at a pair of tokens. The row's answer says how to reply."""

    stop = (*"aeiou", *(first + second for first in "0123456789" for second in "ABCDEFGHIJKLMNOPQRSTUVWXYZ"))

    def observe(self, problem, turns):
        assert [turn.observation is None for turn in turns] == [False] * (len(turns) - 1) + [True]
        if problem.answer == "slow":
            time.sleep(len(turns[-1].text) % 3 / 50)
        if problem.answer == "broken":
            raise OSError("the tool is broken")
        if problem.answer == "done":
            return None
        return Observation(f"#{len(turns)}</s>", problem.answer if problem.answer in ("user", "tool") else None)

    def score(self, problem, turns):
        text = "".join(turn.text for turn in turns)
        return sum(map(str.islower, text)) / max(1, len(text))


class Paid(Chatter):
    """Each reply comes with a reward."""

    def observe(self, problem, turns):
        return replace(super().observe(problem, turns), reward=len(turns) / 100)


class Echo(Task):
    """Each reply should be the last cue in lower case. Only the end tells how many were."""

    stop, cues = tuple("xy"), tuple("XY")

    def observe(self, problem, turns):
        if len(turns) < problem.answer:
            return Observation(random.Random(str([problem.answer, *(turn.text for turn in turns)])).choice(self.cues))
        return None

    def score(self, problem, turns):
        cues = [self.cues[0], *(turn.observation.text for turn in turns[:-1])]
        return sum(turn.text == cue.lower() for cue, turn in zip(cues, turns, strict=True)) / len(turns)
