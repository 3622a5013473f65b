# A mixture of experts, on two nodes of 8 H100s. Each node holds all the experts, so their tokens never leave it.
# It recomputes six more layers than `plan` suggests, which leaves room for experts that get more than their share.
run: {dir: runs/qwen3_30b_a3b}
model: {path: Qwen/Qwen3-30B-A3B, micro_batch_tokens: 18432, recompute_layers: 40}
parallel: {tensor: 2, expert: 8, data: 8}
rollout: {max_response_tokens: 16384, tensor_parallel: 4}
