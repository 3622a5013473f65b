# This config is the EasyPPO paper's AIME experiment, which trains Qwen3.5-9B-Base on mathematics, for one node of 8
# H100s. The algorithm's settings are the defaults. Add data.train and data.eval; docs/data.md says where to get them.
# A value marked "our choice" is given neither in the paper nor in its code.
run: {dir: runs/aime, steps: 300}
model:
  path: Qwen/Qwen3.5-9B-Base
  micro_batch_tokens: 10240 # our choice
  recompute_layers: 14 # our choice: the fewest of the model's 32 layers with which the job fits on H100s
parallel: {tensor: 2} # our choice
data: {max_prompt_tokens: 2048}
task: {name: math, math_rule: dapo, reward_range: [-1, 1]}
rollout: {prompts_per_step: 32, samples_per_prompt: 16, max_response_tokens: 8192}
eval: {every: 5, samples_per_prompt: 32, top_p: 0.7}
