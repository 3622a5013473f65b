"""Running the product on real ranks: a function on forked ones, or a command as a user types it."""

import multiprocessing.forkserver
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.nodes import LOOPBACK, Node
from megatron_easyppo.cluster.placement import place
from megatron_easyppo.cluster.world import World
from megatron_easyppo.commands.starting_models import open_actor, open_critic, starting_value_range
from megatron_easyppo.config import load_config, resolve
from megatron_easyppo.config.loading import SHIPPED
from megatron_easyppo.losses.advantages import Targets
from megatron_easyppo.sampling.vllm.plugin import SECRET_VARIABLE
from megatron_easyppo.weights.folder import ModelFolder
from support.tiny import overrides, read_jsonl

OVERLAYS = sorted(path.stem for path in SHIPPED.glob("algorithm/*.yaml"))


@cache
def _fork_server():
    """Importing Megatron takes longer than most cases run, so ranks are forked from a server that has done it once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.preload"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        multiprocessing.forkserver.ensure_running()
    return context


class RankFailed(Exception):
    pass


def on_ranks(count, function, *arguments, gpus=False, gpu_libraries=False, timeout=240, hang_timeout=600):
    """Call function(world, *arguments) on `count` new ranks, and return rank 0's result."""
    context = multiprocessing.get_context("spawn") if gpus or gpu_libraries else _fork_server()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            context.Process(target=_rank, args=(folder, rank, count, gpus, hang_timeout, function, arguments))
            for rank in range(count)
        ]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + timeout
        try:
            while not all(rank.exitcode == 0 for rank in ranks):
                if any(rank.exitcode for rank in ranks):
                    raise RankFailed("\n".join(path.read_text() for path in folder.glob("error_*")))
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the ranks are still running after {timeout} s")
                time.sleep(0.02)
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        return pickle.loads((folder / "result").read_bytes())


def _rank(folder, rank, count, gpus, hang_timeout, function, arguments):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", SECRET_VARIABLE: folder.name}
    torch.set_num_threads(1)
    try:
        world = World(dist.FileStore(f"{folder}/rendezvous", count), rank, count, rank if gpus else None, hang_timeout)
        result = function(world, *arguments)
        if world.is_leader:
            (folder / "result").write_bytes(pickle.dumps(result))
        world.wait_for_all()
    except BaseException:
        (folder / f"error_{rank}").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def config_from(settings):
    """Resolved for a CPU."""
    return resolve(unresolved_config(settings), on_gpus=False)


def unresolved_config(settings):
    """The entry "overlay" names a method."""
    settings = {"model.path": "unused", "data.train": "unused", "model.dtype": "float32"} | settings
    overlays = [f"algorithm/{settings.pop('overlay')}"] if "overlay" in settings else []
    return load_config(overlays + overrides(settings))


def rank_count(config):
    return len(place(config, [0]).ranks)


def layout(tensor=1, pipeline=1, data=1, **others):
    sizes = {"tensor": tensor, "pipeline": pipeline, "data": data} | others
    return {f"parallel.{name}": size for name, size in sizes.items()}


def build_models(world, folder, config):
    """The actor and the critic. Megatron is imported here so that only ranks pay for it."""
    from megatron_easyppo.job_setup import build_models

    separate = {"critic": ModelFolder(Path(config.critic.path), critic=True)} if config.critic.path else {}
    return build_models({"actor": ModelFolder(folder)} | separate, config, world.device)


def prepare_step(actor, critic, batch, early=()):
    """Without its metrics."""
    from megatron_easyppo.algorithm.step import prepare_step

    return prepare_step(actor, critic, batch, early)[0]


def unit_advantages(batch):
    """A prepared step for an actor's update, which costs no pass."""
    from megatron_easyppo.algorithm.records import PreparedStep

    return PreparedStep(Targets(advantages=torch.ones(len(batch.rewards))))


def check_model(folder, settings):
    """As a launcher does before it starts any process."""
    config = config_from({"model.path": folder} | settings)
    place(config, [0])
    open_critic(config, open_actor(config, on_gpus=False), on_gpus=False)


def launch_of(config, scratch, servers=(), deadline=None):
    """As a launcher on one node without GPUs would describe the job."""
    placement, nodes = place(config, [0]), [Node("here", LOOPBACK)]
    model = Path(config.model.path)
    critic = model.exists() and open_critic(config, ModelFolder(model), on_gpus=False)
    config = config.with_changes({"critic.value_range": starting_value_range(config)})
    return Launch("", config, model, nodes, placement, list(servers), None, deadline, scratch, critic and critic.root)


def train(settings, prepare=None, deadline=None, timeout=240):
    """The trainer without its launcher; `prepare(job)` runs on each rank first, and may return another job.

    Returns the run's metrics.
    """
    config = config_from(settings)
    Path(config.run.dir, "logs").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        launch = launch_of(config, Path(scratch), deadline=deadline)
        limits = {"timeout": timeout, "hang_timeout": config.run.hang_timeout_seconds}
        on_ranks(rank_count(config), _train, launch, prepare, **limits)
    return read_jsonl(Path(config.run.dir, "metrics.jsonl"))


def _train(world, launch, prepare):
    from megatron_easyppo.job_setup import open_job
    from megatron_easyppo.train import train

    with open_job(launch, world) as job:
        train((prepare and prepare(job)) or job)


def command(*words):
    return [sys.executable, "-m", "megatron_easyppo", *map(str, words)]


def cli(*words, status=0, timeout=600, **options):
    result = subprocess.run(command(*words), capture_output=True, text=True, timeout=timeout, **options)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stdout + result.stderr
    return result


def wait_for(condition, seconds, pause=0.1):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


@contextmanager
def started(*words, **options):
    with subprocess.Popen(command(*words), stderr=subprocess.PIPE, text=True, **options) as launcher:
        try:
            yield launcher
        finally:
            launcher.kill()


@contextmanager
def two_nodes(settings, environment, *flags):
    """Launchers that are started by hand. What each of them starts finds its node's rank in TEST_NODE."""
    with ExitStack() as stack:
        words = ["train", *overrides(settings), *flags, "--nodes=2", "--head=127.0.0.1"]
        yield [
            stack.enter_context(started(*words, f"--node-rank={rank}", env=environment | {"TEST_NODE": str(rank)}))
            for rank in range(2)
        ]


def has_reached(run, step):
    metrics = run / "metrics.jsonl"
    return metrics.exists() and f'"step": {step},' in metrics.read_text()


@contextmanager
def running(settings, environment):
    """A run that has done two steps, and would go on for a long time."""
    with started("train", *overrides(settings | {"run.steps": 10_000}), env=environment) as launcher:
        wait_for(lambda: has_reached(settings["run.dir"], 2) or launcher.poll() is not None, 300)
        assert launcher.poll() is None, launcher.stderr.read()
        yield launcher


def processes_of(run):
    """The live processes that write to a run's logs: its ranks, its servers and all their children."""
    found = []
    for output in Path("/proc").glob("[0-9]*/fd/1"):
        with suppress(OSError):
            if output.readlink().is_relative_to(run):
                found.append(int(output.parts[2]))
    return found
