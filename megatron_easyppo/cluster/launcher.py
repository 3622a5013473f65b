"""`train` on one node: check what can be checked, start the servers and ranks, and end them all together."""

import logging
import os
import resource
import secrets
import shutil
import signal
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch

from megatron_easyppo.cluster.placement import Placement, place
from megatron_easyppo.cluster.processes import Child, Children
from megatron_easyppo.cluster.rank import Launch
from megatron_easyppo.config import Config, data_file
from megatron_easyppo.errors import RunError, UserError
from megatron_easyppo.models.folder import ModelFolder
from megatron_easyppo.rollout.vllm_plugin import SECRET_VARIABLE
from megatron_easyppo.rollout.vllm_server import Server
from megatron_easyppo.runs.checkpoints import Checkpoints
from megatron_easyppo.runs.folder import RunFolder

log = logging.getLogger(__name__)


def launch(config: Config) -> None:
    gpus = torch.cuda.device_count()
    _choose_for_hardware(config, gpus)
    for entry in config.data.train + config.data.eval:
        data_file(entry)
    placement = place(config, gpus)
    model = ModelFolder.find(config.model.path)
    model.architecture.check_layout(config)
    _ = model.weights, model.stop_tokens

    run = RunFolder(Path(config.run.dir))
    with run.locked(), tempfile.TemporaryDirectory(prefix="easyppo-", dir=_scratch_parent()) as scratch:
        latest = Checkpoints(run.checkpoints, config, model).latest
        if latest.step >= config.run.steps:
            log.info("%s is already at step %d; raise run.steps to go on, or change run.dir", run.path, latest.step)
            return
        log.info(
            "%s in %s, %d trainer rank(s) on %s, rollouts from %s; logs are in %s",
            *(config.model.path, config.model.dtype, len(placement.ranks), "GPUs" if gpus else "the CPU"),
            *(config.rollout.engine, run.logs),
        )
        servers = [Server.on_free_port(run.logs / f"vllm_{index}.log") for index in range(len(placement.servers))]
        job = Launch(config, model.path, placement.ranks, servers, Path(scratch))
        _prepare_process()
        with Children() as children:
            _start(children, job, placement, model, run)
            if failed := children.wait():
                raise _first_cause(failed, job)
    log.info("finished step %d; the run is in %s", config.run.steps, run.path)


def _choose_for_hardware(config: Config, gpus: int) -> None:
    config.model.dtype = config.model.dtype or ("bfloat16" if gpus else "float32")
    config.rollout.engine = config.rollout.engine or ("vllm" if gpus else "transformers")
    if config.rollout.engine == "vllm" and find_spec("vllm") is None:
        raise UserError(
            "rollout.engine is vllm, but vLLM is not installed: "
            "install this package with its `vllm` extra, or set rollout.engine=transformers"
        )


def _prepare_process() -> None:
    """Clean up when told to end, and let the children open a socket for each request in flight."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def _scratch_parent() -> Path | None:
    """Weights reach vLLM through files here, so memory is best. Containers often allow it only 64 MB."""
    memory = Path("/dev/shm")
    return memory if os.access(memory, os.W_OK) and shutil.disk_usage(memory).free > 8 * 2**30 else None


def _start(children: Children, job: Launch, placement: Placement, model: ModelFolder, run: RunFolder) -> None:
    def environment(sharers: int) -> dict[str, str]:
        threads = max(1, len(os.sched_getaffinity(0)) // sharers)
        return {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo", **os.environ, SECRET_VARIABLE: secret}

    secret = secrets.token_urlsafe()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    for index, (server, gpus) in enumerate(zip(job.servers, placement.servers, strict=True)):
        devices = [visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus]
        variables = environment(len(job.servers) * job.config.rollout.tensor_parallel) | server.environment(devices)
        command = server.command(job.config, model, on_gpu=bool(gpus))
        children.start(f"vLLM server {index}", command, variables, server.log, is_service=True)

    # Libraries print to the logs. Only the progress display is given the terminal.
    terminal = os.dup(sys.stdout.fileno())
    for rank in range(len(job.gpus)):
        # With one queue, Megatron's tensor-parallel collectives start in time to overlap its matmuls.
        variables = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} | environment(len(job.gpus))
        command = job.command(rank, terminal)
        children.start(f"trainer rank {rank}", command, variables, run.rank_log(rank), descriptors=[terminal])
    os.close(terminal)


def _first_cause(failed: list[Child], job: Launch) -> RunError:
    """A process that was killed, or a server, has left no report; what the ranks report is then only its echo."""
    silent = [child for child in failed if child.is_service or child.process.returncode < 0]
    return (None if silent else job.reported_failure()) or RunError((silent or failed)[0].obituary())
