"""A model on disk: an HF folder, a converted folder or a checkpoint. Each has config.json and the tokenizer on top."""

import hashlib
import json
import logging
import re
from codecs import BOM_UTF8
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from megatron_easyppo.errors import UserError
from megatron_easyppo.hub import HubUnavailable, cache_knows, cached, download
from megatron_easyppo.weights import contents
from megatron_easyppo.weights.architecture import Architecture
from megatron_easyppo.weights.block_fp8 import without_quantization
from megatron_easyppo.weights.hf_weights import HuggingFaceWeights
from megatron_easyppo.weights.json_files import read_json
from megatron_easyppo.weights.partial import Base, WeightsOverBase
from megatron_easyppo.weights.storage import MegatronWeights, StoredWeights
from megatron_easyppo.weights.table import Row
from megatron_easyppo.weights.tokenizer import TOKENIZER_FILES, VOCABULARY_FILES, end_of_turn_token, load_tokenizer

# Marks a folder in Megatron's format, and holds whatever is not a tensor.
MANIFEST = "checkpoint.json"
FORMAT_VERSION = 1
SEPARATE_CRITIC = "critic_model"  # an entry of the manifest
TENSOR_PREFIX = "tensor_prefix"  # an entry of the manifest, or of its separate critic
BASES = "bases"  # an entry of the manifest: a `Base` for each model that has frozen weights
VALUE_BINS = "value_bins"  # an entry of the manifest, or of an exported critic's config.json

log = logging.getLogger(__name__)

# We never run these. They go into exports for other tools, which a config's auto_map sends to them.
_CODE_FILES = ["configuration_*.py", "modeling_*.py", "tokenization_*.py"]
_DESCRIPTION_FILES = [
    *TOKENIZER_FILES,
    "config.json",
    "generation_config.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "*processor_config.json",
    *_CODE_FILES,
]
# What is fetched of a hub model before its weights.
_HUB_FILES = [*_DESCRIPTION_FILES, f"*{contents.ADAPTER_CONFIG}"]


