"""The checks of each task, of each data file and of the rewards."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain

import numpy as np

from megatron_easyppo import event_loop
from megatron_easyppo.commands.check.trial_episode import describe_trial, play_trial
from megatron_easyppo.config import Config
from megatron_easyppo.config.secrets import without_secrets
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.data.conversation import Turn
from megatron_easyppo.data.prompts import Prompt, PromptFile
from megatron_easyppo.errors import UserError
from megatron_easyppo.progress import printable
from megatron_easyppo.runs.checkpoints import model_in
from megatron_easyppo.runs.folder import abridged
from megatron_easyppo.tasks.catalog import Tasks, is_agent
from megatron_easyppo.tasks.failures import Failure
from megatron_easyppo.tasks.interface import BuiltInTask
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.tasks.runner import TaskRunner
from megatron_easyppo.tasks.scores import Score, describe_reward_out_of_range
from megatron_easyppo.weights.folder import AnyModelFolder, ModelFolder


def check(config: Config, rows: int) -> None:
    """Print what a run would make of its data, and try the reward on `rows` rows of each file.

    A warning is left to the user to judge. A fault, which would spoil a run, raises a UserError at the end.
    """
    with closing(TaskRunner(config.task)) as runner:
        _check(config, rows, runner)


def _check(config: Config, rows: int, runner: TaskRunner) -> None:
    for name, finding in runner.findings.items():
        _show(f"task {name}: {without_secrets(finding or 'ready')}")
    if runner.tool_names:
        _show(f"tools: {', '.join(runner.tool_names)}")
    if replacement := config.task.reward or config.task.reward_model:
        _show(f"responses are scored by {without_secrets(replacement)} instead")
    if config.task.local_reward_model:
        from megatron_easyppo.trainer.reward_model import open_reward_model  # it takes seconds to import

        open_reward_model(config, with_weights=False)
    # Only training needs a family that Megatron can build; without training files, this is a check for `eval`.
    is_for_eval = not config.data.train
    model = (AnyModelFolder if is_for_eval else ModelFolder).find(model_in(config.model.path), with_weights=False)
    prompts = Prompts(config, model.tokenizer, model.vocab_size, model.architecture.hf.max_position_embeddings)
    _show_prompts(prompts)
    if hidden := prompts.format.hidden_tokens:
        _show(f"\nspecial tokens that rewards and tasks do not see in a response: {' '.join(hidden)}")

    faults, trained = [], _prompt_hashes([])
    for role, files in (("training", prompts.train), ("evaluation", prompts.eval)):
        for file in files.values():
            _show(f"\n{role} file {file.path}")
            _show_rows(file, prompts.tasks, config)
            hashes = _prompt_hashes(file)
            _show_duplicates(file, hashes, trained, role)
            trained = np.concatenate([trained, hashes]) if role == "training" else trained
            sample = [file[index] for index in np.linspace(0, len(file) - 1, min(rows, len(file)), dtype=int)]
            sample = [each for each in sample if not is_agent(prompts.tasks.of(each.problem.data_source))]
            if config.task.local_reward_model:
                _show("  the reward was not tried, because that would need the reward model's weights")
            elif sample:
                faults += _try_rewards(sample, prompts.tasks, runner, config.task)
    if is_for_eval:
        _show("\nno separate training files, so there is no overlap to look for")
    faults += _play_trials(config, model, prompts)
    if faults:
        raise UserError("\n".join(faults))
    _show("\nno faults found")


def _first_of_each_task(prompts: Prompts) -> Iterator[tuple[str, Prompt]]:
    shown: set[str] = set()
    for file in [*prompts.train.values(), *prompts.eval.values()]:
        for name in sorted(set(map(prompts.tasks.name_for, file.sources)) - shown):
            if prompt := next((p for p in file if prompts.tasks.name_for(p.problem.data_source) == name), None):
                shown.add(name)
                yield name, prompt


def _show_prompts(prompts: Prompts) -> None:
    for name, prompt in _first_of_each_task(prompts):
        if not is_agent(prompts.tasks.by_name[name]):  # an agent builds its own prompt
            text = abridged(prompts.format.tokenizer.decode(prompt.tokens))
            _show(f"\n--- {prompt.id} ({name}), as the model sees it ---\n{text}")
            _show(f"--- its answer: {prompt.problem.answer!r:.200} ---")


def _play_trials(config: Config, model: ModelFolder, prompts: Prompts) -> list[str]:
    """Play an episode of each agent and of the tools task, and return the faults."""
    faults = []
    for name, prompt in _first_of_each_task(prompts):
        if name == "tools" or is_agent(prompts.tasks.by_name[name]):
            _show(f"\n--- an episode of {prompt.id} ({name}) ---")
            _show("The model's stand-in calls each tool once, with placeholder arguments, and then gives the answer.")
            episode = play_trial(config, model, prompts, prompt)
            _show("\n".join(describe_trial(episode, prompts)))
            if episode.error:
                faults.append(f"the episode of {prompt.id} failed: {episode.error}")
            elif episode.truncated:
                _show(
                    "warning: the episode was truncated, so some tools and the reward may not have been tried; raise "
                    "the limit that it reached, such as rollout.max_response_tokens, and run the check again"
                )
    return faults


def _show_rows(file: PromptFile, tasks: Tasks, config: Config) -> None:
    by_task: Counter[str] = Counter()
    for source, count in file.sources.items():
        by_task[tasks.name_for(source)] += count
    _show(f"  rows: {', '.join(f'{count:,} of {name}' for name, count in by_task.items())}")
    _show(f"  dropped: {file.overlong:,} longer than data.max_prompt_tokens ({config.data.max_prompt_tokens})")
    percentiles = np.percentile(file.lengths, [0, 50, 90, 99, 100], method="inverted_cdf")
    _show("  prompt tokens: shortest {}, median {}, 90% {}, 99% {}, longest {}".format(*percentiles))


def _prompt_hashes(file: PromptFile | Sequence[Prompt]) -> np.ndarray:
    """Hash each prompt, ignoring its system message, letter case and spacing."""

    def digest(prompt: Prompt) -> int:
        chat = prompt.problem.prompt
        text = chat if isinstance(chat, str) else " ".join(m["content"] for m in chat if m["role"] != "system")
        return int.from_bytes(hashlib.sha256(" ".join(text.casefold().split()).encode()).digest()[:8])

    return np.fromiter(map(digest, file), np.uint64)


def _show_duplicates(file: PromptFile, hashes: np.ndarray, trained: np.ndarray, role: str) -> None:
    repeated = np.ones(len(file), bool)
    repeated[np.unique(hashes, return_index=True)[1]] = False
    repeats = {"duplicates": repeated}
    if len(trained):
        repeats[f"also in {'an earlier' if role == 'training' else 'a'} training file"] = np.isin(hashes, trained)
    for label, found in repeats.items():
        example = f", such as {file[int(found.argmax())].id}" if found.any() else ""
        _show(f"  {'warning: ' if found.any() else ''}{label}: {found.sum():,}{example}")


def _try_rewards(sample: list[Prompt], tasks: Tasks, runner: TaskRunner, config: TaskConfig) -> list[str]:
    """Score each row's reference and a response that solves nothing, as one group, and return the faults."""
    responses = []
    for prompt in sample:
        try:
            responses.append(_trial_responses(prompt, tasks, config))
        except Exception as error:
            return [f"{prompt.id}: the task's reference raised {type(error).__name__}: {error}"]
    scoring = [
        runner.score(prompt.problem, [[Turn(text)] for text in own.values()])
        for prompt, own in zip(sample, responses, strict=True)
    ]
    failed: list[tuple[str, Failure]] = []
    scored: dict[str, list[tuple[str, Score]]] = {"reference": [], "idle": [], "bare answer": []}
    for prompt, own, results in zip(sample, responses, event_loop.run(event_loop.gather(*scoring)), strict=True):
        for kind, result in zip(own, results, strict=True):
            if isinstance(result, Score):
                scored[kind].append((prompt.id, result))
            elif kind != "bare answer":
                failed.append((prompt.id, result))

    faults = []
    if failed:
        faults.append(f"the reward failed {len(failed)} times; for {failed[0][0]}: {failed[0][1].reason}")
    if outside := [(name, score) for name, score in chain(*scored.values()) if not config.is_in_range(score.reward)]:
        faults.append(describe_reward_out_of_range(outside[0][1].reward, outside[0][0], config))
    if not scored["reference"] and not scored["idle"]:
        _show("  no response could be scored, because the reward failed")
        return faults
    faults += _review_references(scored["reference"], sum("reference" in own for own in responses), config)
    rewarded = [name for name, score in scored["idle"] if score.reward >= config.reward_range[1]]
    example = f", such as {rewarded[0]}" if rewarded else ""
    finding = f"empty responses that earn the top reward: {len(rewarded)} of {len(scored['idle'])}{example}"
    _show(f"  {'warning: ' if rewarded else ''}{finding}")
    return faults


