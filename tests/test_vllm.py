"""Real vLLM servers on the CPU: the engine's client on one server, then whole runs."""

import inspect
import json
import math
import os
import secrets
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection
from itertools import batched
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support import reference, tiny
from support.ranks import cli, config_from, launch_of, layout, processes_of, running, wait_for
from support.sampling import Group, generate
from support.tasks import CHATTER, TEMPLATES, released_tokenizer
from support.tiny import overrides, read_jsonl
from test_long_episodes import assert_trained_as_the_reference_does

from megatron_easyppo.cluster.nodes import LOOPBACK
from megatron_easyppo.cluster.processes import Children
from megatron_easyppo.cluster.world import World
from megatron_easyppo.errors import RunError, Stopped
from megatron_easyppo.models.convert import convert
from megatron_easyppo.models.folder import ModelFolder
from megatron_easyppo.rollout import vllm_server
from megatron_easyppo.rollout.driver import Driver
from megatron_easyppo.rollout.engine import Request, Sampling, carry_on
from megatron_easyppo.rollout.episodes import to_batch
from megatron_easyppo.rollout.transports import Gloo
from megatron_easyppo.rollout.vllm_engine import VllmEngine, sampling_parameters
from megatron_easyppo.rollout.vllm_plugin import SECRET_VARIABLE
from megatron_easyppo.rollout.vllm_server import Server
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.tasks.workers import Workers

pytestmark = pytest.mark.vllm

# The first prompt fills two of the CPU cache's 128-token blocks, so the prefix cache is in play.
GROUPS = [Group([7 * index % 200 for index in range(300)], [1, 2, 3]), Group([5, 6], [2, 3, 4])]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """With experts, which vLLM repacks after it has loaded them."""
    options = {"family": "qwen3_moe", "tied": False, "rope_parameters": tiny.YARN_ROPE, "moe_intermediate_size": 64}
    return [tiny.make_model(tmp_path_factory.mktemp("model"), seed=seed, **options) for seed in (0, 1)]


@pytest.fixture(scope="module")
def server(tmp_path_factory, models, vllm_environment):
    with socket.create_server((LOOPBACK, 0)) as probe:
        server = Server("the server", *probe.getsockname(), 2, tmp_path_factory.mktemp("server") / "vllm.log", 120)
    command = server.command(config_from({"task.name": CHATTER}), ModelFolder(models[0]), "gloo", on_gpu=False)
    with pytest.MonkeyPatch.context() as patch, Children() as children:
        patch.setenv(SECRET_VARIABLE, secrets.token_hex())
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        variables = {SECRET_VARIABLE: os.environ[SECRET_VARIABLE], "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        children.start("vLLM", command, vllm_environment | variables | server.environment([], "gloo"), server.log)
        patch.setattr(vllm_server, "START_TIMEOUT_SECONDS", 300)
        server.wait_until_ready()
        patch.setattr(vllm_server, "START_TIMEOUT_SECONDS", 0)  # no launcher is watching for this server's death
        yield server


@pytest.fixture
def connect(server, models, tmp_path):
    world = World(dist.HashStore(), 0, 1, None, 60)

    def connect(placement):
        launch = launch_of(config_from({"rollout.sync_bucket_megabytes": 0.1}), tmp_path, [server])
        return VllmEngine([server], ModelFolder(models[0]), Gloo(launch, world), placement == "colocated")

    yield connect
    dist.destroy_process_group()


def weights_of(model):
    return load_file(model / "model.safetensors").items()


@pytest.fixture
def engine(connect, models):
    engine = connect("separate")
    engine.load(weights_of(models[0]))
    return engine


@pytest.mark.parametrize("placement", ["separate", "colocated"])
def test_no_cached_prefix_outlives_its_weights(connect, server, models, placement):
    engine = connect(placement)
    with pytest.raises(RunError, match="refusing to sample"):
        generate(engine, GROUPS, Sampling(8, 0.7))
    for model in (*models, models[0]):
        engine.load(weights_of(model))
        for _ in range(2):  # the second time with no load in between, as in a critic-only step
            assert engine._asleep == ({"weights", "kv_cache"} if placement == "colocated" else set())
            reference.assert_sampled_from(model, GROUPS, generate(engine, GROUPS, Sampling(8, 0.7)), 0.7)
        assert server.request("/is_sleeping", method="GET")["is_sleeping"] == (placement == "colocated")
    server.request("/wake_up")


def test_a_response_goes_on_across_an_update_and_each_token_names_its_weights(engine, server, models):
    before, group = server.tokens_processed(), Group(list(range(200)), list(range(100)))
    with ThreadPoolExecutor(1) as thread:
        sampling = thread.submit(generate, engine, [group], Sampling(300, 1.0))
        wait_for(lambda: server.tokens_processed() > before + 1000, 60, pause=0.01)
        engine.load(weights_of(models[1]), version=7)
        (samples,) = sampling.result()
    policies = dict(zip((0, 7), map(reference.load_policy, models), strict=True))
    for sample in samples:
        response = reference.Response(
            [(group.prompt + sample.tokens, [0] * 200 + [1] * len(sample.tokens))], 0, 0, False
        )
        old, new = (reference.logprobs_and_entropy(policy, response, tiny.TOKENS)[0] for policy in policies.values())
        expected = torch.where(torch.tensor(sample.weight_versions) == 7, new, old)
        torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=1e-4, rtol=0)
    assert any(set(sample.weight_versions) == {0, 7} for sample in samples)


