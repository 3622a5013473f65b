"""A tiny model learns from one reward at the end of up to 50 turns, which do not fit in its context."""

from statistics import fmean

import pytest
import torch
import transformers
from support import tiny
from support.ranks import train
from support.tasks import CHATTER
from support.toy_tasks import Echo
from tokenizers import Tokenizer, models, pre_tokenizers

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

LENGTHS, EPISODES, STEPS, POSITIONS = range(3, 51), 32, 40, 32
LEARNT = 0.7  # the mean reward of the last five steps, where chance earns 0.5
GROUPS = {"rollout.prompts_per_step": EPISODES // 8, "rollout.samples_per_prompt": 8}
SINGLES = {"rollout.prompts_per_step": EPISODES, "rollout.samples_per_prompt": 1}
METHODS = {
    "easyppo": GROUPS,
    "single": SINGLES | {"overlay": "easyppo_hl_gauss", "critic.spread": "predicted"},
    "grpo": GROUPS | {"overlay": "grpo", "actor.kl_coef": 0.001},
}


def echo_settings(folder, seed):
    """A prompt is one word, which names the episode's length."""
    words = ["</s>", *Echo.stop, *Echo.cues, *(f"n{length}" for length in LENGTHS)]
    vocabulary = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="</s>"))
    vocabulary.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="</s>").save_pretrained(
        folder / "model"
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=len(words), max_position_embeddings=POSITIONS, bos_token_id=None, eos_token_id=0, **sizes
    )
    torch.manual_seed(seed)
    model, rng = transformers.LlamaForCausalLM(config), torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for _ in range(60):  # it learns to give some reply, and nothing about which
        tokens = torch.randint(len(Echo.stop), [32, POSITIONS], generator=rng) + 1
        tokens[:, 2::2] += len(Echo.stop)
        tokens[:, 0] = torch.randint(len(words) - len(LENGTHS), len(words), [32], generator=rng)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "model")

    settings = tiny.run_settings(folder, folder / "model")
    del settings["task.reward"], settings["data.eval"]
    return settings | {
        "run.steps": STEPS,
        "run.seed": seed,
        "run.save_rollouts": False,
        "data.train": tiny.write_jsonl(folder / "train.jsonl", [{"prompt": f"n{n}", "answer": n} for n in LENGTHS]),
        "task.name": CHATTER.replace("Chatter", "Echo"),
        "task.workers": 1,
        "task.max_turns": max(LENGTHS),
        "task.max_turn_tokens": 1,
        "task.max_observation_tokens": 1,
        "task.max_context_tokens": POSITIONS,
        "rollout.max_response_tokens": 2 * max(LENGTHS),
        "actor.lr": 2e-3,
        "critic.only_steps": 3,
    }


def mean_of(name, rows):
    return fmean(row[name] for row in rows)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", METHODS)
def test_a_delayed_reward_is_learnt_across_compactions(tmp_path, method, seed):
    rows = train(echo_settings(tmp_path, seed) | METHODS[method], timeout=800)
    rewards = [round(mean_of("reward/mean", rows[start : start + 5]), 3) for start in range(0, STEPS, 5)]
    print(f"{method}, seed {seed}: {rewards} in fives of steps, {mean_of('response/mean_segments', rows):.1f} segments")
    assert (
        max(row["response/max_turns"] for row in rows) == max(LENGTHS) and mean_of("response/mean_segments", rows) > 1.5
    )
    assert rewards[0] < 0.6 and rewards[-1] > LEARNT


def test_a_control_whose_reward_reaches_only_the_last_turn_misses_that_threshold(tmp_path):
    rows = train(echo_settings(tmp_path, 0) | GROUPS | {"advantage.gamma": 0.0}, timeout=800)
    print(f"without credit for earlier turns: {mean_of('reward/mean', rows[-5:]):.3f}")
    assert mean_of("reward/mean", rows[-5:]) < LEARNT


@pytest.mark.parametrize("seed", range(3))
def test_the_predicted_spread_comes_near_that_of_a_group(tmp_path, seed):
    """The actor stands still, so an episode of n turns has the spread of a mean of n fair draws."""
    critic_alone = GROUPS | {"overlay": "easyppo_hl_gauss", "critic.only_steps": STEPS}
    rows = train(echo_settings(tmp_path, seed) | critic_alone, timeout=800)
    first, last = (mean_of("critic/spread_error", part) for part in (rows[:1], rows[-12:]))
    predicted, exact = mean_of("critic/predicted_spread", rows[-12:]), fmean(0.5 / n**0.5 for n in LENGTHS)
    print(f"seed {seed}: error from {first:.3f} to {last:.3f}; predicted {predicted:.3f}, exactly {exact:.3f}")
    assert last < first / 3 and predicted == pytest.approx(exact, rel=0.3)
