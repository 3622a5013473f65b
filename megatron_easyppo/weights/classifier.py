"""A reward model on disk: a Hugging Face sequence classifier with one output, which transformers itself runs."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from megatron_easyppo.data.chat_template import for_template
from megatron_easyppo.errors import UserError
from megatron_easyppo.hub import cached, download
from megatron_easyppo.weights import contents
from megatron_easyppo.weights.architecture import read_hf_config
from megatron_easyppo.weights.folder import download_weights, fetch_config, has_weights, perhaps_missing
from megatron_easyppo.weights.hf_weights import some_names, weight_files
from megatron_easyppo.weights.json_files import read_as_transformers_does
from megatron_easyppo.weights.tokenizer import TOKENIZER_FILES, VOCABULARY_FILES, load_tokenizer

Messages = list[dict[str, Any]]
Encoding = dict[str, list[int]]  # input_ids, and token_type_ids for a model that has them

_ENCODER_VOCABULARY_FILES = ["vocab.txt", "spm.model", "spiece.model", "sentencepiece.bpe.model"]
_VOCABULARY_FILES = [*VOCABULARY_FILES, *_ENCODER_VOCABULARY_FILES]
_DESCRIPTION_FILES = ["config.json", "chat_template.jinja", *TOKENIZER_FILES, *_ENCODER_VOCABULARY_FILES]
_HUB_FILES = [*_DESCRIPTION_FILES, "additional_chat_templates/*", f"*{contents.ADAPTER_CONFIG}"]
# Trainers and older releases of transformers leave these in a classifier's files, and no score depends on them.
_UNUSED_TENSOR = re.compile(r"^lm_head\.|\.pooler\.|\.(position_ids|inv_freq|masked_bias|attn\.bias|attention\.bias)$")
_QUESTION, _ANSWER = "What is the capital of France?", "It is Paris."
_GLM_CLASS = "Glm4MoeForSequenceClassification"
_REQUIREMENT = "task.reward_model takes a sequence classifier with one output"


class ClassifierFolder:
    def __init__(self, root: Path) -> None:
        """Open the folder without reading its weights or its tokenizer."""
        contents.refuse_adapter(root)
        if not (root / "config.json").is_file():
            raise UserError(f"task.reward_model ({root}) is not a model folder: it has no config.json")
        self.root = root
        self.hf = _read_config(root)
        # Imported on first use, since transformers' model code would add seconds to the start of every command.
        self._auto_class = transformers.AutoModelForSequenceClassification
        if contents.class_name(vars(self.hf)) == _GLM_CLASS and not hasattr(transformers, _GLM_CLASS):
            _register_glm_classifier()
        try:
            with torch.device("meta"):
                # It has the model's modules and shapes, and takes no memory.
                self.outline = self._auto_class.from_config(self.hf, trust_remote_code=False)
        except Exception as error:
            raise UserError(f"transformers cannot build the reward model of {root / 'config.json'}: {error}") from None

    @classmethod
    def find(cls, name: str, with_weights: bool = True) -> "ClassifierFolder":
        """Open a folder, or a hub model as NAME or NAME@REVISION. The hub is asked only if its cache lacks a file."""
        if Path(name).exists():
            return cls(Path(name))
        path = cached(name, _HUB_FILES)
        if path and _is_complete(name, path, with_weights):
            return cls(path)
        # The config comes first, so that an unsuitable model is refused before its weights are fetched.
        folder = cls(download(name, _HUB_FILES))
        if with_weights:
            download_weights(name, commit=folder.root.name)
        return folder

    @classmethod
    def find_config(cls, name: str) -> "ClassifierFolder":
        """Like `find`, but download only a hub model's config files."""
        return cls(Path(name) if Path(name).exists() else fetch_config(name))

    @cached_property
    def parameters(self) -> int:
        return self.outline.num_parameters()

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self.root, _VOCABULARY_FILES)

    @cached_property
    def vocab_size(self) -> int:
        return self.hf.get_text_config().vocab_size

    @cached_property
    def max_tokens(self) -> int | None:
        """The longest input that the model has positions for. None if it declares no limit."""
        positions = getattr(self.hf.get_text_config(), "max_position_embeddings", None)
        if not positions or positions < 0:
            return None
        # RoBERTa and its relatives number their positions from one past the padding token's id.
        embeddings = getattr(self.outline.base_model, "embeddings", None)
        padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        return positions if padding is None else positions - padding - 1

    @property
    def has_fused_attention(self) -> bool:
        """Whether transformers gives it torch's kernel, which holds no matrix of attention scores."""
        return self.outline.config._attn_implementation == "sdpa"

    @property
    def files(self) -> list[Path]:
        """Every file that a score depends on."""
        description = [self.root / name for name in _DESCRIPTION_FILES]
        return [path for path in description if path.exists()] + weight_files(self.root)

    @property
    def fingerprint(self) -> str:
        """A quick hash for comparing the nodes' copies. It covers the sizes of the weight files, not their content."""
        digest = hashlib.sha256()
        for path in self.files:
            digest.update(path.read_bytes() if path.name in _DESCRIPTION_FILES else str(path.stat().st_size).encode())
        return digest.hexdigest()[:16]

    def encode(self, messages: Messages) -> Encoding:
        """The model's input for a conversation, never truncated. The ValueError says why there is none."""
        try:
            encoded = self._tokenize(messages)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the reward model's chat template or tokenizer failed: {error}") from None
        tokens = encoded["input_ids"]
        if not tokens:
            raise ValueError("the conversation has no tokens under the reward model's tokenizer")
        if self.max_tokens and len(tokens) > self.max_tokens:
            raise ValueError(
                f"the conversation has {len(tokens)} tokens, but the reward model takes at most {self.max_tokens}"
            )
        if max(tokens) >= self.vocab_size:
            token = self.tokenizer.convert_ids_to_tokens(max(tokens))
            raise ValueError(f"the reward model has no embedding for its tokenizer's token {token!r}")
        return dict(encoded)

    def _tokenize(self, messages: Messages) -> transformers.BatchEncoding:
        options = {"return_attention_mask": False, "verbose": False}
        if not self.tokenizer.chat_template:
            *earlier, answer = (message.get("content") or "" for message in messages)
            return self.tokenizer("\n\n".join(earlier), answer, **options)
        text = self.tokenizer.apply_chat_template([for_template(message) for message in messages], tokenize=False)
        return self.tokenizer(text, add_special_tokens=False, **options)  # the template writes its own

    def require_usable_template(self) -> None:
        """Raise unless the chat template takes a question with its answer, and shows both to the model."""

        def encoded(question: str, answer: str) -> Encoding:
            try:
                return self.encode([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])
            except ValueError as error:
                raise UserError(f"task.reward_model ({self.root}) cannot score a short answer: {error}") from None

        if encoded(_QUESTION, _ANSWER) in (encoded("Why?", _ANSWER), encoded(_QUESTION, "No.")):
            raise UserError(
                f"the chat template of task.reward_model ({self.root}) leaves out the user's or the assistant's "
                "message, so its scores would not depend on it"
            )

    def load(self, dtype: str) -> "transformers.PreTrainedModel":
        """The model on the CPU. With the dtype "auto", transformers maps the files and reads little of them."""
        weight_files(self.root)  # raises the clearer error if there are none
        try:
            with _quiet_transformers():
                model, report = self._auto_class.from_pretrained(
                    self.root,
                    config=_read_config(self.root),
                    dtype=dtype,
                    trust_remote_code=False,
                    weights_only=True,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,  # so that they are in the report
                )
        except Exception as error:
            raise UserError(
                f"the weights of task.reward_model ({self.root}) cannot be read. They may be damaged, or hold objects "
                f"other than tensors, whose loading could run code. The error was: {str(error).partition('. ')[0]}"
            ) from None
        faults = {
            "lacks tensors that its config.json calls for": report["missing_keys"],
            "holds tensors of other shapes than its config.json calls for": [
                name for name, *_shapes in report["mismatched_keys"]
            ],
            "holds tensors that its config.json does not call for": [
                name for name in report["unexpected_keys"] if not _UNUSED_TENSOR.search(name)
            ],
        }
        for fault, names in faults.items():
            if names:
                raise UserError(f"task.reward_model ({self.root}) {fault}: {some_names(names)}")
        model.config.get_text_config().use_cache = False
        return model.eval().requires_grad_(False)