def test_buckets_are_bounded(engine, models, monkeypatch):
    sizes, request = [], Server.request

    def watch(self, route, body=None, **options):
        if route == "/update_weights":
            sizes.append(sum(4 * math.prod(shape) for shape in body["update_info"]["shapes"]))
        return request(self, route, body, **options)

    monkeypatch.setattr(Server, "request", watch)
    engine.load(weights_of(models[0]))
    assert len(sizes) > 3 and max(sizes) <= 0.1 * 2**20


LONG = [Group([5], list(range(5000)))], Sampling(400, 1.0)


def test_a_stop_abandons_sampling_and_leaves_a_colocated_server_asleep(connect, server, models):
    engine, before = connect("colocated"), server.tokens_processed()
    engine._requests_in_flight = 8
    engine.load(weights_of(models[0]))

    def check():
        if server.tokens_processed() > before:
            raise Stopped

    with pytest.raises(Stopped):
        generate(engine, *LONG, check)
    assert server.request("/is_sleeping", method="GET")["is_sleeping"]
    server.request("/wake_up")


def test_a_server_is_timed_by_its_tokens_and_not_by_its_answers(engine, server):
    engine._servers, engine._requests_in_flight = [replace(server, timeout=5)], 8
    started = time.monotonic()

    def check():
        if time.monotonic() > started + 12:
            raise Stopped

    with pytest.raises(Stopped):
        generate(engine, *LONG, check)

    server.request("/pause?mode=keep")  # it goes on answering, but samples nothing
    with pytest.raises(RunError, match=r"the server has not sampled a token for 5 s. Its log is .*vllm.log"):
        generate(engine, GROUPS, Sampling(8, 1.0))
    server.request("/abort_requests", {})
    server.request("/resume")


def test_samples_follow_their_seeds_and_stay_within_the_tokenizer(engine):
    groups = [Group([5, 6], list(range(32))), Group([5, 6], [7])]
    many, (again,) = generate(engine, groups, Sampling(8, 2.0))
    assert again.tokens == many[7].tokens
    assert len({tuple(sample.tokens) for sample in many}) > 28
    assert max(token for sample in many for token in sample.tokens) < tiny.TOKENS
    assert {sample.tokens[-1] in tiny.STOP_TOKENS for sample in many} == {True, False}
    assert not any(token in tiny.STOP_TOKENS for sample in many for token in sample.tokens[:-1])


