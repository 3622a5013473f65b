"""Hashes of a run's large inputs. A job takes them once, with the reading shared among its nodes or ranks."""

from typing import TypedDict

from megatron_easyppo.cluster.parallel_map import ParallelMap
from megatron_easyppo.config import Config
from megatron_easyppo.models.checksums import file_checksum
from megatron_easyppo.models.fingerprint import weights_fingerprint
from megatron_easyppo.models.folder import ModelFolder
from megatron_easyppo.tasks.data.files import find_files


class Fingerprints(TypedDict):
    """Entries of a checkpoint's manifest."""

    base_weights: str
    corpus: list[str]  # a checksum for each file that the search task indexes


def take_fingerprints(config: Config, model: ModelFolder, parallel_map: ParallelMap) -> Fingerprints:
    task = config.task
    searches_corpus = "search" in task.names and not task.retriever_url and not config.run.replay
    corpus = [path for entry in task.corpus for path in find_files(entry)] if searches_corpus else []
    return {"base_weights": weights_fingerprint(model, parallel_map), "corpus": parallel_map(file_checksum, corpus)}