def _read_config(folder: Path) -> PreTrainedConfig:
    described = read_as_transformers_does(folder / "config.json")
    name = contents.class_name(described)
    if not (name.endswith(contents.REWARD_MODEL_CLASS) and (hasattr(transformers, name) or name == _GLM_CLASS)):
        if name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
            holds = f"a language model ({name}), to which transformers would give a random head"
        elif name:
            holds = f"a {name}, which is not one of transformers' sequence classifiers"
        else:
            holds = "a model whose config.json does not name its class under `architectures`"
        raise UserError(f"{folder} holds {holds}; {_REQUIREMENT}")
    try:
        if described.get("quantization_config"):
            raise ValueError("a job does not load a quantized reward model: serve it with vLLM, and give its URL")
        hf = read_hf_config(folder, described)
    except Exception as error:  # transformers' own checks raise many types
        raise UserError(f"{folder / 'config.json'}: {error}") from None
    if hf.num_labels != 1:
        raise UserError(f"{folder} holds a classifier with {hf.num_labels} outputs ({name}); {_REQUIREMENT}")
    return hf


@cache
def _register_glm_classifier() -> None:
    """Give transformers a sequence classifier for GLM-4.5, with the head that it gives every other decoder."""
    from transformers.modeling_layers import GenericForSequenceClassification
    from transformers.models.glm4_moe import Glm4MoeConfig, Glm4MoePreTrainedModel

    # transformers converts a checkpoint's experts only for the classes of its own modules.
    attributes = {"__module__": Glm4MoePreTrainedModel.__module__}
    classifier = type(_GLM_CLASS, (GenericForSequenceClassification, Glm4MoePreTrainedModel), attributes)
    transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING._extra_content[Glm4MoeConfig] = classifier


def _is_complete(name: str, cached_folder: Path, with_weights: bool) -> bool:
    """Whether the cache has all the needed files. Another tool or an interrupted download may have left only some."""
    has_config = (cached_folder / "config.json").exists()
    has_vocabulary = any((cached_folder / file).exists() for file in _VOCABULARY_FILES)
    may_lack_template = set(perhaps_missing(name, cached_folder)) - {"generation_config.json"}
    return has_config and has_vocabulary and not may_lack_template and (not with_weights or has_weights(cached_folder))


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hide transformers' progress bar, and its table of the faults that our own error names."""
    settings = transformers.utils.logging
    verbosity, shows_progress = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity_error()
    settings.disable_progress_bar()
    try:
        yield
    finally:
        settings.set_verbosity(verbosity)
        if shows_progress:
            settings.enable_progress_bar()