def test_under_each_template_the_trained_ids_are_the_sampled_ones(engine, models, public_data, tmp_path):
    rows = [{"prompt": "Go", "answer": role} for role in ("user", "tool", "inline")]
    settings = {"data.train": tiny.write_jsonl(tmp_path / "a.jsonl", rows), "task.name": CHATTER, "task.workers": 1}
    settings |= {"task.max_turns": 3, "task.max_turn_tokens": 8, "rollout.max_response_tokens": 300}
    config = config_from(settings | {"rollout.prompts_per_step": 3, "rollout.samples_per_prompt": 3})
    sample, answers, policy = engine._sample, set(), reference.load_policy(models[0])

    def record(server, request):
        completion = sample(server, request)
        answers.add((tuple(request.tokens), tuple(completion.tokens)))
        return completion

    engine._sample = record
    with closing(Workers(config.task)) as workers:
        for name in TEMPLATES:
            folder = ModelFolder(models[0])
            folder.tokenizer = tokenizer = released_tokenizer(public_data, name)
            driver = Driver(config, folder, Prompts(config, tokenizer, folder.vocab_size, 512), workers, engine)
            answers.clear()
            batch = to_batch(driver.training_episodes(1, 0, carry_on, None, 0))

            turns, logprobs, lengths = set(), [], batch.segment_lengths.tolist()
            for ids, mask in zip(batch.tokens.split(lengths), batch.action_mask.split(lengths), strict=True):
                ids, edges = tuple(ids.tolist()), [*(mask.diff().nonzero()[:, 0] + 1).tolist(), len(mask)]
                turns |= {(ids[:start], ids[start:end]) for start, end in batched(edges, 2)}
                response = reference.Response([(list(ids), mask.tolist())], 0, 0.0, False)
                logprobs.append(reference.logprobs_and_entropy(policy, response, tiny.TOKENS)[0])
            assert turns == answers and len(turns) > 24
            torch.testing.assert_close(batch.sampler_logprobs, torch.cat(logprobs), atol=1e-4, rtol=0)
            # Some turns end at a stop string, and some have ids that their text would not give back.
            texts = {ids: tokenizer.decode(ids) for _, ids in turns}
            assert any(text.endswith(tuple("aeiou")) and len(ids) < 8 for ids, text in texts.items())
            assert not any(set("aeiou") & set(tokenizer.decode(ids[:-1], skip_special_tokens=True)) for ids in texts)
            assert any(tuple(tokenizer.encode(text, add_special_tokens=False)) != ids for ids, text in texts.items())


@pytest.mark.slow
def test_eval_scores_a_family_that_cannot_be_trained_alike_in_both_engines(tmp_path, vllm_environment):
    model = tiny.make_model(tmp_path / "model", "gemma2", final_logit_softcapping=2.0, attn_logit_softcapping=None)
    settings, results = tiny.run_settings(tmp_path, model) | {"eval.temperature": 0}, []
    for engine in ("vllm", "transformers"):
        cli("eval", *overrides(settings | {"rollout.engine": engine}), env=vllm_environment)
        results.append(read_jsonl(settings["run.dir"] / "eval/heldout.jsonl"))
    assert results[0] == results[1] and results[0][0]["responses"][0]


def test_a_response_cut_short_by_the_context_is_an_error(engine):
    with pytest.raises(RunError, match="with no stop token"):
        generate(engine, [Group([5] * 511, list(range(8)))], Sampling(8, 1.0))


def test_logprobs_that_are_not_finite_are_an_error(engine, models):
    engine.load((name, tensor * torch.nan) for name, tensor in weights_of(models[0]))
    with pytest.raises(RunError, match="not finite"):
        generate(engine, [Group([5], [1])], Sampling(1, 1.0))


def test_every_sampling_parameter_is_one_that_vllm_knows(vllm_environment):
    from vllm.sampling_params import SamplingParams

    assert (
        sampling_parameters(Request([], Sampling(1, 1.0), 0), []).keys()
        <= inspect.signature(SamplingParams).parameters.keys()
    )


@pytest.mark.parametrize(
    "route", ["/pause", "/update_weights", "/collective_rpc", "/inference/v1/generate", "/metrics", "/docs"]
)
def test_every_route_needs_the_secret(engine, server, route):
    connection = HTTPConnection(server.host, server.port, timeout=30)
    connection.request("POST", route, headers={"Authorization": "Bearer guess"})
    assert connection.getresponse().status == 401
    assert os.environ[SECRET_VARIABLE] not in server.log.read_text()


def test_half_of_a_fused_layer_is_never_served(engine, server, models):
    """Last on this server, which it leaves in the middle of an update."""
    with pytest.raises(RunError, match="up_proj"):
        engine.load((name, tensor) for name, tensor in weights_of(models[1]) if "up_proj" not in name)
    assert server.request("/is_paused", method="GET")["is_paused"]
    with pytest.raises(RunError, match="refusing to sample"):
        generate(engine, GROUPS, Sampling(1, 1.0))


