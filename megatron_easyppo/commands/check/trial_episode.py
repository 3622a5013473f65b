"""One episode of an agent or of the tools task, played against a stand-in for the model and shown as a tree."""

from collections.abc import Iterator
from textwrap import indent

from megatron_easyppo import event_loop
from megatron_easyppo.commands.check.stand_in import StandIn
from megatron_easyppo.config import Config
from megatron_easyppo.data.prompts import Prompt
from megatron_easyppo.episodes import tree
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.rows import EpisodeRow
from megatron_easyppo.episodes.sampler import EpisodeSampler
from megatron_easyppo.episodes.setup import open_nodes
from megatron_easyppo.runs.folder import abridged
from megatron_easyppo.sampling.requests import SamplingParams
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.weights.folder import ModelFolder

_SHOWN_CHARACTERS = 600  # from each end of a prompt, a turn or an observation


def play_trial(config: Config, model: ModelFolder, prompts: Prompts, prompt: Prompt) -> Episode:
    """Play one episode against the stand-in, through the workers and task processes that a run would use."""
    config = config.with_changes({"task.workers": 1, "task.max_error_fraction": 1.0})
    problem = prompt.problem
    answer = prompts.tasks.of(problem.data_source).reference(problem)
    if answer is None:
        answer = "Done." if problem.answer is None else str(problem.answer)
    params = SamplingParams(config.rollout.max_response_tokens, config.rollout.temperature)
    with open_nodes(config, model, prompts) as nodes:
        engine = StandIn(prompts.format, model.stop_tokens, answer)
        sampler = EpisodeSampler(config, prompts.tasks, engine, nodes, _no_reward_model)
        (episode,) = event_loop.run(sampler.sample_whole([prompt], 1, params, "check"))
    return episode


def describe_trial(episode: Episode, prompts: Prompts) -> Iterator[str]:
    def decode(tokens: list[int]) -> str:
        return abridged(str(prompts.format.tokenizer.decode(tokens)), _SHOWN_CHARACTERS)

    for branch in tree.branches(episode.segments, decode):
        margin = "    " * branch.depth
        yield f"{margin}{branch.title}"
        for place, part in enumerate(branch.parts):
            yield indent(part.strip("\n"), f"{margin}{'  model | ' if place % 2 else '        | '}", lambda _: True)
    extending = episode.turns - episode.trajectory_count
    ending = "failed" if episode.error else f"earned {episode.reward:g}{', truncated' if episode.truncated else ''}"
    yield f"{extending} of {episode.turns} calls to the model extended a segment, and the episode {ending}"


async def _no_reward_model(rows: list[EpisodeRow]) -> list[float | str]:
    """Score every episode 0, because `check` does not load a reward model's weights."""
    return [0.0] * len(rows)
