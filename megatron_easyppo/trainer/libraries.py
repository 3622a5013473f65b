"""The optional GPU libraries that a trainer rank lets Megatron see. This module does not import Megatron."""

import sys
from importlib.util import find_spec


def has_apex() -> bool:
    """Whether NVIDIA's Apex is installed with its CUDA extensions. The `apex` on PyPI is another project."""
    return all(find_spec(name) for name in ("apex", "amp_C", "fused_layer_norm_cuda"))


def hide_gpu_libraries(keep_apex: bool = False) -> None:
    """Call before Megatron is imported: it takes these libraries' optimizer and kernels whenever they are installed.

    FlashInfer comes with vLLM. Megatron uses it only for inference, and takes seconds to import it.
    """
    for name in ("transformer_engine", "flashinfer", *(() if keep_apex else ("apex", "amp_C"))):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
