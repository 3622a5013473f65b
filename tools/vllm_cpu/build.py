"""Build what vLLM's CUDA wheel lacks to run on an x86 CPU, and print the folder that holds it.

The kernels are vLLM's own, compiled from its source package with g++ 12.2 or newer. The folder also holds a
platform plugin, so any vLLM process with the folder on PYTHONPATH runs on the CPU:

    PYTHONPATH=$(python tools/vllm_cpu/build.py) megatron-easyppo train ... rollout.engine=vllm
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution, version
from pathlib import Path

PLUGIN = sorted(Path(__file__).parent.glob("vllm_cpu_*.py"))
LIBRARY = "_C_AVX2.so"

# oneDNN is not in the source package, and vLLM falls back to torch without it. Fewer attention variants build sooner.
EDITS = [
    ("torch_bindings.cpp", r"(// Quantization\n#if defined\(__AVX512F__\)) \|\| defined\(__AVX2__\)", r"\1"),
    ("generate_cpu_attn_dispatch.py", r"(?m)^HEAD_DIMS_32 = .*", "HEAD_DIMS_32 = [32, 64, 128, 256]"),
    ("generate_cpu_attn_dispatch.py", r"(?m)^HEAD_DIMS_16 = .*", "HEAD_DIMS_16 = []"),
    ("generate_cpu_attn_dispatch.py", r"(?m)^ISA_FOR_FP8 = .*", "ISA_FOR_FP8 = []"),
]


def cache_folder() -> Path:
    recipe = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "megatron-easyppo" / f"vllm-{version('vllm')}-torch-{version('torch')}-{recipe}"


def run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)


def download_sources(scratch: Path) -> Path:
    run(Path(sys.executable).with_name("unearth"), "--no-binary", "--download", scratch, f"vllm=={version('vllm')}")
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        archive.extractall(scratch, filter="data")
    root = next(scratch.glob("vllm-*/"))
    for name, pattern, replacement in EDITS:
        path = root / "csrc/cpu" / name
        text, count = re.subn(pattern, replacement, path.read_text())
        if count != 1:
            raise RuntimeError(f"{name} has changed: {pattern!r} matches {count} times")
        path.write_text(text)
    run(sys.executable, root / "csrc/cpu/generate_cpu_attn_dispatch.py")
    return root


def kernel_sources(root: Path) -> list[Path]:
    """The files of vLLM's portable CPU build, less one that only its ARM sampler uses; the slowest comes first."""
    listing, *_ = re.findall(r"(?s)set\(VLLM_EXT_SRC\n(.*?)\)", (root / "cmake/cpu_extension.cmake").read_text())
    names = [name for name in re.findall(r'"(.*?)"', listing) if "topk_topp" not in name]
    return [root / name for name in sorted(names, key=lambda name: "cpu_attn" not in name)]


def compile_library(root: Path, library: Path) -> None:
    torch = Path(str(distribution("torch").locate_file("torch")))
    includes = [root / "csrc", root / "csrc/cpu", torch / "include", torch / "include/torch/csrc/api/include"]
    defines = ["NDEBUG", "VLLM_CPU_EXTENSION", "VLLM_NUMA_DISABLED", "VLLM_STANDALONE_CPU_MRV2"]
    compiler = ["g++", "-std=c++20", "-O1", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c", "-DTORCH_EXTENSION_NAME=_C"]
    compiler += [f"-I{path}" for path in [*includes, sysconfig.get_path("include")]] + [f"-D{d}" for d in defines]

    # Parsing torch's headers is most of each file's compile time, so they are precompiled.
    header = root / "precompiled.h"
    header.write_text("#include <torch/library.h>\n#include <torch/all.h>\n")
    run(*compiler, "-x", "c++-header", header)

    def compile_one(source: Path) -> Path:
        run(*compiler, "-include", header, "-c", source, "-o", source.with_suffix(".o"))
        return source.with_suffix(".o")

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, kernel_sources(root)))
    libraries = ["-Wl,--no-as-needed", f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
    run("g++", "-shared", "-s", "-fopenmp", *objects, *libraries, "-o", library)


def install_plugin(folder: Path) -> None:
    for module in PLUGIN:
        shutil.copy(module, folder)
    # vLLM calls the entry point before it can import a platform, so the two are separate modules.
    (folder / "vllm_cpu_entry.py").write_text("def platform():\n    return 'vllm_cpu_platform.TritonFreeCpuPlatform'\n")
    metadata = folder / "vllm_cpu_entry-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm-cpu-entry\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[vllm.platform_plugins]\ntriton_free_cpu = vllm_cpu_entry:platform\n")


def build() -> Path:
    folder = cache_folder()
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as name:
            scratch = Path(name)
            (scratch / "built").mkdir()
            compile_library(download_sources(scratch), scratch / "built" / LIBRARY)
            (scratch / "built").rename(folder)
    install_plugin(folder)
    return folder


if __name__ == "__main__":
    print(build())
