"""Downloads from the Hugging Face hub, through its cache. A model is named NAME, or NAME@REVISION."""

import logging
import sys
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, repo_info, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import RevisionNotFoundError
from huggingface_hub.utils import disable_progress_bars

from megatron_easyppo.errors import UserError

log = logging.getLogger(__name__)


class HubUnavailable(UserError):
    """The hub cannot be reached, or has refused the download."""


def cached(model: str, patterns: list[str]) -> Path | None:
    """Return the model's folder in the cache, without contacting the hub.

    Return None if the model is not cached, or if the cache knows that it lacks a file that matches `patterns`.
    """
    name, revision = _name_and_revision(model)
    return _from_cache(name, "model", patterns, revision)


def cache_knows(model: str, file: str) -> bool:
    """Whether the cache has this file of a model, or has recorded that the model has none."""
    name, revision = _name_and_revision(model)
    with suppress(Exception):  # a download by transformers or by an older client leaves no listing
        if all(entry.path != file for entry in huggingface_hub.get_cached_repo_tree(name, revision=revision)):
            return True
    return try_to_load_from_cache(name, file, revision=revision) is not None


def download(model: str, patterns: list[str], commit: str | None = None) -> Path:
    """Download the model's files that match `patterns`, and return their folder.

    `commit` pins the download to an earlier one of this model, whose branch may have moved since.
    """
    name, revision = _name_and_revision(model)
    try:
        return _fetch(name, "model", patterns, commit or revision)
    except UserError as error:
        command = f"hf download {name}" + (f" --revision {revision}" if revision else "")
        raise HubUnavailable(
            f"the model {model} is not a folder, and the hub did not provide it: {error}\n"
            f"If this node has no internet, run `{command}` on one that shares its cache"
        ) from None


def download_data(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """Download a data set. Data sets get edited, so the cached copy is used only if the hub does not provide it."""
    try:
        return _fetch(name, "dataset", patterns, revision)
    except UserError as error:
        if not (folder := _from_cache(name, "dataset", patterns, revision)):
            raise UserError(f"the hub did not provide the data set {name}: {error}") from None
        log.info("using the cached copy of the data set %s, as the hub did not provide it: %s", name, error)
        return folder


def _name_and_revision(model: str) -> tuple[str, str | None]:
    name, at, revision = model.partition("@")
    if at and not revision:  # as from a shell variable that is not set
        raise UserError(f"the model {model} lacks its revision: write a branch, a tag or a commit after the @")
    return name, revision or None


def _from_cache(name: str, kind: str, patterns: list[str], revision: str | None) -> Path | None:
    with suppress(OSError, ValueError):
        return Path(
            snapshot_download(name, repo_type=kind, revision=revision, allow_patterns=patterns, local_files_only=True)
        )
    return None


def _fetch(name: str, kind: str, patterns: list[str], revision: str | None) -> Path:
    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        # A download's own first request has no timeout, and would wait for ever on a proxy that stays silent.
        repo_info(name, repo_type=kind, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return Path(snapshot_download(name, repo_type=kind, revision=revision, allow_patterns=patterns))
    except RevisionNotFoundError:
        raise UserError(f"it has no branch, tag or commit named {revision}") from None
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise UserError(str(error).strip().partition("\n")[0]) from None
