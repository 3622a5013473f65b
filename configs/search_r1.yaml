# This config is the EasyPPO paper's Search-R1 experiment, in which the model answers questions with a search engine,
# for one node of 8 H100s. `tools/prepare_data.py search_r1` writes the files for data.train and data.eval. Also add
# task.corpus or task.retriever_url.
# The paper does not give the marked values. One marked "from Search-R1" comes from that project's training script, and
# one marked "our choice" is in no source. The algorithm's other settings, learning rates included, are the defaults,
# which the sources confirm only for the AIME experiment.
run:
  dir: runs/search_r1
  steps: 300 # our choice
model:
  path: Qwen/Qwen3.5-9B-Base
  micro_batch_tokens: 10240 # our choice
  recompute_layers: 14 # our choice: the fewest of the model's 32 layers with which the job fits on H100s
parallel: {tensor: 2} # our choice
data: {max_prompt_tokens: 2048} # from Search-R1
task:
  name: search
  max_turns: 5 # from Search-R1: four turns that may search, and a final turn
  max_turn_tokens: 500 # from Search-R1
  max_observation_tokens: 500 # from Search-R1
  top_k: 3 # from Search-R1
  max_error_fraction: 0.1 # our choice
rollout:
  prompts_per_step: 32 # our choice
  samples_per_prompt: 16
  max_response_tokens: 4608 # our choice: enough for every turn and every observation to reach its own limit
critic: {std_floor: 0.125, only_steps: 30}
eval:
  every: 50 # our choice
  samples_per_prompt: 1 # from Search-R1
  temperature: 0 # from Search-R1
