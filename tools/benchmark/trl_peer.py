"""Times TRL 1.12.0's PPO trainer on the task in its standard input. It runs in an environment of its own."""

import json
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from trl.experimental.ppo import PPOConfig, PPOTrainer


def main() -> None:
    task = json.load(sys.stdin)
    tokenizer = AutoTokenizer.from_pretrained(task["model"], padding_side="left")
    if tokenizer.pad_token_id in (None, tokenizer.eos_token_id):  # TRL takes a response to end before its first pad
        tokenizer.pad_token = tokenizer.unk_token
    policy, reference = (AutoModelForCausalLM.from_pretrained(task["model"], dtype=torch.float32) for _ in range(2))
    critic = AutoModelForSequenceClassification.from_pretrained(task["model"], num_labels=1, dtype=torch.float32)
    # TRL needs a reward model. With one layer and a width of 8, it takes neither time nor memory.
    sizes = {
        "num_hidden_layers": 1,
        "intermediate_size": 8,
        "hidden_size": 8,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    empty = type(critic)(type(critic.config)(vocab_size=critic.config.vocab_size, num_labels=1, **sizes))

    responses, longest = task["responses_per_step"], max(map(len, task["prompts"])) + task["max_response_tokens"]
    fitting = [n for n in range(1, responses + 1) if not responses % n and n * longest <= task["micro_batch_tokens"]]
    micro_batch = max(fitting, default=1)
    config = PPOConfig(
        output_dir=str(Path(task["result"]).with_suffix("")),
        total_episodes=len(task["prompts"]),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=responses // micro_batch,
        local_rollout_forward_batch_size=min(responses, 64),
        num_ppo_epochs=1,
        num_mini_batches=1,
        response_length=task["max_response_tokens"],
        temperature=task["temperature"],
        kl_coef=task["kl_coef"],
        stop_token="eos",
        learning_rate=0.0,
        use_cpu=not torch.cuda.is_available(),
        bf16=task["bf16"],
        gradient_checkpointing=False,
        num_sample_generations=0,
        save_strategy="no",
        report_to="none",
    )
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    data = Dataset.from_dict({"input_ids": task["prompts"]})
    trainer = PPOTrainer(
        config, tokenizer, policy, reference, empty, data, critic, eval_dataset=data, callbacks=[Clock()]
    )
    # In our order, and not shuffled, so that each step has the same prompts as ours.
    trainer.dataloader = torch.utils.data.DataLoader(data, responses, collate_fn=trainer.data_collator)
    trainer.train()
    Path(task["result"]).write_text(json.dumps({"step, s": [end - start for start, end in pairwise(ends)]}))


if __name__ == "__main__":
    main()
