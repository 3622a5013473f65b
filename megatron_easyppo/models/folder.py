"""A model on disk: an HF folder, a converted folder or a checkpoint. Each has config.json and the tokenizer on top."""

import hashlib
import json
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from megatron_easyppo.errors import UserError
from megatron_easyppo.models.architecture import Architecture
from megatron_easyppo.models.storage import HuggingFaceWeights, MegatronWeights, StoredWeights

# Marks a folder in Megatron's format, and holds whatever is not a tensor.
MANIFEST = "checkpoint.json"
FORMAT_VERSION = 1

_VOCABULARY_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
_DESCRIPTION_FILES = [
    *_VOCABULARY_FILES,
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*",
]


class ModelFolder:
    def __init__(self, path: Path) -> None:
        if not (path / "config.json").is_file():
            raise UserError(f"{path} is not a model folder: it has no config.json")
        self.path = path
        self.manifest = _read_manifest(path)
        self.architecture = Architecture.read(path)
        # Held in memory, because a run saves these for days, and the folder may be gone by then.
        files = [file for pattern in _DESCRIPTION_FILES for file in path.glob(pattern)]
        self._description = {file.relative_to(path): file.read_bytes() for file in files}
        generation = path / "generation_config.json"
        self._generation_config = read_json(generation) if generation.exists() else {}

    @classmethod
    def find(cls, name: str) -> "ModelFolder":
        """A folder, or a hub name, which is downloaded."""
        if Path(name).exists():
            return cls(Path(name))
        if not sys.stderr.isatty():
            disable_progress_bars()
        try:
            # The config comes first, so that an unsupported model is refused before its weights are fetched.
            folder = cls(Path(snapshot_download(name, allow_patterns=_DESCRIPTION_FILES)))
            for weights in ("model*.safetensors*", "pytorch_model*.bin*"):
                snapshot_download(name, revision=folder.path.name, allow_patterns=weights)
                if any(folder.path.glob(weights)):
                    break
        except UserError:
            raise
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"the model {name} is not a folder, and the hub did not provide it: {reason}") from None
        return folder

    @cached_property
    def weights(self) -> StoredWeights:
        """The policy's."""
        if self.manifest is not None:
            return MegatronWeights(self.path / "actor", self.manifest.get("untrained", ()))
        family = self.architecture.family
        return HuggingFaceWeights(self.path, family.policy_rows(self.architecture.hf), family.untrained)

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart, fine-tunes included, wherever and in whichever format they are stored."""
        _embedding, _norm, first_projection, *_ = self.architecture.family.body_rows(self.architecture.hf)
        tensor = self.weights.read(first_projection.key)
        return hashlib.sha256(tensor.float().numpy().tobytes()).hexdigest()[:16]

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        # Given no vocabulary, transformers builds an empty tokenizer without complaint.
        if not any((self.path / name).exists() for name in _VOCABULARY_FILES):
            raise UserError(f"{self.path} has no tokenizer: expected one of {', '.join(_VOCABULARY_FILES)}")
        try:
            return AutoTokenizer.from_pretrained(self.path, trust_remote_code=False)
        except Exception as error:
            raise UserError(f"the tokenizer in {self.path} cannot be loaded: {error}") from None

    @cached_property
    def vocab_size(self) -> int:
        """The policy chooses among ids below this. Embedding rows beyond the tokenizer's are not tokens."""
        return min(self.architecture.hf.vocab_size, max(self.tokenizer.get_vocab().values()) + 1)

    @cached_property
    def stop_tokens(self) -> list[int]:
        declared = [self.tokenizer.eos_token_id, self.architecture.hf.eos_token_id]
        declared.append(self._generation_config.get("eos_token_id"))
        ids = {token for entry in declared for token in (entry if isinstance(entry, list) else [entry])}
        if not all(isinstance(token, int | None) for token in ids):
            raise UserError(
                f"{self.path / 'generation_config.json'}: eos_token_id must be a token id or a list of them"
            )
        if not (usable := sorted(token for token in ids if token is not None and token < self.vocab_size)):
            raise UserError(f"{self.path} declares no end-of-sequence token, so no response could finish")
        return usable

    def files_that_differ(self, other: "ModelFolder") -> list[str]:
        """Among the configs, tokenizer files and chat templates."""
        ours, theirs = self._description, other._description
        return sorted(str(name) for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name))

    def copy_description(self, destination: Path) -> None:
        """Write everything but the weights, byte for byte: configs, tokenizer and chat template."""
        for name, content in self._description.items():
            (destination / name).parent.mkdir(exist_ok=True)
            (destination / name).write_bytes(content)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def write_manifest(folder: Path, **content: Any) -> None:
    (folder / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n")


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    if not (folder / MANIFEST).exists() and not (folder / "actor").exists():
        return None
    manifest = read_json(folder / MANIFEST)
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise UserError(f"{folder} has format version {version}; this release reads version {FORMAT_VERSION}")
    return manifest
