import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from support import tiny
from support.ranks import train
from support.requirements import require_library, unavailable
from support.runs import SCHEDULE, STEPS
from vllm_cpu import build as vllm_cpu

from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.code.python import Python


def pytest_configure():
    """The caller's PYTHONPATH is kept, because it may hold the package or its dependencies."""
    folders = [str(Path(__file__).parent / "support/startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def pytest_runtest_setup(item):
    if (marker := item.get_closest_marker("gpu")) and torch.cuda.device_count() < marker.kwargs.get("count", 1):
        pytest.skip(f"needs {marker.kwargs.get('count', 1)} CUDA device(s)")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def settings(tmp_path, model):
    return tiny.run_settings(tmp_path, model)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, model):
    """The folder of a run that nothing disturbed."""
    settings = tiny.run_settings(tmp_path_factory.mktemp("unbroken"), model) | SCHEDULE
    train(settings | {"run.save_every": 1, "run.keep_last": STEPS})
    return settings["run.dir"]


@pytest.fixture(scope="session")
def cpu_environment():
    return {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="session")
def vllm_environment(cpu_environment):
    if find_spec("vllm") is None or not vllm_cpu.cache_folder().exists():
        unavailable("needs vLLM and its CPU kernels: run `make vllm-cpu`")
    return cpu_environment | {"PYTHONPATH": f"{cpu_environment['PYTHONPATH']}:{vllm_cpu.cache_folder()}"}


@pytest.fixture(scope="session")
def sandbox():
    try:
        Python(TaskConfig()).describe()
    except UserError as error:
        unavailable(f"needs bubblewrap, user namespaces and /usr/bin/python3: {error}")


@pytest.fixture(scope="session")
def compiler(sandbox):
    if not Path("/usr/bin/g++").exists():
        unavailable("needs /usr/bin/g++")


@pytest.fixture(scope="session")
def public_data():
    if not (folder := os.environ.get("EASYPPO_PUBLIC_DATA")) or not Path(folder).is_dir():
        pytest.skip("EASYPPO_PUBLIC_DATA names no folder")
    return Path(folder).resolve()


@pytest.fixture(scope="module")
def browser():
    require_library("playwright")
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        unavailable("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
