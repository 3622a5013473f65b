"""Saves episodes in the run folder: a few samples of every step, the latest whole batches, and on request all."""

import os
import shutil
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from megatron_easyppo import event_loop
from megatron_easyppo.config import Config
from megatron_easyppo.episodes import tree
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.nodes import EpisodeNodes
from megatron_easyppo.episodes.rows import EpisodeRow
from megatron_easyppo.episodes.saved_lines import Line
from megatron_easyppo.errors import writing
from megatron_easyppo.runs.folder import RunFolder, abridged, step_of, write_lines

RECENT_STEPS = 30
_SHOWN_PART_CHARACTERS = 500  # from each end of a turn or an observation in a sample's tree


class Archive:
    """Saves each step's episodes. It runs on rank 0, and has every node write the episodes that it holds."""

    def __init__(self, config: Config, run: RunFolder, tokenizer: PreTrainedTokenizerBase, nodes: EpisodeNodes) -> None:
        self._config = config
        self._run = run
        self._tokenizer = tokenizer
        self._nodes = nodes
        self._writer = ThreadPoolExecutor(1)
        self._write: Future[None] | None = None

    def keep(self, step: int, rows: list[EpisodeRow], spared: range = range(0)) -> None:
        """Save the step's samples and, unless nothing needs it, its whole batch.

        Older batches are deleted, except those of the `spared` steps. The nodes must keep `rows` until `finish`.
        """
        self.finish()
        with writing(f"the responses of step {step} in {self._run.path}"):
            write_lines(self._run.samples(step), self._samples(rows))
            for superseded in (self._run.rollouts(step), self._run.recent_batch(step)):  # a resumed run repeats steps
                superseded.unlink(missing_ok=True)
            if self._config.run.save_rollouts:
                self._write_batch(self._run.rollouts(step), rows)
            elif self._config.guard.action != "ignore":
                # A large batch takes seconds to write, for which the GPUs need not wait.
                self._write = self._writer.submit(self._write_recent_batch, step, rows, spared)

    def finish(self) -> None:
        """Wait for the batch that is being written."""
        if self._write:
            with writing(f"the latest batch in {self._run.path}"):
                self._write.result()

    def copy_batches(self, destination: RunFolder, steps: Iterable[int]) -> list[int]:
        """Copy these steps' saved batches as JSON, with the nodes sharing the work. Returns the steps that had one."""
        self.finish()
        found = {step: path for step in steps if (path := saved_batch(self._run, step))}
        copies = (
            self._nodes.call_any(step, "copy_batch", path, destination.rollouts(step)) for step, path in found.items()
        )
        event_loop.run(event_loop.gather(*copies))
        return list(found)

    def close(self) -> None:
        """Finish writing, so that a job that fails leaves its last batch for a replay."""
        self._writer.shutdown()

    def forget_recent(self) -> None:
        self.close()
        shutil.rmtree(self._run.recent_batch(0).parent, ignore_errors=True)

    def _write_recent_batch(self, step: int, rows: list[EpisodeRow], spared: range) -> None:
        path = self._run.recent_batch(step)
        for other in path.parent.glob("step_*.pickle"):
            if step_of(other) not in [*range(step - RECENT_STEPS + 1, step), *spared]:
                other.unlink()
        self._write_batch(path, rows)

    def _write_batch(self, path: Path, rows: list[EpisodeRow]) -> None:
        """Each node writes its episodes at their places in one file, which is the same on any number of nodes."""
        sizes = event_loop.run(self._nodes.for_each(rows, "encode", None, path))
        *offsets, total = accumulate(sizes, initial=0)
        path.parent.mkdir(exist_ok=True)
        # At its full size from the start, or an NFS client would fill the gaps before its own parts with zeros.
        (draft := path.with_suffix(".partial")).write_bytes(b"")
        os.truncate(draft, total)
        event_loop.run(self._nodes.for_each(rows, "write", offsets, draft))
        draft.replace(path)

    def _samples(self, rows: list[EpisodeRow]) -> Iterable[Line]:
        """The lines for the best and the worst finished episode, and for one truncated episode."""
        scored = [row for row in rows if not row.is_left_out]
        finished = sorted((row for row in scored if not row.truncated), key=lambda row: -row.reward)
        truncated = [row for row in scored if row.truncated]
        for episode in event_loop.run(self._nodes.fetch([*finished[:1], *finished[1:][-1:], *truncated[:1]])):
            first = episode.segments[0]
            prompt = str(self._tokenizer.decode(first.tokens[: first.action_mask.argmax()].tolist()))
            texts = {"prompt": abridged(prompt), "text": abridged(episode.text)}
            outcome = {"prompt_id": episode.prompt_id, "reward": episode.reward, "truncated": episode.truncated}
            yield outcome | texts | ({"tree": self._tree(episode)} if episode.turns > 1 else {})

    def _tree(self, episode: Episode) -> list[Line]:
        def decode(tokens: list[int]) -> str:
            return abridged(str(self._tokenizer.decode(tokens)), _SHOWN_PART_CHARACTERS)

        return [vars(branch) for branch in tree.branches(episode.segments, decode)]


def saved_batch(run: RunFolder, step: int) -> Path | None:
    return next((path for path in (run.rollouts(step), run.recent_batch(step)) if path.exists()), None)
