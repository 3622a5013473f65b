"""The engine's client, on one real vLLM server on the CPU."""

import asyncio
import inspect
import math
import os
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from http.client import HTTPConnection
from itertools import batched
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support import reference, tiny
from support.ranks import config_from, launch_of, wait_for
from support.sampling import Group, generate
from support.tasks import CHATTER, TEMPLATES, assert_stops_at_special_token, released_tokenizer

from megatron_easyppo import event_loop
from megatron_easyppo.cluster.nodes import LOOPBACK
from megatron_easyppo.cluster.processes import Children
from megatron_easyppo.cluster.world import World
from megatron_easyppo.episodes.batches import to_batch
from megatron_easyppo.episodes.sampler import EpisodeSampler
from megatron_easyppo.episodes.setup import open_nodes
from megatron_easyppo.errors import RunError, Stopped
from megatron_easyppo.sampling.requests import Request, SamplingParams, StopRule
from megatron_easyppo.sampling.shared_gpus import SharedGpus
from megatron_easyppo.sampling.vllm import client
from megatron_easyppo.sampling.vllm.command import server_command, server_environment
from megatron_easyppo.sampling.vllm.engine import VllmEngine
from megatron_easyppo.sampling.vllm.loads import ServerLoads
from megatron_easyppo.sampling.vllm.plugin import SECRET_VARIABLE
from megatron_easyppo.sampling.vllm.route import Route
from megatron_easyppo.sampling.vllm.server import Server, ask_servers
from megatron_easyppo.sampling.vllm.transports import Gloo
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.weights.folder import ModelFolder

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
    command = server_command(server, config_from({"task.name": CHATTER}), ModelFolder(models[0]), "gloo", on_gpu=False)
    with pytest.MonkeyPatch.context() as patch, Children() as children:
        patch.setenv(SECRET_VARIABLE, secrets.token_hex())
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        variables = {SECRET_VARIABLE: os.environ[SECRET_VARIABLE], "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        children.start("vLLM", command, vllm_environment | variables | server_environment([], "gloo"), server.log)
        event_loop.run(server.wait_until_ready(300))
        yield server


@pytest.fixture
def connect(server, models, tmp_path):
    world = World(dist.HashStore(), 0, 1, None, 60)

    def connect(placement):
        launch = launch_of(config_from({"rollout.sync_bucket_megabytes": 0.1}), tmp_path, [server])
        (transport := Gloo(launch, world, SharedGpus(launch, world))).connect()
        return VllmEngine([server], ModelFolder(models[0]), transport, placement == "colocated")

    yield connect
    dist.destroy_process_group()


def ask(server, *arguments, **options):
    return asyncio.run(server.request(*arguments, **options))


def tokens_processed(server):
    """From any thread, the event loop's too."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, server.tokens_processed()).result()


def engine_of(open_stream):
    return SimpleNamespace(sampling=lambda: nullcontext(open_stream))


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
        generate(engine, GROUPS, SamplingParams(8, 0.7))
    for model in (*models, models[0]):
        engine.load(weights_of(model))
        for _ in range(2):  # the second time with no load in between, as in a critic-only step
            assert ask(server, "/is_sleeping", method="GET")["is_sleeping"] == (placement == "colocated")
            reference.assert_sampled_from(model, GROUPS, generate(engine, GROUPS, SamplingParams(8, 0.7)), 0.7)
        assert ask(server, "/is_sleeping", method="GET")["is_sleeping"] == (placement == "colocated")
    ask(server, "/wake_up")


@pytest.fixture
def direct(engine, server, monkeypatch):
    """A client whose responses no token ends."""
    parameters = client.sampling_parameters
    monkeypatch.setattr(client, "sampling_parameters", lambda *given: parameters(*given) | {"ignore_eos": True})
    return client.VllmClient(server, StopRule(tiny.make_tokenizer(), []))


def test_episodes_in_a_queue_move_to_an_idle_server(direct, server):
    """The one server stands twice in the list. All episodes begin at its first entry, and more than it can run."""
    loads, params, moves = ServerLoads([server, server]), SamplingParams(50, 1.0), []
    routes = {number: Route(direct, number) for number in loads.place(range(400), together=400)}

    async def ask_the_first(servers, *arguments):
        return [*await ask_servers(servers[:1], *arguments), {}]

    async def move(number, target):
        moves.append((number, target))
        return await routes[number].move_to(direct)

    async def sample(number):
        completion = await routes[number].generate(Request([5, 6], params, number))
        loads.release(number)
        return completion

    sampling = event_loop.gather(*map(sample, routes))
    completions = event_loop.run(event_loop.first_of(sampling, loads.drain_queues(ask_the_first, move)))
    assert moves[0][1] == 1 and moves[0][0] > 300
    assert all(len(each.tokens) == len(each.logprobs) == 50 for each in completions)


def test_a_response_that_is_moved_goes_on_from_its_tokens_so_far(direct):
    """Greedy, so that it can be compared. It ends at a stop string that spans several moves."""
    tokenizer, asked = tiny.make_tokenizer(), []
    greedy = SamplingParams(120, 0, reports_routing=True)
    unmoved = event_loop.run(direct.generate(Request([5, 6], greedy, 0)))
    generate = direct.generate
    direct.generate = lambda request, *others: (asked.append(len(request.tokens)), generate(request, *others))[1]

    async def sample(params):
        async def keep_moving():
            while True:
                await asyncio.sleep(0.1)
                await route.move_to(direct)

        route = Route(direct, 0)
        return await event_loop.first_of(route.generate(Request([5, 6], params, 0)), keep_moving())

    moved = event_loop.run(sample(greedy))
    assert len(set(asked)) > 2 and (moved.tokens, moved.weight_versions) == (unmoved.tokens, unmoved.weight_versions)
    assert moved.logprobs == pytest.approx(unmoved.logprobs, abs=1e-4)
    stop = tokenizer.decode(unmoved.tokens[:100])
    stopped = event_loop.run(sample(replace(greedy, stop=(stop,))))
    assert unmoved.experts.shape == (121, 2, 2) and moved.experts.tolist() == unmoved.experts.tolist()
    assert stopped.experts.tolist() == unmoved.experts[: len(stopped.tokens) + 1].tolist()
    assert tokenizer.decode(stopped.tokens) == stop


def test_a_response_goes_on_across_an_update_and_each_token_names_its_weights(engine, server, models):
    before, group = tokens_processed(server), Group(list(range(200)), list(range(100)))
    with ThreadPoolExecutor(1) as thread:
        sampling = thread.submit(generate, engine, [group], SamplingParams(300, 1.0, reports_routing=True))
        wait_for(lambda: tokens_processed(server) > before + 1000, 60, pause=0.01)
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
        assert len(sample.experts) == 199 + len(sample.tokens)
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


LONG = [Group([5], list(range(5000)))], SamplingParams(400, 1.0)


def test_a_stop_abandons_sampling_and_leaves_a_colocated_server_asleep(connect, server, models, monkeypatch):
    monkeypatch.setattr(client, "REQUESTS_IN_FLIGHT", 8)
    engine, before = connect("colocated"), tokens_processed(server)
    engine.load(weights_of(models[0]))

    def check():
        if tokens_processed(server) > before:
            raise Stopped

    with pytest.raises(Stopped):
        generate(engine, *LONG, check)
    assert ask(server, "/is_sleeping", method="GET")["is_sleeping"]
    ask(server, "/wake_up")


def test_a_server_is_timed_by_its_tokens_and_not_by_its_answers(engine, server, monkeypatch):
    monkeypatch.setattr(client, "REQUESTS_IN_FLIGHT", 8)
    impatient = client.VllmClient(replace(server, timeout=5), StopRule(None, tiny.STOP_TOKENS))
    engine = engine_of(lambda *_: SimpleNamespace(generate=impatient.generate, close=lambda: None))
    started = time.monotonic()

    def check():
        if time.monotonic() > started + 12:
            raise Stopped

    with pytest.raises(Stopped):
        generate(engine, *LONG, check)

    ask(server, "/pause?mode=keep")  # it goes on answering, but samples nothing
    with pytest.raises(RunError, match=r"the server has not sampled a token for 5 s. Its log is .*vllm.log"):
        generate(engine, GROUPS, SamplingParams(8, 1.0))
    ask(server, "/abort_requests", {})
    ask(server, "/resume")


def test_samples_follow_their_seeds_and_stay_within_the_tokenizer(engine):
    groups = [Group([5, 6], list(range(32))), Group([5, 6], [7])]
    many, (again,) = generate(engine, groups, SamplingParams(8, 2.0))
    assert again.tokens == many[7].tokens
    assert len({tuple(sample.tokens) for sample in many}) > 28
    assert max(token for sample in many for token in sample.tokens) < tiny.TOKENS
    assert {sample.tokens[-1] in tiny.STOP_TOKENS for sample in many} == {True, False}
    assert not any(token in tiny.STOP_TOKENS for sample in many for token in sample.tokens[:-1])


def test_under_each_template_the_trained_ids_are_the_sampled_ones(engine, server, models, public_data, tmp_path):
    rows = [{"prompt": "Go", "answer": role} for role in ("user", "tool", "inline")]
    settings = {"data.train": tiny.write_jsonl(tmp_path / "a.jsonl", rows), "task.name": CHATTER, "task.workers": 1}
    settings |= {"task.max_turns": 3, "task.max_turn_tokens": 8, "rollout.max_response_tokens": 300}
    config = config_from(settings | {"rollout.prompts_per_step": 3, "rollout.samples_per_prompt": 3})
    answers, policy = set(), reference.load_policy(models[0])
    direct = client.VllmClient(server, StopRule(tiny.make_tokenizer(), tiny.STOP_TOKENS))

    async def record(request):
        completion = await direct.generate(request)
        answers.add((tuple(request.tokens), tuple(completion.tokens)))
        return completion

    # A sampler that is given no server has the worker's requests pass through this process.
    recording = engine_of(lambda *_: SimpleNamespace(generate=record, close=lambda: None))
    for name in TEMPLATES:
        folder = ModelFolder(models[0])
        folder.tokenizer = tokenizer = released_tokenizer(public_data, name)
        prompts = Prompts(config, tokenizer, folder.vocab_size, 512)
        answers.clear()
        with open_nodes(config, folder, prompts) as nodes:
            sampler = EpisodeSampler(config, prompts.tasks, recording, nodes, None)
            sampling = sampler.sample_whole(prompts.training_slice(0, 3), 3, SamplingParams(300, 1.0), "train/1")
            batch = to_batch(event_loop.run(sampling))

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


def test_a_special_token_works_as_a_stop_string(engine):
    assert_stops_at_special_token(engine)


def test_a_response_cut_short_by_the_context_is_an_error(engine):
    with pytest.raises(RunError, match="with no stop token"):
        generate(engine, [Group([5] * 511, list(range(8)))], SamplingParams(8, 1.0))


def test_logprobs_that_are_not_finite_are_an_error(engine, models):
    engine.load((name, tensor * torch.nan) for name, tensor in weights_of(models[0]))
    with pytest.raises(RunError, match="not finite"):
        generate(engine, [Group([5], [1])], SamplingParams(1, 1.0))


def test_every_sampling_parameter_is_one_that_vllm_knows(vllm_environment):
    import vllm

    assert (
        client.sampling_parameters(Request([], SamplingParams(1, 1.0), 0), []).keys()
        <= inspect.signature(vllm.SamplingParams).parameters.keys()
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
    assert ask(server, "/is_paused", method="GET")["is_paused"]
    with pytest.raises(RunError, match="refusing to sample"):
        generate(engine, GROUPS, SamplingParams(1, 1.0))
