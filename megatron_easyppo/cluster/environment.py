"""The resource limits and environment variables that the processes of a job need on their node."""

import logging
import os
import re
import resource
import socket
import tempfile
from collections.abc import Mapping
from pathlib import Path

from megatron_easyppo.errors import RunError

log = logging.getLogger(__name__)

# Fewer page faults: torch takes huge pages for large tensors, and glibc keeps what one pass frees for the next.
HOST_ALLOCATOR_VARIABLES = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
}
_GPU_ALLOCATOR_NAMES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # torch reads either
_EXPANDABLE_SEGMENTS = re.compile(r"(expandable_segments\s*:\s*)True")
_CACHE_FOLDERS = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TILELANG_CACHE_DIR": "tilelang",
    "CUDA_CACHE_PATH": "cuda",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
}


def raise_resource_limits(uses_infiniband: bool) -> None:
    """Raise the soft limits on open files and locked memory to the hard limits.

    A job opens a socket for each request in flight, and NCCL locks its InfiniBand buffers in memory. Slurm passes on
    the login node's soft limits, which are often too low for both.
    """
    for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        _, hard_limit = resource.getrlimit(kind)
        resource.setrlimit(kind, (hard_limit, hard_limit))
    lockable, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if uses_infiniband and 0 <= lockable < 2**30:
        log.warning(
            "this node allows only %d KiB of locked memory (`ulimit -Hl`), so NCCL may fail over InfiniBand. "
            "Its administrator can lift the limit with LimitMEMLOCK=infinity for slurmd",
            lockable // 1024,
        )


def users_variables() -> dict[str, str]:
    """This process's environment, without the default cache folder that importing torch's compiler adds to it."""
    variables = dict(os.environ)
    cache = Path(variables.get("TORCHINDUCTOR_CACHE_DIR", ""))
    if cache.parent == Path(tempfile.gettempdir()) and cache.name.startswith("torchinductor_"):
        del variables["TORCHINDUCTOR_CACHE_DIR"]
    return variables


def with_expandable_segments(variables: Mapping[str, str]) -> dict[str, str]:
    """Turn on expandable segments for a trainer rank, unless the user has set that option.

    In fixed segments, one small tensor that outlives an update holds on to gigabytes of offloaded weights' memory.
    """
    changed = dict(variables)
    for name in [name for name in _GPU_ALLOCATOR_NAMES if name in variables] or _GPU_ALLOCATOR_NAMES[:1]:
        if "expandable_segments" not in (settings := variables.get(name, "")):
            changed[name] = f"{settings},expandable_segments:True".lstrip(",")
    return changed


def without_expandable_segments(variables: Mapping[str, str]) -> dict[str, str]:
    """Turn expandable segments off for a vLLM server, whose sleep mode and custom all-reduce need fixed segments."""
    return {name: fixed_segments(value) if name in _GPU_ALLOCATOR_NAMES else value for name, value in variables.items()}


def fixed_segments(allocator_settings: str) -> str:
    return _EXPANDABLE_SEGMENTS.sub(r"\1False", allocator_settings)


def compile_caches(owner: str) -> dict[str, str]:
    """Return the environment variables that put the libraries' compiled kernels in folders of this node.

    By default all nodes would share the home folder. The folders outlast the job, so that the next job on this node can
    reuse the kernels. Each `owner` has its own folder for vLLM, because all vLLM servers write to the same file names.
    """
    # The folder has the node's name, since some sites put the temporary folder on a shared file system.
    root = Path(tempfile.gettempdir(), f"megatron-easyppo-{os.getuid()}-{socket.gethostname()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if (status := root.lstat()).st_uid != os.getuid() or status.st_mode & 0o022:
        raise RunError(
            f"compiled kernels are loaded from {root}, but others can write to it: set TMPDIR to another folder"
        )
    folders = _CACHE_FOLDERS | {"VLLM_CACHE_ROOT": f"vllm/{owner}"}
    return {variable: str(root / folder) for variable, folder in folders.items()}
