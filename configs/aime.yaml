# The paper's AIME setting, for one node of 8 H100s. The algorithm's settings are the defaults.
# docs/data.md says where the data comes from. "Ours" marks what the paper and its code do not give.
run: {dir: runs/aime, steps: 300}
model:
  path: Qwen/Qwen3.5-9B-Base
  micro_batch_tokens: 10240 # ours
  recompute_layers: 14 # ours: the fewest of its 32 that fit on H100s
parallel: {tensor: 2} # ours
data: {max_prompt_tokens: 2048}
task: {name: math, math_rule: dapo, reward_range: [-1, 1]}
rollout: {prompts_per_step: 32, samples_per_prompt: 16, max_response_tokens: 8192}
eval: {every: 5, samples_per_prompt: 32, top_p: 0.7}
