"""Keys and passwords reach their servers, and nothing that a run writes or prints."""

import base64
import json
import re
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from support.ranks import cli
from support.tiny import overrides, read_jsonl

from megatron_easyppo.config import dump_config, flatten, load_config
from megatron_easyppo.config.secrets import without_secrets
from megatron_easyppo.errors import UserError
from megatron_easyppo.tasks.services import request_json, with_route

REQUIRED = ["model.path=m", "data.train=d"]


@pytest.mark.parametrize(
    "value",
    [
        "http://%s@node1:8000/retrieve",
        "https://node1/retrieve?index=wiki&api_key=%s&top=3",
        "https://node1/?accessToken=%s#part",
        "https://node1/?subscriptionKey=%s&code=%s",
        "https://node1/?X-Amz-Signature=%s",
        "ConnectError: for url 'https://node1/v1?key=%s' after 3 tries",
        ["--max-num-seqs=64", "--hf-token=%s"],
        ["--api_key", "%s", "%s", "--seed", "1"],
        ['--kv-transfer-config={"host": "node1", "password": "%s"}'],
        "Command ['vllm', '--hf-token', '%s'] failed",
        {"name": "Ada", "openai_api_key": "%s"},
        "unrecognized arguments: +task.args.judge.api_key=%s task.args.votes=3",
    ],
)
def test_a_secret_is_replaced_and_the_rest_stays(value):
    def filled(secret):
        return json.loads(json.dumps(value).replace("%s", secret))

    assert without_secrets(filled("me:p@ss-w0rd")) == filled("REDACTED")


@pytest.mark.parametrize(
    "value",
    [
        "hf://datasets/org/name@main/train.parquet",
        "org/name@main",
        "http://node1:8000/retrieve?index=wiki&monkey=1",
        ["--max-num-batched-tokens=8192", "--tokenizer-mode", "hf", "--quantization", "fp8_per_token", "/a/key"],
        {"eos_token": "</s>", "enable_thinking": False},
        "data.prompt_key=question, or data.answer_key=solution",
    ],
)
def test_what_is_no_secret_stays(value):
    assert without_secrets(value) == value


def test_a_saved_config_asks_for_its_secrets_again(tmp_path):
    url = "task.judge_url=http://me:hunter2@node1"
    (saved := tmp_path / "config.yaml").write_text(dump_config(load_config([url, *REQUIRED])))
    with pytest.raises(UserError, match=r"give task\.judge_url again"):
        load_config([str(saved)])
    assert load_config([str(saved), url]) == load_config([url, *REQUIRED])
    assert load_config([str(saved)], "stored").task.judge_url == "http://REDACTED@node1"
    assert load_config([*REQUIRED, "data.prompt_template=REDACTED: {question}"]).data.prompt_template


@pytest.mark.parametrize(
    "entry",
    ["api_key=hunter2", "judge.headers.Authorization=Bearer hunter2", "password=424242", "api_keys=[hunter2, b]"],
)
def test_a_secret_among_a_tasks_settings_is_not_saved_and_can_be_given_again(tmp_path, entry):
    config = load_config([f"task.args.{entry}", "task.args.max_tokens=7", *REQUIRED])
    (saved := tmp_path / "config.yaml").write_text(dump_config(config))
    assert not re.search("hunter2|424242", saved.read_text() + str(flatten(config)["task.args"]))
    with pytest.raises(UserError, match=r"give task\.args again"):
        load_config([str(saved)])
    assert load_config([str(saved), f"task.args.{entry}"]) == config


def test_a_mistake_in_a_tasks_settings_does_not_show_them():
    with pytest.raises(UserError, match=r"task\.args, line 1") as refusal:
        load_config(["task.args={api_key: hunter2", *REQUIRED])
    assert "hunter2" not in str(refusal.value)


def test_a_password_may_hold_a_slash_and_a_data_source_may_be_named_like_a_key(tmp_path):
    assert without_secrets("http://me:a/b@node1:80/c") == "http://REDACTED@node1:80/c"
    config = load_config([*REQUIRED, "task.by_source={pass_key: search}"])
    (saved := tmp_path / "config.yaml").write_text(dump_config(config))
    assert load_config([str(saved)]) == config


def test_a_urls_user_and_password_are_sent_as_basic_authentication():
    class Echo(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps([self.path, self.headers["Authorization"]]).encode())

    with HTTPServer(("127.0.0.1", 0), Echo) as server:
        Thread(target=server.handle_request, daemon=True).start()
        url = f"http://me:p%40ss@127.0.0.1:{server.server_port}/?key=1"
        path, header = request_json(with_route(url, "/a"), timeout=30)
    assert (path, base64.b64decode(header.removeprefix("Basic "))) == ("/a?key=1", b"me:p@ss")


def test_a_run_writes_and_prints_no_secret(settings, cpu_environment, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def compute_score(solution_str, ground_truth):\n"
        "    if ground_truth == 0:\n"
        "        raise ValueError('no answer from https://judge.invalid/?token=' + 'hunter' + '2')\n"
        "    return len(solution_str) % 10 / 10\n"
    )
    settings |= {
        "task.judge_url": "http://me:hunter2@judge.invalid/?api_key=hunter2",
        "rollout.vllm_args": "[--hf-token, hunter2]",
        "task.args.api_key": "hunter2",
        "run.wandb_project": "test",
        "eval.every": 0,
    }
    result = cli("train", *overrides(settings), env=cpu_environment | {"WANDB_MODE": "offline"})
    run = settings["run.dir"]
    cli("report", run)
    assert sum(row["reward/errors"] for row in read_jsonl(run / "metrics.jsonl")) and "token=REDACTED" in result.stdout
    assert list(run.glob("wandb/offline-run-*/*.wandb")) and "hunter2" not in result.stdout + result.stderr
    assert [path for path in run.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()] == []
