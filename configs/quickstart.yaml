# One-digit sums under a 20-token limit, in minutes on a CPU. The model learns to answer briefly, not to add.
run: {dir: runs/quickstart, steps: 6}
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32, micro_batch_tokens: 1024}
parallel: {data: 1}
data: {train: [sums/train.jsonl], eval: [sums/heldout.jsonl]}
task: {truncated_reward: 0.0} # only a finished, right answer earns a reward
rollout: {engine: transformers, prompts_per_step: 4, samples_per_prompt: 8, max_response_tokens: 20}
actor: {lr: 3.0e-5, lr_warmup_steps: 0}
critic: {lr: 2.0e-5, lr_warmup_steps: 0, only_steps: 1}
eval: {every: 3, samples_per_prompt: 4}
