# This config trains GLM-4.5-Air on eight nodes of 8 H100s, each with 1 TiB of host memory. Add your own data.train.
# Each node holds all the experts of its pipeline stage, so tokens are never sent to an expert on another node. The
# activations of half of the layers are recomputed, which leaves GPU memory for experts that get more than their share
# of the tokens.
run: {dir: runs/glm4_5_air}
model: {path: zai-org/GLM-4.5-Air, micro_batch_tokens: 10240, recompute_layers: 6}
parallel: {tensor: 8, pipeline: 4, expert: 8, data: 2}
rollout: {max_response_tokens: 8192, tensor_parallel: 8}
