"""Scoring a model on the evaluation files, with training's own template, sampler and reward. Every rank runs it."""

import json
import logging
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.world import World
from megatron_easyppo.commands.evaluate.scores import problem_results, summarise
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.metrics import evaluation_metrics
from megatron_easyppo.episodes.rows import EpisodeRow
from megatron_easyppo.episodes.setup import open_sampling
from megatron_easyppo.progress import showing
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.weights.folder import AnyModelFolder

log = logging.getLogger(__name__)


def main(launch: Launch, world: World) -> None:
    config, model = launch.config, AnyModelFolder(launch.model)
    hf, dtype = model.architecture.hf, config.model.dtype

    def weights() -> Iterator[tuple[str, Tensor]]:
        for row in model.rows:
            yield from row.split(model.weights.read(row.key).to(world.device, row.dtype_in(dtype))).items()

    prompts = (
        Prompts(config, model.tokenizer, model.vocab_size, hf.max_position_embeddings) if world.is_leader else None
    )
    step = (model.manifest or {}).get("step", 0)
    with showing("eval"), open_sampling(launch, world, model, prompts) as sampling:
        if not model.architecture.is_foreign:
            sampling.weight_sync.push(weights(), step)
        sampling.leader.sample(lambda: _score_and_report(launch, prompts, sampling.evaluation.episodes(step)))


def _score_and_report(launch: Launch, prompts: Prompts | None, files: Iterator[tuple[str, list[Episode]]]) -> None:
    assert prompts
    config = launch.config
    metrics: dict[str, float] = {}
    scores: dict[str, Any] = {}
    for name, episodes in files:
        metrics |= evaluation_metrics(name, list(map(EpisodeRow.of, episodes)))
        results, path = problem_results(prompts.eval[name], episodes), launch.run.problem_results(name)
        path.parent.mkdir(exist_ok=True)
        launch.run.rewrite(path, "".join(json.dumps(result, default=str) + "\n" for result in results).encode())
        scores[name] = summarise(results, config.task.reward_range) | {"left_out": prompts.eval[name].overlong}
    result = {"model": config.model.path, **dict(sorted(metrics.items())), "scores": scores}
    launch.run.rewrite(launch.run.evaluation, json.dumps(result, indent=2).encode() + b"\n")
    for name, value in sorted(metrics.items()):
        log.info("%s %.4g", name, value)
    for name, summary in scores.items():
        for figure in (key for key in summary if "@" in key):
            mean, (low, high) = summary[figure]["mean"], summary[figure]["interval"]
            log.info("%s %s %.3f (95%% interval %.3f to %.3f)", name, figure, mean, low, high)
