"""The rows of `verify`, each a small job of its own on all the nodes, and the table of their outcomes."""

import json
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from megatron_easyppo.cluster.hardware import fp8_hardware
from megatron_easyppo.cluster.launcher import Launcher, open_launcher
from megatron_easyppo.cluster.nodes import Allocation, NodeLost
from megatron_easyppo.commands.preflight import check_job
from megatron_easyppo.commands.train import TRAIN
from megatron_easyppo.commands.verify import toy
from megatron_easyppo.config import load_config
from megatron_easyppo.errors import RunError, Stopped
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.trainer import fp8

log = logging.getLogger(__name__)

# A check's name, the reason to skip it if there is one, and its function, which returns its finding.
Row = tuple[str, str | None, Callable[[RunFolder], str]]


def verify(folder: Path, allocation: Allocation) -> None:
    with open_launcher(allocation, RunFolder(folder)) as launcher:
        folder = launcher.peers.from_head(lambda: folder / time.strftime("%Y%m%d_%H%M%S"))
        log.info("no config is given, so the nodes are tested on tiny models; logs are in %s", folder)
        checks, outcomes = _Checks(launcher, launcher.peers.from_head(lambda: toy.create(folder))), []
        for number, (name, reason_to_skip, check) in enumerate(checks.rows(), 1):
            if reason_to_skip:
                outcomes.append(("skip", name, reason_to_skip))
                continue
            log.info("checking: %s", name)
            try:
                outcomes.append(("pass", name, check(RunFolder(folder / f"row_{number}"))))
            except (Stopped, NodeLost):
                raise
            except RunError as error:
                outcomes.append(("FAIL", name, str(error)))
        if launcher.peers.is_head:
            width = max(len(name) for _, name, _ in outcomes)
            print(*(f"{verdict}  {name:{width}}  {detail}" for verdict, name, detail in outcomes), sep="\n", flush=True)
    if failed := [name for verdict, name, _ in outcomes if verdict == "FAIL"]:
        raise RunError(f"{len(failed)} check(s) failed; their logs are in {folder}")


class _Checks:
    def __init__(self, launcher: Launcher, settings: list[str]) -> None:
        self._launcher, self._peers, self._gpus = launcher, launcher.peers, sum(launcher.gpus)
        # A prompt for each server, and as many kinds of parallelism as fit. Pipeline stages are furthest apart.
        self._settings = [*settings, f"rollout.prompts_per_step={max(2, self._gpus)}"]
        tensor = 2 if self._gpus % 4 == 0 < self._gpus and all(count % 2 == 0 for count in launcher.gpus) else 1
        self._layout = [f"parallel.tensor={tensor}", f"parallel.pipeline={2 - self._gpus % 2}"]

    def rows(self) -> Iterator[Row]:
        def missing(module: str, name: str) -> str | None:
            return None if all(self._peers.on_all(lambda: bool(find_spec(module)))) else f"{name} is not installed"

        no_gpu = None if self._gpus else "needs a GPU"
        no_te, no_vllm = no_gpu or missing("transformer_engine", "Transformer Engine"), missing("vllm", "vLLM")
        hardware = [] if no_gpu else self._peers.on_all(fp8_hardware)

        def missing_hardware(recipe: str) -> str | None:
            return (
                None
                if all(fp8.runs_on(recipe, *node) for node in hardware)
                else f"needs {fp8.RECIPES[recipe].hardware}"
            )

        plain, te = "model.transformer_engine=false", "model.transformer_engine=true"
        backend, nodes = "NCCL" if self._gpus else "gloo", len(self._peers.nodes)
        yield f"{backend} across {nodes} node(s)", None, partial(self._check, "collectives", [plain])
        yield "bf16 against fp32", None, partial(self._check, "layers", [plain])
        yield "Transformer Engine against plain layers", no_te, partial(self._check, "layers", [te])
        for recipe in fp8.RECIPES:
            # No sampler has drawn this check's batch, so there is none to correct for.
            check = partial(self._check, "layers", [f"model.fp8={recipe}", "actor.importance_cap=null"])
            yield f"{recipe} FP8 against bf16", no_te or missing_hardware(recipe), check
        colocated = [*self._layout, "model.offload=true"]
        yield "weight sync, colocated", no_vllm, partial(self._sync, colocated)
        one_gpu = "needs two GPUs" if self._gpus == 1 else None
        yield "weight sync, separate", no_vllm or one_gpu, partial(self._sync, ["rollout.placement=separate"])
        reason_to_skip = no_gpu or no_vllm or missing_hardware("tensorwise")
        yield "weight sync, FP8 rollouts", reason_to_skip, partial(self._sync, [*colocated, "rollout.fp8=per_tensor"])
        yield "save and resume", None, partial(self._resume, [], [])
        yield "save in Transformer Engine, resume in plain layers", no_te, partial(self._resume, [te], [plain])

    def _check(self, name: str, settings: list[str], run: RunFolder) -> str:
        fixed = ["model.dtype=bfloat16", "model.offload=false", "rollout.engine=transformers"]
        self._launch(f"megatron_easyppo.commands.verify.checks:{name}", run, [*self._layout, *fixed, *settings])
        return self._peers.from_head((run.path / "finding.txt").read_text)

    def _sync(self, settings: list[str], run: RunFolder) -> str:
        """Check the weight sync on a short run, whose sampler must keep giving the trainer's log-probs."""
        rows = self._train(run, [*settings, "rollout.engine=vllm", "run.steps=3"])
        gap, moved = max(row["rollout/logprob_gap"] for row in rows), rows[-1]["actor/kl"]
        finding = f"log-probs differ by {gap:.1e} at most, while the actor moves by a KL of {moved:.1e}"
        if not gap < moved**0.5 / 3:  # stale weights would show a gap of about the KL's square root
            raise RunError(finding)
        return finding

    def _resume(self, saving: list[str], resuming: list[str], run: RunFolder) -> str:
        settings = [*self._layout, "rollout.engine=transformers", "run.steps=2", "run.save_every=1"]
        unbroken = self._train(run, settings + saving)[-1]
        self._peers.from_head(lambda: shutil.rmtree(run.checkpoints / "step_000002"))
        resumed = self._train(run, settings + resuming)[-1]
        names = ("actor/grad_norm", "critic/grad_norm", "critic/loss")
        error = max(abs(resumed[name] - unbroken[name]) / (abs(unbroken[name]) + 1e-8) for name in names)
        limit = 0.1 if self._gpus else 1e-6  # fused attention's backward pass is not deterministic
        finding = f"the next step's critic loss and gradient norms differ by {error:.1e} (limit {limit:g})"
        if not error <= limit:
            raise RunError(finding)
        return finding

    def _train(self, run: RunFolder, settings: list[str]) -> list[dict[str, float]]:
        self._launch(TRAIN, run, settings)
        return self._peers.from_head(lambda: [json.loads(line) for line in run.metrics.read_text().splitlines()])

    def _launch(self, work: str, run: RunFolder, settings: list[str]) -> None:
        config = load_config([*self._settings, *settings, f"run.dir={run.path}"])
        self._launcher.run(check_job(self._launcher, config), work)