def assert_each_step_sampled_from_the_last_update(settings, environment, tolerance):
    settings |= {"rollout.engine": "vllm", "run.steps": 4, "run.save_every": 1, "run.keep_last": 4}
    cli("train", *overrides(settings | {"actor.lr": 3e-3, "rollout.sync_bucket_megabytes": 0.1}), env=environment)
    run = settings["run.dir"]
    assert not processes_of(run)
    assert all(row["rollout/logprob_gap"] < tolerance for row in read_jsonl(run / "metrics.jsonl")[1:])

    policies = [reference.load_policy(settings["model.path"])]
    for step in (1, 2, 3):
        convert(ModelFolder(run / f"checkpoints/step_{step:06}"), run / f"export_{step}")
        policies.append(reference.load_policy(run / f"export_{step}"))

    @torch.no_grad()
    def gap(step, policy):
        lines = read_jsonl(run / f"rollouts/step_{step:06}.jsonl")
        responses = reference.saved_responses(lines, 4)
        expected = torch.cat([reference.logprobs_and_entropy(policy, r, tiny.TOKENS)[0] for r in responses])
        return (torch.tensor([logprob for line in lines for logprob in line["logprobs"]]) - expected).abs().mean()

    assert all(gap(step, policies[step - 1]) < tolerance for step in (1, 2, 3, 4))
    assert all(gap(step, policies[step - 2]) > 0.1 for step in (3, 4))  # so stale weights could not have passed


def test_a_tp2_pp2_trainer_keeps_a_colocated_server_in_step(settings, vllm_environment):
    assert_each_step_sampled_from_the_last_update(
        settings | layout(2, 2) | {"model.offload": True}, vllm_environment, 1e-4
    )


def test_a_separate_server_samples_ahead_while_the_trainer_looks_ahead(settings, vllm_environment):
    settings |= {"rollout.engine": "vllm", "rollout.placement": "separate", "rollout.max_staleness_steps": 1}
    settings |= layout(data=2) | {"model.micro_batch_tokens": 16, "run.steps": 4, "actor.importance_cap": 2}
    settings |= {"task.name": CHATTER, "task.max_turns": 3, "rollout.max_response_tokens": 40, "actor.lr": 3e-4}
    tiny.write_jsonl(settings["data.train"], [{"prompt": f"Go {n}", "answer": "slow"} for n in range(3)])
    cli("train", *overrides(settings | {"critic.lr": 1e-4}), env=vllm_environment)
    rows = read_jsonl(settings["run.dir"] / "metrics.jsonl")[1:]
    assert_trained_as_the_reference_does(settings | {"critic.lr": 1e-4}, rows, on_policy=False)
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
        {"family": "mistral", "sliding_window": None},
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
        (rank,) = [path for path in processes if b"cluster.rank" in (path / "cmdline").read_bytes()]
        secret = (rank / "environ").read_bytes().partition(f"{SECRET_VARIABLE}=".encode())[2].partition(b"\0")[0]
        assert len(secret) > 32 and not any(secret in (path / "cmdline").read_bytes() for path in processes)

        os.kill(int(server.name), signal.SIGKILL)
        assert launcher.wait(60) == 1
        assert f"vLLM server 0 on {socket.gethostname()} was killed by SIGKILL" in launcher.stderr.read()
    assert not processes_of(run)
    assert not any(secret in path.read_bytes() for path in run.rglob("*") if path.is_file())


SIGNAL_EVERYONE = """
import os, signal, sys, time

if sys.orig_argv[-1].endswith("launch_0"):
    import psutil
    from megatron_easyppo.rollout.rollouts import Rollouts

    def signal_before_the_sync(self, metrics):
        if "actor/loss" in metrics:
            launcher = psutil.Process(os.getppid())
            (server,) = [child for child in launcher.children() if "serve" in child.cmdline()]
            for process in [launcher, *launcher.children(recursive=True)]:
                process.send_signal(signal.SIGTERM)
            server.wait(60)

    Rollouts.require_faithful_sampler = signal_before_the_sync
"""


@pytest.mark.slow
def test_a_signal_that_ends_the_servers_too_still_saves_the_step(settings, vllm_environment, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SIGNAL_EVERYONE)
    environment = vllm_environment | {"PYTHONPATH": f"{tmp_path}:{vllm_environment['PYTHONPATH']}"}
    settings |= layout(pipeline=2) | {"rollout.engine": "vllm", "model.offload": True}
    assert "Step 2 is saved" in cli("train", *overrides(settings), env=environment, status=143).stderr
    assert "critic/loss" in read_jsonl(settings["run.dir"] / "metrics.jsonl")[2]
