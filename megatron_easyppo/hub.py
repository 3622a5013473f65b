"""Downloads from the Hugging Face hub, through its cache."""

import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

from megatron_easyppo.errors import UserError


def download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    return _snapshot(
        name, "model", patterns, revision, f"the model {name} is not a folder, and the hub did not provide it"
    )


def download_data(name: str, patterns: list[str], revision: str | None = None) -> Path:
    return _snapshot(name, "dataset", patterns, revision, f"the hub did not provide the data set {name}")


def _snapshot(name: str, kind: str, patterns: list[str], revision: str | None, failure: str) -> Path:
    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        return Path(snapshot_download(name, repo_type=kind, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{failure}: {reason}") from None
