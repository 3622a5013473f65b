# This config runs classic RLHF on one node of 8 H100s: PPO against a reward model, with a KL penalty in the reward.
# docs/reward_models.md explains it. The settings are a starting point, and have not been tuned.
run: {dir: runs/rlhf, steps: 300}
model: {path: Qwen/Qwen2.5-7B-Instruct}
parallel: {tensor: 2}
data:
  train: hf://datasets/trl-lib/ultrafeedback-prompt/**/train*.parquet
  eval: hf://datasets/trl-lib/ultrafeedback-prompt/**/test*.parquet
  max_prompt_tokens: 512
task:
  reward_model: Skywork/Skywork-Reward-V2-Qwen3-1.7B
  # A reward model's scores are unbounded, so a score outside this range is used unchanged. The range only gives their
  # usual scale, which sets critic.std_floor and critic.value_clip. A score above its middle counts as a success.
  reward_range: [-10, 10]
rollout: {prompts_per_step: 128, samples_per_prompt: 4, max_response_tokens: 1536}
# Without a KL penalty, the policy would drift towards texts that the reward model misjudges.
actor: {kl_coef: 0.05, kl_in_reward: true}
eval: {every: 25, samples_per_prompt: 1}
