"""The tokenizer of Moonlight and Kimi K2, which come with a tiktoken vocabulary and Python code in its place."""

import ast
import base64
from pathlib import Path

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from megatron_easyppo.weights.json_files import read_json

VOCABULARY = "tiktoken.model"
CODE = "tokenization_*.py"
_KEPT_SETTINGS = ("bos_token", "eos_token", "unk_token", "pad_token", "chat_template", "response_template")


def has_only_tiktoken(folder: Path) -> bool:
    return (folder / VOCABULARY).exists() and not (folder / "tokenizer.json").exists()


def build_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """Build the tokenizer with the model's own splitting pattern. transformers would silently use another model's."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    settings = read_json(folder / "tokenizer_config.json")
    lines = (line.split() for line in (folder / VOCABULARY).read_bytes().splitlines() if line)
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    converter = TikTokenConverter(pattern=_splitting_pattern(folder))
    converter.load_tiktoken_bpe = lambda _: ranks  # it would cache the file by its path
    tokenizer = converter.converted()

    # The code gives every id after the vocabulary's a token, whether or not the config names one.
    named = {int(number): token for number, token in settings["added_tokens_decoder"].items()}
    for number in range(len(ranks), max(named) + 1):
        token = named.get(number, {"content": f"<|reserved_token_{number}|>"})
        tokenizer.add_tokens([AddedToken(token["content"], normalized=False, special=token.get("special", True))])
    kept = {key: settings[key] for key in _KEPT_SETTINGS if key in settings}
    if (template := folder / "chat_template.jinja").exists():
        kept["chat_template"] = template.read_text(encoding="utf-8")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **kept)


def _splitting_pattern(folder: Path) -> str:
    """The regular expression that the code assigns to `pat_str`. The code is parsed, and never run."""
    for path in sorted(folder.glob(CODE)):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Assign([ast.Name("pat_str")], ast.Call(ast.Attribute(ast.Constant("|"), "join"), [choices])):
                    return "|".join(ast.literal_eval(choices))
    raise ValueError(f"{VOCABULARY} needs the pattern (pat_str) from the model's {CODE}, or else a tokenizer.json")
