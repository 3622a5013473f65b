# This config trains Llama-3.1-70B-Instruct on four nodes of 8 H100s. Add your own data.train.
run: {dir: runs/llama3_1_70b}
model: {path: meta-llama/Llama-3.1-70B-Instruct, micro_batch_tokens: 10240}
parallel: {tensor: 8, pipeline: 4, data: 1}
rollout: {max_response_tokens: 8192, tensor_parallel: 8}
