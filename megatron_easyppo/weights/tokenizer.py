"""A model's tokenizer, and the token with which its chat template ends the model's turn."""

import re
from pathlib import Path

import transformers
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from megatron_easyppo.errors import UserError
from megatron_easyppo.weights import tiktoken_vocabulary
from megatron_easyppo.weights.json_files import read_as_transformers_does

VOCABULARY_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json", tiktoken_vocabulary.VOCABULARY]
TOKENIZER_FILES = [
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    tiktoken_vocabulary.CODE,
]

_SPACE_TOKENS = {"Ġ", "▁"}  # as byte-level and SentencePiece vocabularies spell a space
_SAMPLE_TEXT = "what is the sum of 3 and 4"
_QUESTION, _ANSWER = "what-the-user-asked", "what-the-model-wrote"


def load_tokenizer(folder: Path, vocabulary_files: list[str] = VOCABULARY_FILES) -> PreTrainedTokenizerBase:
    # Given no vocabulary, transformers builds an empty tokenizer without complaint.
    if not any((folder / name).exists() for name in vocabulary_files):
        raise UserError(f"{folder} has no tokenizer: expected one of {', '.join(vocabulary_files)}")
    try:
        if tiktoken_vocabulary.has_only_tiktoken(folder):
            tokenizer = tiktoken_vocabulary.build_tokenizer(folder)
        else:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        for path in (folder / name for name in TOKENIZER_FILES):
            if path.suffix == ".json" and path.exists():
                read_as_transformers_does(path)  # raises an error that names the file, if this one is at fault
        raise UserError(f"the tokenizer in {folder} cannot be loaded: {error}") from None
    if not isinstance(tokenizer.model_max_length, int | float):
        raise UserError(f"{folder / 'tokenizer_config.json'}: model_max_length must be a number")
    if isinstance(tokenizer.chat_template, str):  # an editor's byte-order mark would begin every prompt
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    if (template := folder / "chat_template.jinja").exists() and not tokenizer.chat_template:
        raise UserError(f"{template} is empty: restore it, or delete it if the model has no chat template")
    _require_round_trip(tokenizer, folder)
    return tokenizer


def end_of_turn_token(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The added token that the chat template writes straight after the model's message, if there is one."""
    exchange = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
    added = {text: token for text, token in tokenizer.get_added_vocab().items() if text.strip()}
    # Some templates write nothing after the last message, and end a turn by beginning the user's next one.
    for messages in (exchange, [*exchange, exchange[0]]):
        try:
            rendered = tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:  # there is no template, or it does not take such a conversation
            return None
        opening, _, closing = rendered.partition(_QUESTION)[2].partition(_ANSWER)
        for tag in re.findall(r"<(\w+)>", opening):  # a tag around the message, such as <answer>, is part of the turn
            closing = closing.replace(f"</{tag}>", "")
        if matches := [text for text in added if closing.lstrip().startswith(text)]:
            return added[max(matches, key=len)]
    return None


def _require_round_trip(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Raise if encoding and decoding a sample text loses its words.

    transformers may build a tokenizer from its class's rules, which need not fit the vocabulary in the files.
    A tokenizer may normalise letter case, Unicode and spacing, and may have a small alphabet. It must keep words apart.
    """
    vocabulary = tokenizer.get_vocab()
    if _SPACE_TOKENS.isdisjoint(vocabulary):
        return
    text = "".join(character for character in _SAMPLE_TEXT if character == " " or character in vocabulary)
    decoded = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False))
    if decoded.casefold().split() != text.split():
        raise UserError(
            f"the tokenizer in {folder} loses text: {type(tokenizer).__name__} of transformers "
            f"{transformers.__version__} turns {text!r} into {decoded!r}. Set tokenizer_class to "
            '"PreTrainedTokenizerFast" in tokenizer_config.json, so that tokenizer.json is used as it is. '
            "If that does not help, copy the tokenizer's files from the original model again"
        )
