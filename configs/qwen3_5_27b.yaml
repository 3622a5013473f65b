# This config trains Qwen3.5-27B with responses of up to 32,768 tokens, on four nodes of 8 H100s.
# Add your own data.train.
run: {dir: runs/qwen3_5_27b}
model: {path: Qwen/Qwen3.5-27B, micro_batch_tokens: 34816, recompute_layers: 57}
parallel: {tensor: 4, context: 2, data: 4}
rollout: {max_response_tokens: 32768, tensor_parallel: 4}
