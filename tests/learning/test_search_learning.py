"""A tiny model learns to look up facts that exist only in a corpus."""

import random

import pytest
import torch
import transformers
from support import tiny
from support.ranks import train
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

KEYS, VALUES = [f"k{n}" for n in range(48)], [f"v{n}" for n in range(16)]
TAGS = [f"<{slash}{name}>" for name in ("search", "information", "answer") for slash in ("", "/")]
HELD_OUT = 16


def make_tokenizer():
    words = ["</s>", "?", *TAGS, *KEYS, *VALUES]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"</?\w+>|\b[kv]\d+"), "removed", invert=True)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


def question(key):
    return f"<search> {key} <answer>"  # it mentions <search>, so the task adds no instruction


def careless_example(rng):
    """The protocol, with a fact that is drawn anew. The query and the answer are each right only half the time."""
    key, value = rng.choice(KEYS), rng.choice(VALUES)
    query, answer = rng.choice([key, rng.choice(KEYS)]), rng.choice([value, rng.choice(VALUES)])
    lookup = f"<search> {query} </search> <information> {query} {value} </information>"
    return f"{question(key)} {lookup} <answer> {answer} </answer>"


@pytest.fixture(scope="module")
def careless_model(tmp_path_factory):
    folder, tokenizer, rng = tmp_path_factory.mktemp("careless"), make_tokenizer(), random.Random(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=0, **sizes)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for _ in range(400):
        tokens = torch.tensor(tokenizer([careless_example(rng) for _ in range(128)])["input_ids"])
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("corpus_has_the_facts", [True, False])
def test_held_out_facts_are_found_only_through_the_search_tool(tmp_path, careless_model, corpus_has_the_facts):
    rng = random.Random(1)
    facts = {key: rng.choice(VALUES) for key in KEYS}
    passages = [
        {"title": key, "text": value if corpus_has_the_facts else rng.choice(VALUES)} for key, value in facts.items()
    ]
    rows = [{"prompt": question(key), "answer": value} for key, value in facts.items()]
    settings = tiny.run_settings(tmp_path, careless_model) | {
        "run.steps": 40,
        "run.save_rollouts": False,
        "data.train": tiny.write_jsonl(tmp_path / "train.jsonl", rows[HELD_OUT:]),
        "data.eval": tiny.write_jsonl(tmp_path / "heldout.jsonl", rows[:HELD_OUT]),
        "task.name": "search",
        "task.corpus": tiny.write_jsonl(tmp_path / "corpus.jsonl", passages),
        "task.max_turns": 2,
        "rollout.prompts_per_step": 16,
        "rollout.samples_per_prompt": 8,
        "rollout.max_response_tokens": 16,
        "actor.lr": 3e-4,
        "critic.only_steps": 3,
        "eval.every": 20,
        "eval.samples_per_prompt": 16,
    }
    del settings["task.reward"]
    scores = [row["eval/heldout/reward"] for row in train(settings) if "eval/heldout/reward" in row]
    print(f"held-out reward at steps 0, 20 and 40: {scores}")
    assert scores[0] < 0.4 and (scores[-1] > 0.6 if corpus_has_the_facts else scores[-1] < 0.2)
