# The paper's Search-R1 setting, for one node of 8 H100s. The data comes from `tools/prepare_data.py search_r1`.
# The paper does not give what is marked: "Search-R1's" is from that project's script, and "ours" is in no source.
# The algorithm's other settings, learning rates included, are the defaults, which the sources confirm for AIME alone.
run:
  dir: runs/search_r1
  steps: 300 # ours
model:
  path: Qwen/Qwen3.5-9B-Base
  micro_batch_tokens: 10240 # ours
  recompute_layers: 14 # ours: the fewest of its 32 that fit on H100s
parallel: {tensor: 2} # ours
data: {max_prompt_tokens: 2048} # Search-R1's
task:
  name: search
  max_turns: 5 # Search-R1's: four that may search, and a last one
  max_turn_tokens: 500 # Search-R1's
  max_observation_tokens: 500 # Search-R1's
  top_k: 3 # Search-R1's
  max_error_fraction: 0.1 # ours
rollout:
  prompts_per_step: 32 # ours
  samples_per_prompt: 16
  max_response_tokens: 4608 # ours: room for every turn and observation at its limit
critic: {std_floor: 0.125, only_steps: 30}
eval:
  every: 50 # ours
  samples_per_prompt: 1 # Search-R1's
  temperature: 0 # Search-R1's