class ModelFolder:
    _read_architecture = Architecture.read

    def __init__(self, path: Path, critic: bool = False) -> None:
        """With `critic`, open the model that a critic starts from, which is the folder's own critic if it has one."""
        contents.refuse_adapter(path)
        if not (path / "config.json").is_file():
            raise UserError(f"{path} is not a model folder: it has no config.json")
        self.root, self.manifest = path, _read_manifest(path)
        # A checkpoint describes its critic separately if that did not begin as a copy of the actor.
        self.is_separate_critic = critic and SEPARATE_CRITIC in (self.manifest or {})
        self.path = path / "critic" if self.is_separate_critic else path
        self.architecture = self._read_architecture(self.path, is_checkpoint="step" in (self.manifest or {}))
        # Held in memory, because a run saves these for days, and the folder may be gone by then.
        files = [file for pattern in _DESCRIPTION_FILES for file in self.path.glob(pattern)]
        self._description = {file.relative_to(self.path): file.read_bytes().removeprefix(BOM_UTF8) for file in files}
        generation = self.path / "generation_config.json"
        self._generation_config = read_json(generation) if generation.exists() else {}
        self._config = read_json(self.path / "config.json")
        if self.architecture.fp8_block:  # every copy that we write holds dequantized weights
            plain = json.dumps(without_quantization(self._config), indent=2) + "\n"
            self._description[Path("config.json")] = plain.encode()
        holds_critic = "critic" in self.manifest if self.manifest else contents.is_classifier(self._config)
        self.has_value_head = critic and holds_critic
        self.value_bins = tuple((self.manifest or self._config).get(VALUE_BINS, ())) if self.has_value_head else ()
        base = (self.manifest or {}).get(BASES, {}).get("critic" if self.has_value_head else "actor")
        self.base = Base.read(base) if base else None  # only if the folder lacks the model's frozen weights
        if not critic:
            contents.require_language_model(path, self._config)
        elif not self.manifest:
            contents.require_critic(path, self._config, len(self.value_bins))

    @classmethod
    def find(cls, name: str, critic: bool = False, with_weights: bool = True) -> "ModelFolder":
        """Open a folder, or a hub model as NAME or NAME@REVISION. The hub is asked only if its cache lacks a file."""
        if Path(name).exists():
            return cls(Path(name), critic)
        path = cached(name, _HUB_FILES)
        if not (path and _can_be_loaded(path, with_weights)):
            return cls._download(name, critic, with_weights)
        if unknown := perhaps_missing(name, path):
            try:
                return cls._download(name, critic, with_weights)
            except HubUnavailable as error:
                if unknown != ["generation_config.json"]:
                    raise UserError(
                        f"the cached {name} lacks {' and '.join(unknown)}, so its prompts could be wrong, and {error}\n"
                        f"If the model has no such file, give the cache's folder in the place of its name: {path}"
                    ) from None
                log.warning(
                    "using the cached %s without %s, as the hub cannot be asked whether the model has such a file",
                    *(name, unknown[0]),
                )
        return cls(path, critic)

    @classmethod
    def _download(cls, name: str, critic: bool, with_weights: bool) -> "ModelFolder":
        # The config comes first, so that an unsupported model is refused before its weights are fetched.
        folder = cls(download(name, _HUB_FILES), critic)
        if with_weights:
            download_weights(name, commit=folder.path.name)
        return folder

    @cached_property
    def rows(self) -> list[Row]:
        architecture = self.architecture
        return architecture.critic_rows(self.value_bins) if self.has_value_head else architecture.policy_rows()

    @cached_property
    def weights(self) -> StoredWeights:
        if self.manifest is None:
            lacks_bias = self.has_value_head and not contents.head_has_bias(self._config)
            return HuggingFaceWeights(self.path, self.rows, self.architecture, zero_head_bias=lacks_bias)
        if not self.base:
            return self.saved_weights
        base = self.base_folder.weights
        return WeightsOverBase(self.saved_weights, base, self.base.trainable, self.rows, self.manifest["dtype"])

    @cached_property
    def saved_weights(self) -> MegatronWeights:
        """The weights that a folder in Megatron's format holds itself, without any from its base model."""
        beside = self.path if self.is_separate_critic else self.root / "actor"
        return MegatronWeights(
            self.root / ("critic" if self.has_value_head else "actor"),
            [beside / name for name in self._entries.get("untrained", ())],
            self._entries.get("stacked_experts", False),
        )

    @cached_property
    def base_folder(self) -> "ModelFolder":
        """The model with the frozen weights, from where the run read it. Set it if that model has moved."""
        assert self.base
        if not (name := self.base.path if Path(self.base.path).exists() else self.base.hub_name):
            raise UserError(
                f"the checkpoint {self.root} holds only the trained weights, and the model with its frozen weights is "
                f"no longer at {self.base.path}. Put that model or a link to it there, or export the checkpoint with "
                "`megatron-easyppo convert --base MODEL`"
            )
        return ModelFolder.find(name, self.is_separate_critic)

    @property
    def hub_name(self) -> str | None:
        """The model's name as ORG/NAME@COMMIT, or None unless this is a folder in the hub's cache."""
        found = re.search(r"/models--([^/]+)/snapshots/(\w+)$", str(self.root))
        return f"{found[1].replace('--', '/')}@{found[2]}" if found else None

    @property
    def tensor_prefix(self) -> str:
        """How the names of the decoder's tensors began in the HF model, and so how they begin in an export."""
        if self.manifest is None:
            assert isinstance(self.weights, HuggingFaceWeights)
            return self.weights.prefix
        return self._entries.get(TENSOR_PREFIX, self.architecture.family.prefix)

    @property
    def _entries(self) -> dict[str, Any]:
        """What the manifest records of this model."""
        assert self.manifest
        return self.manifest[SEPARATE_CRITIC] if self.is_separate_critic else self.manifest

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the first layer's input projection alone, the same in either format. Checkpoints record it."""
        if self.architecture.is_foreign:  # it is never resumed, and only compared between nodes
            return hashlib.sha256(self._description[Path("config.json")]).hexdigest()[:16]
        if self.base:  # the last bits of a merged adapter differ between processors
            return self.base_folder.fingerprint
        _embedding, _norm, first_projection, *_ = self.rows
        tensor = self.weights.read(first_projection.key)
        return hashlib.sha256(tensor.float().numpy().tobytes()).hexdigest()[:16]

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self.path)

    @cached_property
    def vocab_size(self) -> int:
        """The policy chooses among ids below this. Embedding rows beyond the tokenizer's are not tokens."""
        return min(self.architecture.hf.vocab_size, max(self.tokenizer.get_vocab().values()) + 1)

    @cached_property
    def stop_tokens(self) -> list[int]:
        """Every declared end-of-sequence token, and the chat template's end of a turn, which fine-tunes often omit."""
        declared = [self.tokenizer.eos_token_id, getattr(self.architecture.hf, "eos_token_id", None)]
        declared += [self._generation_config.get("eos_token_id"), end_of_turn_token(self.tokenizer)]
        ids = {token for entry in declared for token in (entry if isinstance(entry, list) else [entry])}
        if not all(isinstance(token, int | None) for token in ids):
            raise UserError(
                f"{self.path / 'generation_config.json'}: eos_token_id must be a token id or a list of them"
            )
        if not (usable := sorted(token for token in ids if token is not None and token < self.vocab_size)):
            raise UserError(f"{self.path} declares no end-of-sequence token, so no response could finish")
        return usable

    def files_that_differ(self, other: "ModelFolder") -> list[str]:
        """The names of the configs, tokenizer files and chat templates that differ between the two models."""
        ours, theirs = self._description, other._description
        names = (name for name in ours.keys() | theirs.keys() if not any(map(name.match, _CODE_FILES)))
        return sorted(str(name) for name in names if ours.get(name) != theirs.get(name))

    def copy_description(self, destination: Path) -> None:
        """Write the configs, the tokenizer and the chat template, unchanged except for any byte-order mark."""
        for name, content in self._description.items():
            (destination / name).parent.mkdir(exist_ok=True)
            (destination / name).write_bytes(content)


