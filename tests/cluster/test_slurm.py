"""The shipped scripts on a real two-node Slurm."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import slurm as slurm_support
from support import tiny
from support.ranks import layout, processes_of
from support.requirements import unavailable
from support.runs import assert_same_run
from support.tiny import overrides, read_jsonl

from megatron_easyppo.config import load_config

pytestmark = pytest.mark.slurm

# Holds up the third batch until the job has been requeued.
GATED_REWARD = """
import os, pathlib, time
def compute_score(solution_str, **_):
    metrics = pathlib.Path({run!r}, "metrics.jsonl")
    while not os.environ.get("SLURM_RESTART_COUNT") and metrics.exists() and '"step": 2' in metrics.read_text():
        time.sleep(0.2)
    return sum(character.islower() for character in solution_str) / max(1, len(solution_str))
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    if reason := slurm_support.obstacle():
        unavailable(reason)
    with slurm_support.cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def folder(tmp_path):
    """A folder to submit jobs from. The command can only be found through its .venv."""
    (folder := tmp_path / "my project's $HOME").mkdir()
    (folder / ".venv").symlink_to(sys.prefix)
    return folder


def without_the_command(environment):
    return environment | {"PATH": "/usr/bin:/bin"}


@pytest.mark.parametrize("script", sorted(slurm_support.SCRIPTS.iterdir()), ids=lambda path: path.name)
@pytest.mark.parametrize("flags", [[], ["--mem=0", "--exclusive"], ["--gpus-per-node=0", "--mem=1G"]])
def test_slurm_accepts_every_script(slurm, script, flags):
    slurm.run("sbatch", "--test-only", *flags, script)


@pytest.mark.vllm
def test_a_job_on_two_nodes_is_signalled_saves_requeues_and_finishes(slurm, folder, model, vllm_environment):
    run = folder / 'run *; `false` $(exit 1) "a"'
    settings = tiny.run_settings(folder, model) | layout(pipeline=2) | {"run.dir": run, "run.steps": 4}
    (folder / "reward.py").write_text(GATED_REWARD.format(run=str(run)))
    settings |= {"rollout.engine": "vllm", "rollout.vllm_args": '["--max-num-seqs", "64"]', "task.timeout_seconds": 300}
    environment = without_the_command(vllm_environment)
    job = slurm.submit(["--nodes=2", "--time=30"], "train.sbatch", *overrides(settings), cwd=folder, env=environment)

    job.wait_for("step 2/4")
    slurm.run("scancel", "--batch", "--signal=USR1", job.number)
    assert job.outcome() == "COMPLETED", job.log
    assert job["RestartCnt"] == "1" and "Step 2 is saved" in job.log and "step_000002" in job.log
    assert "2 trainer rank(s) on the CPUs of 2 node(s)" in job.log and "the time limit is in 30 minutes" in job.log

    rows = read_jsonl(run / "metrics.jsonl")
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4]
    assert all(row["rollout/logprob_gap"] < 1e-4 for row in rows[1:]) and rows[-1]["actor/kl"] > 1e-3
    assert "10.77.0.2" in (run / "logs/vllm_0.log").read_text()
    assert not processes_of(run) and not list(folder.glob(".easyppo-stop*"))


NOTING_ITS_NODE = """
import pathlib, socket
def compute_score(solution_str, **_):
    pathlib.Path(__file__).with_name(f"scored_on_{socket.gethostname()}").touch()
    return sum(character.islower() for character in solution_str) / max(1, len(solution_str))
"""


