"""The part of `eval` that every rank runs: it samples and scores responses, and writes the results."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.world import World
from megatron_easyppo.commands.evaluate.results import begin_results, write_results
from megatron_easyppo.commands.evaluate.scores import problem_results, summarise
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.evaluation import Evaluation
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
        by_file: dict[str, list[Episode]] = {}  # on rank 0
        sampling.leader.sample(lambda: by_file.update(sampling.evaluation.episodes(step)))
    label = (launch.model if Path(config.model.path).exists() else Path(config.model.path)).name
    folder = world.from_leader(lambda: begin_results(launch.run, label))

    def write(values: dict[str, list[float | None]]) -> dict[str, Any]:
        return world.from_leader(lambda: _write(launch, folder, prompts, sampling.evaluation, by_file, values))

    result = write({})  # at once, so that a critic that cannot be loaded does not cost the samples
    if launch.critic:
        from megatron_easyppo.commands.evaluate.critic import Judge  # only the critic needs Megatron

        with showing("critic"):
            judge = Judge(launch, world)
            world.wait_for_all()
            result = write({name: judge.final_values(by_file.get(name, [])) for name in result["scores"]})
    if world.is_leader:
        _show(result)


def _write(
    launch: Launch,
    folder: Path,
    prompts: Prompts | None,
    evaluation: Evaluation,
    by_file: dict[str, list[Episode]],
    values: dict[str, list[float | None]],
) -> dict[str, Any]:
    assert prompts
    config = launch.config
    metrics: dict[str, float] = {}
    scores: dict[str, Any] = {}
    problems = {}
    for name, episodes in by_file.items():
        metrics |= evaluation.metrics(name, list(map(EpisodeRow.of, episodes)))
        problems[name] = problem_results(prompts.eval[name], episodes, values.get(name))
        scores[name] = summarise(problems[name], config.task.reward_range) | {"left_out": prompts.eval[name].overlong}
    critic = {"critic": str(launch.critic)} if values else {}
    result = {"model": config.model.path, **critic, **dict(sorted(metrics.items())), "scores": scores}
    write_results(launch.run, folder, result, problems)
    return result


def _show(result: dict[str, Any]) -> None:
    for name in (name for name in result if name.startswith("eval/")):
        log.info("%s %.4g", name, result[name])
    for name, summary in result["scores"].items():
        for figure in (key for key in summary if "@" in key):
            mean, (low, high) = summary[figure]["mean"], summary[figure]["interval"]
            log.info("%s %s %.3f (95%% interval %.3f to %.3f)", name, figure, mean, low, high)
