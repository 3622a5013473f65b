# This config is a demonstration that trains in minutes on a CPU, on data that comes with it. The model is asked to add
# two one-digit numbers in at most 20 tokens. Training teaches it to answer within that limit, not to add.
run: {dir: runs/quickstart, steps: 6}
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32, micro_batch_tokens: 1024}
parallel: {data: 1}
data: {train: [sums/train.jsonl], eval: [sums/heldout.jsonl]}
task: {truncated_reward: 0.0} # Only a response that finishes with the right answer earns a reward.
rollout: {engine: transformers, prompts_per_step: 4, samples_per_prompt: 8, max_response_tokens: 20}
actor: {lr: 3.0e-5, lr_warmup_steps: 0}
critic: {lr: 2.0e-5, lr_warmup_steps: 0, only_steps: 1}
eval: {every: 3, samples_per_prompt: 4}
