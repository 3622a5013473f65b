# docker build -t megatron-easyppo .
#
# The toolkit matches torch's CUDA, as Apex requires, and stays in the image because vLLM compiles kernels as it starts.
# The base has no cuDNN of its own, which Transformer Engine would load in place of torch's.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# The RDMA libraries let NCCL use InfiniBand.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        bubblewrap ca-certificates git make python3.12-dev python3-venv libibverbs1 ibverbs-providers librdmacm1t64 \
    && rm -rf /var/lib/apt/lists/*

ARG MAX_JOBS=8
ARG UV_NO_CACHE=1
WORKDIR /opt/megatron-easyppo
COPY . .
RUN make install-gpu

# For its gradient-accumulation fusion. The package called apex on the package index is another project.
ARG APEX_COMMIT=6424da3b4faa6c8f062da4a48c424fff3f02d42d
ARG TORCH_CUDA_ARCH_LIST="8.0;8.9;9.0;10.0"
RUN APEX_CPP_EXT=1 APEX_CUDA_EXT=1 .tools/bin/uv pip install --python .venv --compile-bytecode --no-deps \
    --no-build-isolation "apex @ git+https://github.com/NVIDIA/apex@${APEX_COMMIT}"

ENV PATH=/opt/megatron-easyppo/.venv/bin:$PATH
RUN python -c "import torch, vllm, fla, fused_weight_gradient_mlp_cuda, transformer_engine.pytorch, megatron.core"
WORKDIR /workspace
