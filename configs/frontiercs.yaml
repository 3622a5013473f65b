# The paper's Frontier-CS setting, for two nodes of 8 H100s. docs/data.md says where the data comes from.
# "Unconfirmed" is from the authors' Dr. GRPO config for this task, and "ours" is in no source.
# The algorithm's other settings are the defaults, which the sources confirm for AIME alone.
run:
  dir: runs/frontiercs
  steps: 240 # unconfirmed
model:
  path: HuanzhiMao/Qwen3.5-9B-FrontierCS-SFT-DSv3.1 # unconfirmed; the paper's is Qwen3.5-9B after such an SFT
  micro_batch_tokens: 40960 # ours
  recompute_layers: 16 # ours: the fewest of its 32 that fit on H100s
parallel: {tensor: 4, data: 4} # ours
data: {max_prompt_tokens: 8192} # unconfirmed
task:
  name: frontiercs
  max_error_fraction: 0.1 # ours
rollout:
  prompts_per_step: 16 # unconfirmed
  samples_per_prompt: 32 # unconfirmed
  max_response_tokens: 32768
critic: {std_floor: 0.075, only_steps: 30, mini_batches: 4, lr: 2.0e-6}
eval:
  every: 5 # as in all of the authors' configs for this task
  samples_per_prompt: 5 # unconfirmed
