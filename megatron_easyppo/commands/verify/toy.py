"""A tiny random model, prompts and a reward, made on the spot: a cluster's nodes may have no internet."""

import json
from pathlib import Path
from string import ascii_lowercase

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

_WORDS = ["<end>", *ascii_lowercase]


def create(folder: Path) -> list[str]:
    """Write the model, prompts and reward to `folder`, and return the overrides of a run on them.

    That run's updates are large enough for stale weights in the sampler to show.
    """
    words = Tokenizer(models.WordLevel({word: token for token, word in enumerate(_WORDS)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # Every FP8 recipe accepts these widths, also when they are halved.
    widths = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 128}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model("qwen3", **widths, **counts, tie_word_embeddings=True, eos_token_id=0)
    torch.manual_seed(0)
    disable_progress_bar()
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=_WORDS[0]).save_pretrained(folder / "model")

    rows = [{"prompt": " ".join(ascii_lowercase[:length]), "answer": "a"} for length in range(1, 9)]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text("def compute_score(solution_str, **_): return float('a' in solution_str)\n")
    return [
        f"model.path={folder / 'model'}",
        f"data.train={folder / 'prompts.jsonl'}",
        f"task.reward={folder / 'reward.py'}",
        "data.max_prompt_tokens=16",
        "rollout.samples_per_prompt=8",
        "rollout.max_response_tokens=16",
        "actor.filter_truncated=false",
        "critic.only_steps=0",
        *(f"{model}.{setting}" for model in ("actor", "critic") for setting in ("lr=1e-3", "lr_warmup_steps=0")),
    ]
