"""Whole runs whose launcher starts real vLLM servers."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import reference, tiny
from support.ranks import cli, layout, processes_of, running
from support.runs import saved_steps
from support.tasks import CHATTER
from support.tiny import overrides, read_jsonl
from support.whole_runs import (
    assert_each_step_sampled_from_the_last_update,
    assert_trained_as_the_reference_does,
)

from megatron_easyppo.commands.convert import convert_adapter
from megatron_easyppo.sampling.vllm.command import server_environment
from megatron_easyppo.sampling.vllm.plugin import SECRET_VARIABLE

pytestmark = pytest.mark.vllm


def test_a_tp2_pp2_trainer_keeps_a_colocated_server_in_step(settings, vllm_environment):
    assert_each_step_sampled_from_the_last_update(
        settings | layout(2, 2) | {"model.offload": True}, vllm_environment, 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "dtype", "tolerance"),
    [
        ({"family": "qwen3"}, "float32", 1e-4),
        (
            {"family": "qwen3_5", "tied": False, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
            "bfloat16",
            0.03,
        ),
    ],
    ids=["qwen3", "qwen3_5"],
)
def test_a_server_follows_a_lora_actor_and_vllm_loads_its_adapter(
    tmp_path, vllm_environment, options, dtype, tolerance
):
    settings = tiny.run_settings(tmp_path, model := tiny.make_model(tmp_path / "model", **options))
    settings |= {"actor.lora_rank": 8, "critic.own_layers": 1, "model.offload": True, "model.dtype": dtype}
    settings["actor.lora_alpha"] = 256  # so that one update moves the policy far enough to expose stale weights
    assert_each_step_sampled_from_the_last_update(settings, vllm_environment, tolerance)
    convert_adapter(str(settings["run.dir"] / "checkpoints/step_000003"), tmp_path / "adapter")
    tokens = list(range(0, 200, 5))
    script = [sys.executable, "-c", SCORE_WITH_AN_ADAPTER, model, tmp_path / "adapter", json.dumps(tokens), dtype]
    subprocess.run(script, env=vllm_environment | server_environment([], "files"), check=True)
    found = torch.tensor(json.loads((tmp_path / "adapter/logprobs.json").read_text()))
    response = reference.Response([(tokens, [0] + [1] * 39)], 0, 0.0, False)
    merged, base = (
        reference.logprobs_and_entropy(reference.load_policy(folder), response, tiny.EMBEDDING_ROWS)[0]
        for folder in (settings["run.dir"] / "export_3", model)
    )
    assert (found - merged).abs().mean() < tolerance and (found - base).abs().mean() > 0.1


SCORE_WITH_AN_ADAPTER = """
import json, os, pathlib, sys

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

model, adapter, tokens = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
options = {"dtype": sys.argv[4], "enforce_eager": True, "kv_cache_memory_bytes": 2**28, "max_model_len": 128}
options |= {"language_model_only": True, "max_num_seqs": 4}
llm = LLM(model, enable_lora=True, skip_tokenizer_init=True, distributed_executor_backend="uni", **options)
scoring = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
(output,) = llm.generate({"prompt_token_ids": tokens}, scoring, lora_request=LoRARequest("trained", 1, adapter))
logprobs = [entry[token].logprob for token, entry in zip(tokens[1:], output.prompt_logprobs[1:])]
pathlib.Path(adapter, "logprobs.json").write_text(json.dumps(logprobs))
"""

SAVE_UPDATES = """
import sys

if "megatron_easyppo.cluster.rank" in sys.orig_argv:
    import support.preload
    from megatron_easyppo import train
    from support.updates import save_updates

    def train_and_save_updates(job, loop=train.train):
        save_updates(job)
        loop(job)

    train.train = train_and_save_updates
