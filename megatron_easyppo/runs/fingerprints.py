"""Hashes of a run's large inputs. A job takes them once, with the reading shared among its nodes or ranks."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from megatron_easyppo.cluster.parallel_map import ParallelMap
from megatron_easyppo.config import Config
from megatron_easyppo.data.files import find_files
from megatron_easyppo.data.prompts import Prompt
from megatron_easyppo.weights.checksums import file_checksum
from megatron_easyppo.weights.classifier import ClassifierFolder
from megatron_easyppo.weights.fingerprint import weights_fingerprint
from megatron_easyppo.weights.folder import ModelFolder
from megatron_easyppo.weights.trainable import Trainable

_PROBLEM_FILES = ("*/config.yaml", "*/*.cc", "*/*.cpp", "*/testdata/*")


class Fingerprints(TypedDict):
    """The hashes of a job's models and task files, as entries of a checkpoint's manifest."""

    base_weights: str
    critic_weights: str | None  # of critic.path, if the critic keeps some of that model's weights frozen
    corpus: list[str]  # a checksum for each file that the search task or tool indexes
    problems: str | None  # one checksum for the checkers and test cases that the local judge reads
    reward_model: list[str]  # a checksum for each file of a reward model that the job runs itself


def take_fingerprints(
    config: Config, model: ModelFolder, parallel_map: ParallelMap, critic: ModelFolder | None = None
) -> Fingerprints:
    """Hash the job's models and task files. `critic` is the critic's starting model, if that is not the actor's."""
    task = config.task
    is_base = critic and not Trainable.of("critic", config, critic.architecture).is_whole
    searches_corpus = "search" in (*task.names, *task.tools) and not task.retriever_url and not config.run.replay
    corpus = [path for entry in task.corpus for path in find_files(entry)] if searches_corpus else []
    judges_locally = "frontiercs" in task.names and not task.judge_url and not config.run.replay
    runs_reward_model = task.local_reward_model and not config.run.replay
    reward_model = ClassifierFolder.find(str(task.local_reward_model)).files if runs_reward_model else []
    return {
        "base_weights": weights_fingerprint(model, parallel_map),
        "critic_weights": weights_fingerprint(critic, parallel_map) if critic and is_base else None,
        "corpus": parallel_map(file_checksum, corpus),
        "problems": _problems_checksum(Path(task.problems_dir), parallel_map)
        if judges_locally and task.problems_dir
        else None,
        "reward_model": parallel_map(file_checksum, reward_model),
    }


def eval_file_fingerprint(prompts: Iterable[Prompt]) -> str:
    """Hash an evaluation file's problems with all their columns, since a reward may read any of them.

    The hash does not depend on the file's path or on the chat template, which may write the date.
    """
    digest = hashlib.sha256()
    for problem in (prompt.problem for prompt in prompts):
        content = [problem.prompt, problem.tools, problem.answer, problem.columns]
        digest.update(json.dumps(content, sort_keys=True, default=str).encode())
    return digest.hexdigest()[:16]


def _problems_checksum(folder: Path, parallel_map: ParallelMap) -> str:
    files = sorted(path for pattern in _PROBLEM_FILES for path in folder.glob(pattern) if path.is_file())
    names = [str(path.relative_to(folder)) for path in files]
    return hashlib.sha256(json.dumps([names, parallel_map(file_checksum, files)]).encode()).hexdigest()[:16]
