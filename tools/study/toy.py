"""The model and the prompts. The model counts carelessly, more so with some strides, and stops at random."""

import json
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

from .rewards import MODULUS, MOST_TERMS

_STRIDES = range(1, 13)
_WORDS = [*map(str, range(MODULUS)), *(f"+{stride}" for stride in _STRIDES), "</s>"]
_END, _HELD_OUT, _STOP_CHANCE = len(_WORDS) - 1, 32, 0.12


def create(folder: Path, layers: int = 2) -> None:
    words = Tokenizer(models.WordLevel({word: token for token, word in enumerate(_WORDS)}, unk_token="</s>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    disable_progress_bar()
    _pretrained(layers).save_pretrained(folder / "model")
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder / "model")

    rows = [{"prompt": f"+{by} {start}", "answer": [start, by]} for by in _STRIDES for start in range(MODULUS)]
    random.Random(0).shuffle(rows)
    for name, part in {"heldout": rows[:_HELD_OUT], "train": rows[_HELD_OUT:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


def _pretrained(layers: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": layers, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(_WORDS), bos_token_id=None, eos_token_id=_END, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=800)
    for _ in range(schedule.total_steps):
        tokens, labels = _examples(64)
        model(tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def _examples(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A term is right with a chance from 0.98 for the first stride to 0.43 for the last, and else random."""
    strides, terms = torch.randint(len(_STRIDES), [count]), [torch.randint(MODULUS, [count])]
    for _ in range(MOST_TERMS + 1):
        careful = torch.rand(count) < 0.98 - 0.05 * strides
        terms.append(torch.where(careful, (terms[-1] + strides + 1) % MODULUS, torch.randint(MODULUS, [count])))
    tokens = torch.stack([MODULUS + strides, *terms], 1)
    stops = torch.rand(tokens.shape) < _STOP_CHANCE
    stops[:, :2] = False
    labels = tokens.masked_fill(stops, _END).masked_fill(stops.cumsum(1) > stops, -100)
    labels[:, :2] = -100
    return tokens, labels