"""


def test_a_separate_server_samples_ahead_while_the_trainer_looks_ahead(settings, vllm_environment, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SAVE_UPDATES)
    search_path = f"{tmp_path}:{Path(__file__).parents[1]}:{vllm_environment['PYTHONPATH']}"
    settings |= {"rollout.engine": "vllm", "rollout.placement": "separate", "rollout.max_staleness_steps": 1}
    settings |= layout(data=2) | {"model.micro_batch_tokens": 16, "run.steps": 4, "actor.importance_cap": 2}
    settings |= {"task.name": CHATTER, "task.max_turns": 3, "rollout.max_response_tokens": 40, "actor.lr": 3e-4}
    tiny.write_jsonl(settings["data.train"], [{"prompt": f"Go {n}", "answer": "slow"} for n in range(3)])
    cli("train", *overrides(settings), env=vllm_environment | {"PYTHONPATH": search_path})
    rows = read_jsonl(settings["run.dir"] / "metrics.jsonl")[1:]
    assert_trained_as_the_reference_does(settings, rows, on_policy=False)
    assert max(row["rollout/max_staleness"] for row in rows) == 1 and not processes_of(settings["run.dir"])


@pytest.mark.slow
def test_a_bfloat16_llama_keeps_two_separate_servers_in_step(tmp_path, vllm_environment):
    model = tiny.make_model(tmp_path / "model", "llama", rope_parameters=tiny.LLAMA3_ROPE)
    changes = {"model.dtype": "bfloat16", "rollout.placement": "separate", "rollout.tensor_parallel": "[1, 2]"}
    assert_each_step_sampled_from_the_last_update(
        tiny.run_settings(tmp_path, model) | changes | {"rollout.prompts_per_step": 3}, vllm_environment, 0.03
    )


@pytest.mark.parametrize(
    ("family", "built", "parallel"),
    [
        pytest.param("qwen3_5", "Qwen3_5ForConditionalGeneration", layout(), marks=pytest.mark.slow),
        ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", layout(data=2, expert=2)),
    ],
)
def test_qwen3_5_stays_in_step_as_the_class_that_vllm_builds(tmp_path, vllm_environment, family, built, parallel):
    """vLLM's CPU kernels for Gated DeltaNet need bf16 and heads of 128."""
    model = tiny.make_model(tmp_path / "model", family, linear_key_head_dim=128, linear_value_head_dim=128)
    settings = tiny.run_settings(tmp_path, model) | parallel | {"model.dtype": "bfloat16"}
    settings |= {"task.name": CHATTER, "task.max_turns": 2, "rollout.max_response_tokens": 30}
    assert_each_step_sampled_from_the_last_update(settings, vllm_environment, 0.03)
    assert read_jsonl(settings["run.dir"] / "metrics.jsonl")[1]["response/mean_turns"] > 1
    assert built in (settings["run.dir"] / "logs/vllm_0.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"family": "qwen2", "rope_parameters": tiny.YARN_ROPE},
        {"family": "qwen3_moe", "norm_topk_prob": True},
    ],
    ids=lambda options: options["family"],
)
def test_the_other_families_stay_in_step(tmp_path, vllm_environment, options):
    settings = tiny.run_settings(tmp_path, tiny.make_model(tmp_path / "model", tied=False, **options))
    assert_each_step_sampled_from_the_last_update(settings, vllm_environment, 1e-4)


@pytest.mark.parametrize(
    "placement",
    [pytest.param("colocated", marks=pytest.mark.gpu), pytest.param("separate", marks=pytest.mark.gpu(count=2))],
)
def test_servers_on_gpus_stay_in_step(settings, placement):
    pytest.importorskip("vllm")
    changes = {"model.dtype": "bfloat16", "rollout.placement": placement, "rollout.replicas": 1}
    assert_each_step_sampled_from_the_last_update(settings | changes, None, 0.03)


