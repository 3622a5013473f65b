"""A job needs neither the hub, for what it has cached, nor Weights & Biases."""

import json
import shutil
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import psutil
import pytest
from support import tiny
from support.ranks import cli, config_from

from megatron_easyppo import hub
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.runs.metrics import MetricsLog
from megatron_easyppo.weights.folder import ModelFolder

COMMIT = "1" * 40


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.send_error(403)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_): ...


@pytest.fixture
def refusing():
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.requests, server.url = 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def cache(tmp_path, monkeypatch, refusing):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", refusing.url)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", refusing.url)
    return tmp_path / "hub"


def put_in_cache(cache, repository, source):
    (cache / repository / "refs").mkdir(parents=True)
    (cache / repository / "refs/main").write_text(COMMIT)
    return shutil.copytree(source, cache / repository / "snapshots" / COMMIT)


def test_a_cached_model_is_opened_and_planned_without_a_request(cache, model, refusing, cpu_environment):
    snapshot = put_in_cache(cache, "models--some--tiny", model)
    assert ModelFolder.find("some/tiny").path == snapshot
    variables = cpu_environment | {"HF_HUB_CACHE": str(cache), "HF_ENDPOINT": refusing.url, "HF_HUB_OFFLINE": "0"}
    cli("plan", "model.path=some/tiny", "rollout.max_response_tokens=16", env=variables)
    assert refusing.requests == 0


@pytest.mark.parametrize("lacking", ["weights", "a shard", "tokenizer"])
def test_half_a_cached_model_is_not_taken_for_a_whole_one(cache, model, refusing, lacking):
    snapshot = put_in_cache(cache, "models--some--tiny", model)
    if lacking == "a shard":
        index = {"weight_map": {"a": "model.safetensors", "b": "model-2.safetensors"}}
        (snapshot / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        (snapshot / {"weights": "model.safetensors", "tokenizer": "tokenizer.json"}[lacking]).unlink()
    with pytest.raises(UserError, match="hf download some/tiny"):
        ModelFolder.find("some/tiny")
    assert refusing.requests


def test_the_hub_is_asked_about_a_file_that_the_cache_knows_nothing_of(cache, model, refusing, monkeypatch):
    snapshot, warnings = put_in_cache(cache, "models--some--tiny", model), []
    monkeypatch.setattr("megatron_easyppo.weights.folder.log.warning", lambda *words: warnings.append(words[-1]))
    (snapshot / "generation_config.json").unlink()
    assert ModelFolder.find("some/tiny").path == snapshot
    assert refusing.requests and warnings == ["generation_config.json"]
    (absent := snapshot.parents[1] / ".no_exist" / COMMIT).mkdir(parents=True)
    (absent / "generation_config.json").touch()
    refusing.requests = 0
    assert ModelFolder.find("some/tiny").path == snapshot and not refusing.requests


def test_a_silent_hub_is_given_up_on_and_cached_data_serves(cache, tmp_path, monkeypatch):
    tiny.write_jsonl(tmp_path / "source/train.jsonl", [{"prompt": "1+1", "answer": 2}])
    snapshot = put_in_cache(cache, "datasets--some--sums", tmp_path / "source")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
        assert hub.download_data("some/sums", ["*.jsonl"]) == snapshot
        with pytest.raises(UserError, match="timed out"):
            ModelFolder.find("some/other")


@pytest.fixture
def wandb(monkeypatch, tmp_path, refusing):
    library = pytest.importorskip("wandb")
    monkeypatch.delenv("WANDB_MODE", raising=False)
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    variables = {"WANDB_BASE_URL": refusing.url, "WANDB_ERROR_REPORTING": "false", "WANDB_INIT_TIMEOUT": "3"}
    for name, value in (variables | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    yield library
    with suppress(Exception):
        library.teardown()


def open_log(folder, resumed_step):
    RunFolder(folder).logs.mkdir(parents=True, exist_ok=True)
    return MetricsLog(RunFolder(folder), config_from({"run.wandb_project": "trial"}), resumed_step, False)


@pytest.mark.parametrize("service", ["refuses", "is silent"])
def test_a_job_logs_offline_when_wandb_is_down(wandb, tmp_path, monkeypatch, service):
    monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        if service == "is silent":
            monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        log = open_log(tmp_path / "run", resumed_step=0)
        log.write(1, {"reward/mean": 0.123456})
        log.close()
    (offline,) = (tmp_path / "run").glob("wandb/offline-run-*/*.wandb")
    assert b"0.123456" in offline.read_bytes()


def test_no_login_is_refused_at_the_start_but_nothing_ends_a_run_under_way(wandb, tmp_path):
    with pytest.raises(UserError, match="wandb login"):
        open_log(tmp_path / "run", resumed_step=0)
    log = open_log(tmp_path / "run", resumed_step=4)
    (service,) = [child for child in psutil.Process().children() if child.name() == "wandb-core"]
    service.kill()
    time.sleep(1)
    log.write(5, {"reward/mean": 0.5})
    log.close()
    assert RunFolder(tmp_path / "run").read_metrics() == [{"step": 5, "reward/mean": 0.5}]
