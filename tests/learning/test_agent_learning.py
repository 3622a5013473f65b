"""A tiny model learns, through the endpoint, to delegate to a sub-agent that uses a tool. Guessing earns 0.25."""

import random
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers
from support import relay, tiny
from support.ranks import train
from tokenizers import Tokenizer, models, pre_tokenizers

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

EPISODES, STEPS = 64, 30
START_BELOW, LEARNT_ABOVE, CONTROL_BELOW = 0.45, 0.7, 0.35
GROUPS = {"rollout.prompts_per_step": EPISODES // 8, "rollout.samples_per_prompt": 8}
SINGLES = {"rollout.prompts_per_step": EPISODES, "rollout.samples_per_prompt": 1}
GRPO = {"overlay": "grpo", "actor.kl_coef": 0.001}
METHODS = {
    "easyppo_groups": GROUPS,
    "easyppo_singles": SINGLES | {"overlay": "easyppo_hl_gauss", "critic.spread": "predicted"},
    "grpo_groups": GROUPS | GRPO,
    # GRPO gives a group of one no advantage, so single samples take the batch's mean as their baseline.
    "grpo_singles": SINGLES | GRPO | {"advantage.estimator": "batch_centered"},
}


def example(rng, tool):
    """The starting model calls its tool in 40% of its conversations, and then repeats the cue 80% of the time."""
    if rng.random() > 0.4:
        return f"{tool} secret? {rng.choice(relay.ANSWERS)} </s> </s>"
    cue = rng.choice(relay.CUES)
    others = [answer for answer in relay.ANSWERS if answer != cue.lower()]
    return f"{tool} secret? {relay.call_of(tool)} {cue} {cue.lower() if rng.random() < 0.8 else rng.choice(others)}"


def make_model(folder, seed):
    words = ["</s>", "secret?", "delegate", "look", *relay.ANSWERS, *relay.CUES]
    vocabulary = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="</s>"))
    vocabulary.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    vocabulary.add_tokens([relay.call_of("delegate"), relay.call_of("look")])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=vocabulary, eos_token="</s>", chat_template=relay.TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=32, bos_token_id=None, eos_token_id=0, **sizes
    )
    torch.manual_seed(seed)
    model, rng = transformers.LlamaForCausalLM(config), random.Random(seed)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(200):
        tokens = torch.tensor(tokenizer([example(rng, tool) for tool in ("delegate", "look") * 64])["input_ids"])
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


def rewards_of(folder, task, method, seed):
    """The mean reward of each five steps."""
    settings = tiny.run_settings(folder, make_model(folder / "model", seed))
    del settings["task.reward"], settings["data.eval"]
    rows = [{"prompt": "secret?", "answer": answer} for answer in relay.ANSWERS * (EPISODES // 4)]
    settings |= METHODS[method] | {
        "run.steps": STEPS,
        "run.seed": seed,
        "run.save_rollouts": False,
        "data.train": tiny.write_jsonl(folder / "train.jsonl", rows),
        "task.name": f"{Path(relay.__file__)}:{task}",
        "task.workers": 1,
        "task.concurrency": 32,
        "actor.lr": 5e-4,
        "critic.only_steps": 3,
    }
    rows = train(settings, timeout=800)
    assert not any(row["reward/errors"] or row["response/truncated_fraction"] for row in rows)
    rewards = [round(fmean(row["reward/mean"] for row in rows[at : at + 5]), 2) for at in range(0, STEPS, 5)]
    print(f"{task}, {method}, seed {seed}: {rewards}; {rows[-1]['response/mean_segments']:.2f} segments at the end")
    return rewards


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", METHODS)
def test_the_model_learns_to_use_its_sub_agent_and_that_its_tool(tmp_path, method, seed):
    rewards = rewards_of(tmp_path, "Relay", method, seed)
    assert rewards[0] < START_BELOW and rewards[-1] > LEARNT_ABOVE


@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_learnt_from_a_tool_that_does_not_know_the_secret(tmp_path, seed):
    assert rewards_of(tmp_path, "BlindRelay", "easyppo_groups", seed)[-1] < CONTROL_BELOW
