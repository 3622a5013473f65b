# This config trains DeepSeek-V3 on 32 nodes of 8 H200s, each with 2 TiB of host memory. Add your own data.train.
# The model is published in FP8, but is trained and sampled here in bf16. Each vLLM server spans two nodes. The
# activations of all layers are recomputed, which leaves GPU memory for experts that get more than their share of the
# tokens.
run: {dir: runs/deepseek_v3, keep_last: 1} # Each checkpoint takes 15 TiB of disk.
model: {path: deepseek-ai/DeepSeek-V3, micro_batch_tokens: 10240, recompute_activations: true}
parallel: {tensor: 4, pipeline: 8, expert: 32, data: 8}
rollout: {max_response_tokens: 8192, tensor_parallel: 16}