@pytest.mark.parametrize("placement", ["colocated", pytest.param("separate", marks=pytest.mark.slow)])
def test_a_receiver_that_fails_ends_the_job_and_names_the_tensor(settings, vllm_environment, placement):
    wider = json.dumps(["--hf-overrides", json.dumps({"intermediate_size": 128})])
    settings |= layout(pipeline=2) | {
        "rollout.engine": "vllm",
        "rollout.vllm_args": wider,
        "rollout.placement": placement,
    }
    result = cli("train", *overrides(settings), env=vllm_environment, status=1, timeout=300)
    assert "cannot load model.layers.0.mlp." in result.stderr
    assert not processes_of(settings["run.dir"])


def test_a_server_that_cannot_start_ends_the_job_and_says_why(settings, vllm_environment):
    settings |= {"rollout.engine": "vllm", "rollout.vllm_args": '["--no-such-flag"]'}
    result = cli("train", *overrides(settings), env=vllm_environment, status=1, timeout=300)
    assert "vllm_0.log" in result.stderr and "--no-such-flag" in result.stderr


def test_a_killed_server_ends_the_job_after_a_save_and_no_secret_has_shown(settings, vllm_environment):
    run = settings["run.dir"]
    with running(settings | {"rollout.engine": "vllm", "run.save_every": 0}, vllm_environment) as launcher:
        processes = [Path(f"/proc/{pid}") for pid in processes_of(run)]
        (server,) = [path for path in processes if b"\0serve\0" in (path / "cmdline").read_bytes()]
        (rank,) = [path for path in processes if b"megatron_easyppo.cluster.rank" in (path / "cmdline").read_bytes()]
        secret = (rank / "environ").read_bytes().partition(f"{SECRET_VARIABLE}=".encode())[2].partition(b"\0")[0]
        assert len(secret) > 32 and not any(secret in (path / "cmdline").read_bytes() for path in processes)

        os.kill(int(server.name), signal.SIGKILL)
        assert launcher.wait(60) == 1
        assert f"vLLM server 0 on {socket.gethostname()} was killed by SIGKILL" in launcher.stderr.read()
    assert saved_steps(run) == [f"step_{read_jsonl(run / 'metrics.jsonl')[-1]['step']:06}"]
    assert not processes_of(run)
    assert not any(secret in path.read_bytes() for path in run.rglob("*") if path.is_file())


SIGNAL_EVERYONE = """
import contextlib, os, signal, sys

if sys.orig_argv[-1].endswith("launch_0"):
    import psutil
    from megatron_easyppo.sampling.weight_sync import WeightSync

    def signal_before_the_sync(self, weights, step, push=WeightSync.push):
        if step == 2:  # the first in which the actor trains
            launcher = psutil.Process(os.getppid())
            (server,) = [child for child in launcher.children() if "serve" in child.cmdline()]
            for process in [launcher, *launcher.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGTERM)
            server.wait(60)
        push(self, weights, step)

    WeightSync.push = signal_before_the_sync
"""


@pytest.mark.slow
def test_a_signal_that_ends_the_servers_too_still_saves_the_step(settings, vllm_environment, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SIGNAL_EVERYONE)
    environment = vllm_environment | {"PYTHONPATH": f"{tmp_path}:{vllm_environment['PYTHONPATH']}"}
    settings |= layout(pipeline=2) | {"rollout.engine": "vllm", "model.offload": True}
    assert "Step 2 is saved" in cli("train", *overrides(settings), env=environment, status=143).stderr
    assert "critic/loss" in read_jsonl(settings["run.dir"] / "metrics.jsonl")[2]


@pytest.mark.slow
def test_eval_scores_a_family_that_cannot_be_trained_alike_in_both_engines(tmp_path, vllm_environment):
    model = tiny.make_model(tmp_path / "model", "gemma2", final_logit_softcapping=2.0, attn_logit_softcapping=None)
    settings, results = tiny.run_settings(tmp_path, model) | {"eval.temperature": 0}, []
    for engine in ("vllm", "transformers"):
        cli("eval", *overrides(settings | {"rollout.engine": engine}), env=vllm_environment)
        results.append(read_jsonl(settings["run.dir"] / "eval/heldout.jsonl"))
    assert results[0] == results[1] and results[0][0]["responses"][0]