class AnyModelFolder(ModelFolder):
    """A model that is only sampled, and so need not belong to a family that we can train."""

    _read_architecture = Architecture.read_any


def write_manifest(folder: Path, **content: Any) -> None:
    (folder / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n")


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    if not (folder / MANIFEST).exists() and not (folder / "actor").exists():
        return None
    manifest = read_json(folder / MANIFEST)
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise UserError(f"{folder} has format version {version}; this release reads version {FORMAT_VERSION}")
    return manifest


def fetch_config(name: str) -> Path:
    """The cache's folder of a hub model, with at least the files that say what the model is."""
    files = ["config.json", f"*{contents.ADAPTER_CONFIG}"]
    folder = cached(name, files)
    return folder if folder and (folder / "config.json").exists() else download(name, files)


def download_weights(name: str, commit: str) -> None:
    for weights in ("model*.safetensors*", "pytorch_model*.bin*"):
        if any(download(name, [weights], commit).glob(weights)):
            return


def perhaps_missing(name: str, cached_folder: Path) -> list[str]:
    """The optional files that a cached model lacks and that the hub may have.

    Without these files a model still loads, but with other stop tokens or no chat template.
    """
    wanted, tokenizer = ["generation_config.json", "tokenizer_config.json"], cached_folder / "tokenizer_config.json"
    if not (tokenizer.exists() and "chat_template" in read_json(tokenizer)):
        wanted.append("chat_template.jinja")
    return [file for file in wanted if not cache_knows(name, file)]


def _can_be_loaded(cached_folder: Path, with_weights: bool) -> bool:
    """Whether the cache has the essential files. Another tool or an interrupted download may have left only some."""
    present = {path.name for path in cached_folder.iterdir() if path.exists()}
    if "config.json" not in present or present.isdisjoint(VOCABULARY_FILES):
        return False
    return not with_weights or has_weights(cached_folder)


def has_weights(cached_folder: Path) -> bool:
    present = {path.name for path in cached_folder.iterdir() if path.exists()}
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (index := f"{name}.index.json") in present:
            return present.issuperset(read_json(cached_folder / index)["weight_map"].values())
        if name in present:
            return True
    return False
