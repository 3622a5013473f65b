"""python -m tools.study [FOLDER]: trains every arm with every seed, then writes the findings. It resumes."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import yaml

from . import findings, plan, savings, toy


def command(*words: object) -> None:
    """On one thread, so that the results do not depend on how many cores there are."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    line = [sys.executable, "-m", "megatron_easyppo", *map(str, words)]
    if (done := subprocess.run(line, env=environment, capture_output=True, text=True)).returncode:
        sys.exit(done.stderr)


def prepare(folder: Path, layers: int = 2) -> None:
    if not (folder / "base.yaml").exists():
        toy.create(folder, layers)
    files = {"train": str(folder / "train.jsonl"), "eval": str(folder / "heldout.jsonl")}
    model = {"path": str(folder / "model"), "dtype": "float32"}
    (folder / "base.yaml").write_text(yaml.dump(plan.BASE | {"model": model, "data": files}))


def run_arm(folder: Path, arm: str, seed: int, arms: dict[str, list[str]] = plan.ARMS) -> None:
    run = folder / "runs" / f"{arm}_seed{seed}"
    command("train", folder / "base.yaml", *arms[arm], f"run.seed={seed}", f"run.dir={run}")
    if arms[arm] == plan.CLIPS.get(arm) and not (run / "eval.json").exists():
        command("eval", run / "config.yaml", f"model.path={run}/checkpoints/step_{plan.STEPS:06}")
    print(f"finished {run.name}", flush=True)


def provoke(folder: Path, cause: str, seed: int) -> None:
    parent, run = folder / "runs" / f"{plan.EASYPPO}_seed{seed}", folder / "collapses" / f"{cause}_seed{seed}"
    step, mistake = plan.COLLAPSES[cause]
    fork = [f"run.fork={parent}/checkpoints/step_{step:06}", f"run.steps={step + plan.COLLAPSE_STEPS}"]
    command("train", parent / "config.yaml", *fork, *mistake, "run.keep_last=2", f"run.dir={run}")
    print(f"finished {run.name}", flush=True)


def study_claims(folder: Path, pool: ThreadPoolExecutor) -> str:
    prepare(folder)
    list(pool.map(lambda job: run_arm(folder, *job), product(plan.ARMS, plan.SEEDS)))
    list(pool.map(lambda job: provoke(folder, *job), product(plan.COLLAPSES, plan.SEEDS)))
    return findings.write(folder)


def study_savings(parent: Path, pool: ThreadPoolExecutor) -> str:
    """The arms take turns, so that a change in the machine's speed does not fall on one of them."""
    prepare(folder := parent / "savings", savings.LAYERS)
    list(pool.map(lambda job: run_arm(folder, job[1], job[0], savings.ARMS), product(plan.SEEDS, savings.ARMS)))
    return savings.write(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs/study"))
    parser.add_argument("--jobs", type=int, default=min(8, len(os.sched_getaffinity(0))), help="runs at a time")
    parser.add_argument("--savings", action="store_true", help="study the cheaper critics instead, in FOLDER/savings")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        print((study_savings if options.savings else study_claims)(options.folder.absolute(), pool))


if __name__ == "__main__":
    main()
