# This config trains Qwen3-8B with LoRA on one H100, which also holds the critic and vLLM. Add your own data.train.
# The actor and the critic are LoRA adapters over one frozen model, which is also the reference model. The learning
# rates are ten times those of full training, as is usual for LoRA, and have not been tuned.
run: {dir: runs/qwen3_8b_lora}
model: {path: Qwen/Qwen3-8B, micro_batch_tokens: 9216, recompute_layers: 12}
parallel: {data: 1}
data: {max_prompt_tokens: 1024}
rollout: {prompts_per_step: 16, samples_per_prompt: 8, max_response_tokens: 8192}
actor: {lora_rank: 32, lr: 1.0e-5}
critic: {lora_rank: 32, lr: 2.0e-5}
eval: {samples_per_prompt: 4}
