"""Saved batches as a source of episodes."""

from pathlib import Path

from megatron_easyppo import event_loop
from megatron_easyppo.config import Config
from megatron_easyppo.episodes.archive import saved_batch
from megatron_easyppo.episodes.metrics import training_metrics
from megatron_easyppo.episodes.nodes import EpisodeNodes
from megatron_easyppo.episodes.saved_lines import read_batch
from megatron_easyppo.episodes.source import Draw, EpisodeSource
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.checkpoints import Progress
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.weights.folder import ModelFolder


def require_saved_batches(config: Config, first_step: int) -> None:
    source = RunFolder(Path(str(config.run.replay)))
    if source.path.resolve() == Path(config.run.dir).resolve():
        raise UserError("run.replay is the run's own folder, which the replay would overwrite: change run.dir")
    if not source.path.is_dir():
        raise UserError(f"run.replay: {source.path} is not a folder")
    steps = range(first_step, config.run.steps + 1)
    if missing := next((step for step in steps if not saved_batch(source, step)), None):
        remedy = (
            "set run.fork to the checkpoint just before a step whose batch is saved "
            "(a run saves every step's batch only with run.save_rollouts=true)"
        )
        raise UserError(
            f"run.replay: {source.path} has no batch of step {missing}: "
            + (remedy if missing == first_step else f"set run.steps={missing - 1}")
        )


class ReplaySource(EpisodeSource):
    def __init__(self, config: Config, model: ModelFolder, nodes: EpisodeNodes) -> None:
        self._nodes = nodes
        self._run = RunFolder(Path(str(config.run.replay)))
        self._rollout = config.rollout
        self._vocab_size = model.vocab_size
        self._mixture = model.architecture if model.architecture.replays_routing(config) else None

    def collect(self, progress: Progress) -> Draw:
        step = progress.step + 1
        if not (path := saved_batch(self._run, step)):
            raise UserError(f"run.replay: {self._run.path} no longer has a batch of step {step}")
        episodes = event_loop.run(
            self._nodes.hold(read_batch(path, self._rollout.samples_per_prompt, self._vocab_size, self._mixture))
        )
        return Draw(episodes, self._rollout.prompts_per_step, training_metrics(episodes))
