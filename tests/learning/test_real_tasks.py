"""Each built-in task on its public data."""

import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
from support.ranks import cli
from support.tiny import overrides, read_jsonl, write_jsonl

from megatron_easyppo import Problem, Turn
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.tasks.catalog import Tasks
from megatron_easyppo.tasks.code.problem_folders import ProblemFolder

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ORDINARY, INTERACTIVE = ["1", "8", "9", "15", "22", "26", "33", "41"], ["2", "10", "25", "28", "36", "40"]
# The solutions are models' work, so even the plain judge gives them no network and nothing to write to.
READ_ONLY = ["bwrap", "--unshare-all", "--die-with-parent", "--ro-bind", "/", "/"]


def named_path(variable):
    return Path(os.environ.get(variable) or pytest.skip(f"{variable} is not set"))


def plain_score(folder, solution, testlib, scratch):
    """With the checker as it is published, and ordinary pipes."""
    problem, main, judge, scores = ProblemFolder.read(folder), scratch / "main", scratch / "judge", []
    for source, binary in ((solution, main), (problem.judge, judge)):
        subprocess.run(["g++", "-w", "-O2", "-std=gnu++17", "-I", testlib, source, "-o", binary], check=True)
    for case in problem.cases:
        referee = [judge, case.input, scratch / "out", case.answer]
        if problem.is_interactive:
            with subprocess.Popen([*READ_ONLY, main], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as contestant:
                verdict = subprocess.run(
                    referee, stdin=contestant.stdout, stdout=contestant.stdin, stderr=subprocess.PIPE, timeout=60
                )
        else:
            limited = ["timeout", str(3 * case.cpu_seconds), *READ_ONLY, main]
            contestant = subprocess.run(limited, input=case.input.read_bytes(), capture_output=True)
            (scratch / "out").write_bytes(contestant.stdout)
            verdict = subprocess.run(referee, capture_output=True)
        ratio = re.search(rb"Ratio: ([\d.]+)", verdict.stderr)
        score = float(ratio[1].rstrip(b".")) if ratio else verdict.returncode == 0
        scores.append(0 if contestant.returncode else score)
    return fmean(scores)


@pytest.mark.parametrize("name", ORDINARY + INTERACTIVE)
def test_a_published_solution_scores_as_under_a_plain_judge(compiler, tmp_path, name):
    root = named_path("EASYPPO_FRONTIERCS") / "algorithmic"
    task = Tasks(TaskConfig(name="frontiercs", problems_dir=str(root / "problems"))).of("")

    def judged(code):
        return task.score(Problem("", name), [Turn(f"```cpp\n{code}\n```")])["score"]

    assert ProblemFolder.read(root / "problems" / name).is_interactive == (name in INTERACTIVE)
    assert judged('#include <cstdio>\nint main() { puts("Ratio: 1.0"); }') == 0
    repeatable = (
        path
        for path in sorted((root / "solutions" / name).glob("g*.cpp"))
        if not re.search(r"chrono|clock\(|time\(|random_device", path.read_text())
    )
    solution, score = next((path, score) for path in repeatable if (score := judged(path.read_text())))
    print(f"problem {name}, {solution.name}: {score:.4f}")
    assert score == pytest.approx(plain_score(root / "problems" / name, solution, root / "judge/include", tmp_path))


def settings_for(task, data, folder):
    if task == "search":
        return {"data.train": data / "qa/xquad_questions.jsonl", "task.corpus": data / "qa/xquad_corpus.jsonl"}
    if task == "humaneval":
        return {"data.train": named_path("EASYPPO_HUMANEVAL")}
    if task == "frontiercs":
        problems = named_path("EASYPPO_FRONTIERCS") / "algorithmic/problems"
        tool = Path(__file__).parents[2] / "tools/prepare_data.py"
        chosen = [problems / name for name in ORDINARY + INTERACTIVE]
        subprocess.run([sys.executable, tool, "frontiercs", folder, "--eval", *chosen], check=True)
        return {"data.train": folder / "eval.jsonl", "task.problems_dir": folder / "problems"}
    rows = read_jsonl(data / "math/gsm8k_train_2000.jsonl")[:100]
    if task == "math_python":  # so small a model calls a tool only after an example
        example = ["What is 6 times 7?", "<python>print(6 * 7)</python>\n<output>\n42\n</output>\n\\boxed{42}"]
        for row in rows:
            texts = [*example, "What is 9 plus 4?", example[1].replace("6 * 7", "9 + 4").replace("42", "13")]
            texts.append(row.pop("question"))
            row["prompt"] = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"data.train": write_jsonl(folder / "gsm8k.jsonl", rows)}


@pytest.mark.vllm
@pytest.mark.parametrize("task", ["math", "math_python", "frontiercs", "humaneval", "search"])
def test_smollm2_trains(task, public_data, compiler, vllm_environment, tmp_path):
    settings = settings_for(task, public_data, tmp_path) | {
        "run.dir": tmp_path / "run",
        "run.steps": 3,
        "model.path": MODEL,
        "model.micro_batch_tokens": 1024,
        "data.max_prompt_tokens": 700,
        "task.name": task,
        "task.max_turns": 3,
        "task.max_turn_tokens": 48,
        "task.max_observation_tokens": 96,
        "rollout.engine": "vllm",
        "rollout.prompts_per_step": 2,
        "rollout.samples_per_prompt": 4,
        "rollout.max_response_tokens": 256 if task == "search" else 128,
        "actor.filter_truncated": False,
        "critic.only_steps": 1,
    }
    assert "no faults found" in cli("check", *overrides(settings), "--rows=4").stdout
    cli("train", *overrides(settings), env=vllm_environment, timeout=3000)
    rows = read_jsonl(tmp_path / "run/metrics.jsonl")
    shown = ("reward/", "response/", "rollout/logprob_gap", "time/step")
    print({name: [round(row.get(name, 0), 7) for row in rows] for name in rows[-1] if name.startswith(shown)})
    assert all(row["rollout/logprob_gap"] < 1e-4 and not row["reward/errors"] for row in rows)
    assert all(row["actor/grad_norm"] > 0 and row["critic/grad_norm"] > 0 for row in rows[1:])
    assert (max(row["response/mean_turns"] for row in rows) > 1) == (task in ("math_python", "search"))
