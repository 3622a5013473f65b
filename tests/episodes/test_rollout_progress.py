"""A long rollout says how far it has come, and a short one says nothing."""

import io
import logging
import re
from functools import partial

import pytest
from support.ranks import train

from megatron_easyppo import progress
from megatron_easyppo.episodes import rollout_progress

SLOW_REWARD = (
    "import time\ndef compute_score(solution_str, **_):\n    time.sleep(0.3)\n    return len(solution_str) / 1000\n"
)


def watch(path, on_terminal, _):
    rollout_progress.TERMINAL_SECONDS = rollout_progress.FIRST_LOG_SECONDS = 0.3
    if on_terminal:
        progress.show_on(Terminal(path.open("wb"), write_through=True))
    else:
        rollout_progress.log.setLevel(logging.INFO)
        rollout_progress.log.addHandler(logging.FileHandler(path))


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


@pytest.mark.parametrize("on_terminal", [False, True])
def test_a_terminal_is_kept_up_to_date_and_a_log_gets_few_lines(settings, tmp_path, on_terminal):
    (tmp_path / "reward.py").write_text(SLOW_REWARD)
    settings |= {"run.steps": 1, "eval.every": 0, "task.workers": 1, "task.concurrency": 1}
    train(settings, partial(watch, tmp_path / "shown", on_terminal))
    shown = (tmp_path / "shown").read_text()
    assert len(re.findall(r"\d of 8 episodes done", shown)) == 1 or on_terminal
    if on_terminal:
        assert len(set(re.findall(r"(\d) of 8 episodes done, \d+ tokens/s, about \d+ s left", shown))) > 1
