"""What the ranks' fork server imports. As in a job on CPUs, Megatron must not find the GPU libraries."""

from importlib import import_module

from megatron_easyppo.trainer.libraries import hide_gpu_libraries

hide_gpu_libraries()
for name in (
    "megatron_easyppo.train",
    "megatron.core.models.mimo",
    "transformers.models.qwen3.modeling_qwen3",
    "pytest",
):
    import_module(name)