def _trial_responses(prompt: Prompt, tasks: Tasks, config: TaskConfig) -> dict[str, str]:
    task, answer = tasks.of(prompt.problem.data_source), prompt.problem.answer
    responses = {}
    if (reference := task.reference(prompt.problem)) is not None:
        responses["reference"] = reference
    responses["idle"] = task.idle_response if isinstance(task, BuiltInTask) else ""
    if config.reward and isinstance(answer, str | int | float):
        responses["bare answer"] = str(answer)  # a user's reward may expect this instead of a \boxed answer
    return responses


def _review_references(scores: list[tuple[str, Score]], count: int, config: TaskConfig) -> list[str]:
    """Print how many references earn the highest reward, and return the faults.

    `count` is the number of references, including those for which the reward function failed.
    """
    highest = config.reward_range[1]
    short = [f"{name} earns {score.reward:g}" for name, score in scores if score.reward < highest]
    full = len(scores) - len(short)
    _show(
        f"  references that earn full reward: {full} of {count}"
        if count
        else "  no right response was tried, because the rows have no answer or the task's `reference` gave none"
    )
    if short and config.replaces_the_tasks_rewards:
        key = "task.reward" if config.reward else "task.reward_model"
        _show(f"  warning: {short[0]}, perhaps because {key} expects another form of answer")
    elif short:
        return [f"{len(short)} references do not earn the highest reward ({highest:g}): {', '.join(short[:5])}"]
    return []


def _show(text: str) -> None:
    print(printable(text))
