# This config trains Qwen3-30B-A3B, a mixture of experts, on two nodes of 8 H100s. Add your own data.train.
# Each node holds all the experts, so tokens are never sent to an expert on another node. The activations of six more
# layers are recomputed than the `plan` command suggests, which leaves GPU memory for experts that get more than their
# share of the tokens.
run: {dir: runs/qwen3_30b_a3b}
model: {path: Qwen/Qwen3-30B-A3B, micro_batch_tokens: 18432, recompute_layers: 40}
parallel: {tensor: 2, expert: 8, data: 8}
rollout: {max_response_tokens: 16384, tensor_parallel: 4}
