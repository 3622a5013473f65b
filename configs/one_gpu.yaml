# This config trains a small model, Qwen3-0.6B, on one GPU with 40 GB of memory or more. Add your own data.train.
run: {dir: runs/one_gpu}
model: {path: Qwen/Qwen3-0.6B}
parallel: {data: 1}
data: {max_prompt_tokens: 1024}
rollout: {prompts_per_step: 16, samples_per_prompt: 8, max_response_tokens: 3072}
eval: {samples_per_prompt: 4}