def kill_the_processes_on_node2(folder):
    """Kill the processes on node 2 that run in the job's folder, except Slurm's own."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_of_the_job = Path(process.cwd()) == folder and not process.name().startswith("slurm")
            if is_of_the_job and process.environ().get("SLURM_NODEID") == "1":
                process.kill()


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_job_that_loses_a_node_finishes_by_itself_with_one_nodes_metrics(slurm, folder, model, vllm_environment):
    settings = tiny.run_settings(folder, model) | {"rollout.engine": "vllm", "run.steps": 8, "run.save_every": 2}
    (folder / "reward.py").write_text(NOTING_ITS_NODE)
    options = {"cwd": folder, "env": without_the_command(vllm_environment)}
    job = slurm.submit([], "train.sbatch", *overrides(settings | {"run.dir": "one_node"}), **options)
    assert job.outcome() == "COMPLETED" and not (folder / "scored_on_node2").exists(), job.log

    settings |= layout(data=2) | {"rollout.replicas": 2}
    job = slurm.submit(["--nodes=2"], "train.sbatch", *overrides(settings), **options)
    job.wait_for("step 5/8")
    kill_the_processes_on_node2(folder)
    assert (job.outcome(), job["RestartCnt"]) == ("COMPLETED", "1"), job.log
    print(job.log)
    assert re.search("^error: .*node2", job.log, re.MULTILINE) and "resuming from" in job.log
    assert (folder / "scored_on_node2").exists() and not list(folder.glob(".easyppo-*"))
    assert_same_run(folder / "run", folder / "one_node", tolerance=1e-4)


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize("placement", ["colocated", "separate"])
def test_a_server_spans_both_nodes_with_whole_experts_on_each(slurm, folder, vllm_environment, placement):
    model = tiny.make_model(folder / "model", "qwen3_moe", tied=False, moe_intermediate_size=64)
    settings = tiny.run_settings(folder, model) | layout(data=2) | {"rollout.placement": placement}
    settings |= {"rollout.engine": "vllm", "rollout.tensor_parallel": 2, "rollout.nodes_per_server": 2}
    settings["rollout.vllm_args"] = '["--worker-extension-cls=cpu_expert_parallel.Extension"]'
    words = overrides(settings | {"rollout.expert_parallel": True})
    job = slurm.submit(["--nodes=2"], "train.sbatch", *words, cwd=folder, env=without_the_command(vllm_environment))
    assert (job.outcome(), job["RestartCnt"]) == ("COMPLETED", "0"), job.log
    rows = read_jsonl(folder / "run/metrics.jsonl")[1:]
    assert all(row["rollout/logprob_gap"] < 1e-4 for row in rows) and rows[-1]["actor/kl"] > 1e-3
    assert "[EP Rank 1/2]" in (folder / "run/logs/vllm_0_part_1.log").read_text()


@pytest.mark.slow
def test_two_jobs_share_the_nodes_and_only_a_preempted_one_comes_back(slurm, folder, model, cpu_environment):
    settings = tiny.run_settings(folder, model) | layout(pipeline=2) | {"run.steps": 10_000, "run.save_every": 0}
    flags, options = (
        ["--nodes=2", "--gres=gpu:4", "--mem=10G"],
        {"cwd": folder, "env": without_the_command(cpu_environment)},
    )
    cancelled, preempted = (
        slurm.submit(flags, "train.sbatch", *overrides(settings | {"run.dir": name}), **options) for name in "ab"
    )
    for job in (cancelled, preempted):
        job.wait_for("step 2/")
    slurm.run("scancel", cancelled.number)
    slurm.run("scancel", "--signal=TERM", preempted.number)  # to the tasks alone, as at the start of a grace time
    preempted.wait_for("requeueing")
    slurm.run("scancel", preempted.number)
    assert (cancelled.outcome(), cancelled["RestartCnt"]) == ("CANCELLED", "0")
    assert (preempted.outcome(), preempted["RestartCnt"]) == ("CANCELLED", "1")
    for name in "ab":
        last = read_jsonl(folder / name / "metrics.jsonl")[-1]["step"]
        assert (
            max(path.name for path in (folder / name / "checkpoints").iterdir()) == f"step_{last:06}" != "step_000001"
        )
        assert not processes_of(folder / name)


def test_a_mistake_fails_the_job_for_good_even_after_a_fault(slurm, folder, cpu_environment):
    job = slurm.submit(
        ["--nodes=2", "--hold"], "train.sbatch", "run.step=3", cwd=folder, env=without_the_command(cpu_environment)
    )
    (folder / f".easyppo-restart-{job.number}").write_text('{"step": 0, "restarts": 0}')
    slurm.run("scontrol", "release", job.number)
    assert (job.outcome(), job["RestartCnt"]) == ("FAILED", "0")
    assert "did you mean run.steps" in job.log and not list(folder.glob(".easyppo-*"))
    assert "mem=2000000M" in job["tres-alloc:200"]  # all of both nodes' memory, with no flag to ask for it


def test_verify_passes_a_config_on_and_rehearses_it_on_two_nodes(slurm, folder, model, cpu_environment):
    settings = tiny.run_settings(folder, model) | layout(pipeline=2)
    job = slurm.submit([], "verify.sbatch", *overrides(settings), cwd=folder, env=without_the_command(cpu_environment))
    assert job.outcome() == "COMPLETED", job.log
    assert job.log.count("The rehearsal passed") == 1 and not settings["run.dir"].exists()


def test_a_sweep_gives_each_task_its_method_seed_and_folder(slurm, folder, model, cpu_environment):
    settings = tiny.run_settings(folder, model) | {"run.steps": 1, "task.summary_request": "seed {seed}"}
    del settings["run.dir"]
    arguments = ["sweep.sbatch", "easyppo,grpo", "5,6,7", "my sweep", *overrides(settings)]
    options = {"cwd": folder, "env": without_the_command(cpu_environment)}
    array = slurm.submit(["--array=3,6", "--mem=10G"], *arguments, **options)
    inside, beyond = (slurm_support.Job(slurm, f"{array.number}_{task}", folder) for task in (3, 6))
    assert (inside.outcome(), beyond.outcome()) == ("COMPLETED", "FAILED"), inside.log
    assert "2 of the 6 runs" in inside.log and "--array=0-5" in beyond.log
    config = load_config([str(folder / "my sweep/grpo_seed5/config.yaml")])
    assert (config.advantage.estimator, config.run.seed, config.task.summary_request) == ("grpo", 5, "seed 5")


def test_conversion_and_evaluation(slurm, folder, model, cpu_environment):
    options = {"cwd": folder, "env": without_the_command(cpu_environment)}
    job = slurm.submit([], "convert.sbatch", model, "the model", **options)
    assert job.outcome() == "COMPLETED", job.log
    settings = tiny.run_settings(folder, "the model")
    job = slurm.submit(["--nodes=2"], "eval.sbatch", *overrides(settings), **options)
    assert job.outcome() == "COMPLETED", job.log
    assert 0 < json.loads((folder / "run/eval.json").read_text())["eval/heldout/reward"] < 1


@pytest.mark.slow
def test_the_benchmark_compares_two_methods_on_two_nodes(slurm, folder, model, cpu_environment):
    (folder / "tools").symlink_to(slurm_support.SCRIPTS.parent / "tools")
    settings = overrides(tiny.run_settings(folder, model) | layout(pipeline=2))
    options = {"cwd": folder, "env": without_the_command(cpu_environment)}
    job = slurm.submit(["--nodes=2"], "benchmark.sbatch", "step", *settings, "--against=algorithm/grpo", **options)
    assert job.outcome() == "COMPLETED", job.log
    rows = {name: cells for name, *cells in re.findall(r"^\| (.+?) \| (.*?) \| (.*?) \|$", job.log, re.MULTILINE)}
    assert [bool(cell) for cell in rows["critic, s"]] == [True, False]
    assert all(float(cell.split()[0]) > 0 for cell in rows["step, s"])


@pytest.mark.vllm
@pytest.mark.slow
def test_verify_passes_its_cpu_rows(slurm, folder, vllm_environment):
    job = slurm.submit([], "verify.sbatch", cwd=folder, env=without_the_command(vllm_environment))
    assert job.outcome(850) == "COMPLETED", job.log
    print(job.log)
    rows = re.findall(r"^(pass|FAIL|skip)  (.+?)  +(.*)", job.log, re.MULTILINE)
    assert [name for verdict, name, _ in rows if verdict == "pass"] == [
        "gloo across 2 node(s)",
        "bf16 against fp32",
        "weight sync, colocated",
        "weight sync, separate",
        "save and resume",
    ]
    assert {detail for verdict, _, detail in rows if verdict != "pass"} == {"needs a GPU"}
    assert not processes_of(folder / "runs")


@pytest.mark.slow
def test_a_job_outlives_its_time_limit(slurm, folder, model, cpu_environment):
    settings = tiny.run_settings(folder, model) | layout(pipeline=2) | {"run.steps": 8, "eval.every": 0}
    # A step's rewards wait at the same time, so eight steps take 200 s at least.
    (folder / "reward.py").write_text("import time\ndef compute_score(solution_str, **_): time.sleep(25); return 1")
    flags = ["--nodes=2", "--time=3", "--signal=B:USR1@1"]  # so that only the job's own timing can save it
    job = slurm.submit(
        flags, "train.sbatch", *overrides(settings), cwd=folder, env=without_the_command(cpu_environment)
    )
    assert job.outcome(850) == "COMPLETED", job.log
    print(job.log)
    assert int(job["RestartCnt"]) >= 1 and "before the time limit, as going on" in job.log
    assert [row["step"] for row in read_jsonl(folder / "run/metrics.jsonl")] == list(range(1, 9))
