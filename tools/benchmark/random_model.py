"""Random models of any size, which need no download."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast


def create_model(folder: Path, words: int, layers: int, width: int, head_size: int) -> str:
    """Shaped as Qwen3-1.7B is. Its words are w0, which ends a response, w1 and so on. Returns the setting for it."""
    vocabulary = Tokenizer(models.WordLevel({f"w{token}": token for token in range(words)}, unk_token="w1"))
    vocabulary.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "head_dim": head_size, "vocab_size": words}
    heads = {"num_attention_heads": width // head_size, "num_key_value_heads": width // head_size // 2}
    config = AutoConfig.for_model(
        "qwen3", **sizes, **heads, num_hidden_layers=layers, tie_word_embeddings=True, eos_token_id=0
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="w0").save_pretrained(folder)
    return f"model.path={folder}"
