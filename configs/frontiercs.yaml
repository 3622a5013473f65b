# This config is the EasyPPO paper's Frontier-CS experiment, which trains on algorithmic programming problems, for two
# nodes of 8 H100s. Add data.train, data.eval and task.problems_dir; docs/data.md says where to get them.
# A value marked "unconfirmed" comes from the authors' Dr. GRPO config for this task, so their EasyPPO run may differ. A
# value marked "our choice" is in no source. The algorithm's other settings are the defaults, which the sources confirm
# only for the AIME experiment.
run:
  dir: runs/frontiercs
  steps: 240 # unconfirmed
model:
  path: HuanzhiMao/Qwen3.5-9B-FrontierCS-SFT-DSv3.1 # unconfirmed; the paper starts from Qwen3.5-9B after such an SFT
  micro_batch_tokens: 40960 # our choice
  recompute_layers: 16 # our choice: the fewest of the model's 32 layers with which the job fits on H100s
parallel: {tensor: 4, data: 4} # our choice
data: {max_prompt_tokens: 8192} # unconfirmed
task:
  name: frontiercs
  max_error_fraction: 0.1 # our choice
rollout:
  prompts_per_step: 16 # unconfirmed
  samples_per_prompt: 32 # unconfirmed
  max_response_tokens: 32768
critic: {std_floor: 0.075, only_steps: 30, mini_batches: 4, lr: 2.0e-6}
eval:
  every: 5 # as in all of the authors' configs for this task
  samples_per_prompt: 5 # unconfirmed
