# DeepSeek-V3 on 32 nodes of 8 H200s, each with 2 TiB of host memory. Its FP8 weights are trained and sampled in bf16.
# Each vLLM server spans two nodes. All layers are recomputed, which leaves room for unevenly loaded experts.
run: {dir: runs/deepseek_v3, keep_last: 1} # a checkpoint takes 15 TiB
model: {path: deepseek-ai/DeepSeek-V3, micro_batch_tokens: 10240, recompute_activations: true}
parallel: {tensor: 4, pipeline: 8, expert: 32, data: 8}
rollout: {max_response_tokens: 8192, tensor_parallel: 16}
