"""The limits and variables with which a launcher starts its ranks and servers."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from support.ranks import processes_of, running

from megatron_easyppo.cluster import environment
from megatron_easyppo.errors import RunError

CUDA, ANY = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"


@pytest.mark.parametrize(
    ("own", "for_ranks", "for_servers"),
    [
        ({}, {CUDA: "expandable_segments:True"}, {}),
        ({ANY: "max_split_size_mb:64"}, {ANY: "max_split_size_mb:64,expandable_segments:True"}, None),
        ({CUDA: "expandable_segments:False"}, None, None),
        ({CUDA: "a:1, expandable_segments: True"}, None, {CUDA: "a:1, expandable_segments: False"}),
        ({ANY: "expandable_segments:True"}, None, {ANY: "expandable_segments:False"}),
    ],
)
def test_expandable_segments_are_for_ranks_alone(own, for_ranks, for_servers):
    """None stands for the user's own variables, unchanged."""
    assert environment.with_expandable_segments(own) == (own if for_ranks is None else for_ranks)
    assert environment.without_expandable_segments(own) == (own if for_servers is None else for_servers)


def test_a_cache_folder_that_others_can_write_to_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    root = Path(environment.compile_caches("gpu-0")["TRITON_CACHE_DIR"]).parent
    assert root.stat().st_mode & 0o777 == 0o700
    root.chmod(0o777)
    with pytest.raises(RunError, match="others can write to it"):
        environment.compile_caches("gpu-0")


@pytest.mark.parametrize("own", [{}, {"TORCHINDUCTOR_CACHE_DIR": "own"}])
def test_torchs_default_cache_folder_is_not_taken_for_the_users_choice(tmp_path, own):
    script = (
        "import torch._dynamo; from megatron_easyppo.cluster.environment import users_variables\n"
        "print(users_variables().get('TORCHINDUCTOR_CACHE_DIR'))"
    )
    given = {name: value for name, value in os.environ.items() if "CACHE" not in name} | {"TMPDIR": str(tmp_path)}
    found = subprocess.check_output([sys.executable, "-c", script], env=given | own, cwd=tmp_path, text=True)
    assert found.strip() == str(tmp_path / "own" if own else None)


def test_the_soft_limit_on_locked_memory_is_raised():
    script = (
        "import resource as r; from megatron_easyppo.cluster.environment import raise_resource_limits\n"
        "r.setrlimit(r.RLIMIT_MEMLOCK, (4096, r.getrlimit(r.RLIMIT_MEMLOCK)[1]))\n"
        "raise_resource_limits(False); print(r.getrlimit(r.RLIMIT_MEMLOCK)[0])"
    )
    assert (
        int(subprocess.check_output([sys.executable, "-c", script])) == resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    )


@pytest.mark.vllm
def test_what_the_processes_of_a_real_job_are_given(settings, vllm_environment, tmp_path_factory):
    local = tmp_path_factory.mktemp("t")
    given = {name: value for name, value in vllm_environment.items() if "CACHE" not in name}
    given |= {"TMPDIR": str(local), ANY: "expandable_segments:True", "TILELANG_CACHE_DIR": "/own"}
    with running(settings | {"rollout.engine": "vllm", "eval.every": 0}, given):
        processes = [psutil.Process(pid) for pid in processes_of(settings["run.dir"])]
        rank = next(process for process in processes if "megatron_easyppo.cluster.rank" in process.cmdline())
        server = next(process for process in processes if "serve" in process.cmdline())
        assert Path(rank.cmdline()[-1]).is_relative_to(local)  # the mailbox, which is not in /dev/shm
        assert (rank.environ()[ANY], server.environ()[ANY]) == ("expandable_segments:True", "expandable_segments:False")
        for variables in (rank.environ(), server.environ()):
            assert variables["TILELANG_CACHE_DIR"] == "/own"
            for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT", "FLASHINFER_WORKSPACE_BASE"):
                assert Path(variables[name]).is_relative_to(local) and os.uname().nodename in variables[name]
