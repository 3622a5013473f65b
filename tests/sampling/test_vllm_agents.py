"""The manual's three agents, each with its real client, and the tools task train through one real vLLM server."""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from support import reference, tiny
from support.agents import make_calling_model
from support.ranks import cli, processes_of
from support.tasks import manual_example
from support.tiny import overrides, read_jsonl
from support.whole_runs import batch_of

from megatron_easyppo.weights.convert import convert
from megatron_easyppo.weights.folder import ModelFolder

pytestmark = pytest.mark.vllm

TASKS = {"openai": "my_task.py:MyAgent", "sdk": "sdk_task.py:Delegating", "harness": "harness_task.py:Harness"}


def test_real_clients_train_on_the_tokens_that_were_sampled(tmp_path, vllm_environment):
    for file in ("my_agent.py", *(task.partition(":")[0] for task in TASKS.values())):
        path = manual_example(tmp_path, file)
        # The tiny model can spell only one call, so every agent's tool takes its name.
        path.write_text(path.read_text().replace('"multiply"', '"bash"').replace('"ask_helper"', '"bash"'))
    (tmp_path / "own.py").write_text("def bash(command: str, input: str): return command")
    model = make_calling_model(tmp_path / "model")
    settings = tiny.run_settings(tmp_path, model)
    del settings["task.reward"], settings["data.eval"]
    sources = [*TASKS, "tools"]
    tiny.write_jsonl(settings["data.train"], [{"prompt": "Go", "answer": 1, "data_source": each} for each in sources])
    settings |= {
        "task.name": "tools",
        "task.tools": f"{tmp_path}/own.py:bash",
        "task.by_source": json.dumps({source: f"{tmp_path}/{task}" for source, task in TASKS.items()}),
        "task.max_calls": 6,
        "task.timeout_seconds": 120,
        "rollout.engine": "vllm",
        "rollout.prompts_per_step": 4,
        "rollout.samples_per_prompt": 2,
        "rollout.max_response_tokens": 2000,
        "data.max_prompt_tokens": 6000,
        "actor.filter_truncated": False,
        "actor.entropy_coef": 0.1,  # so that the actor moves, though a random model earns nothing
        "critic.only_steps": 0,
        "run.steps": 2,
        "run.save_every": 1,
    }
    variables = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "MSWEA_GLOBAL_CONFIG_DIR": str(tmp_path),
    }
    cli("train", *overrides(settings), env=vllm_environment | variables, timeout=850)
    run = settings["run.dir"]
    assert not processes_of(run)
    assert all(
        row["rollout/logprob_gap"] < 1e-4 and not row["reward/errors"] for row in read_jsonl(run / "metrics.jsonl")
    )

    convert(ModelFolder(run / "checkpoints/step_000001"), tmp_path / "updated")
    policies, tokenizer = (
        [reference.load_policy(each) for each in (model, tmp_path / "updated")],
        ModelFolder(model).tokenizer,
    )
    gaps, stale_gaps, lines_of = defaultdict(list), [], defaultdict(list)
    for step, policy in enumerate(policies, 1):
        lines = batch_of(run, step)
        for line, response in zip(lines, reference.saved_responses(lines, 2), strict=True):
            source = sources[int(line["prompt_id"][-1]) - 1]
            lines_of[source].append(line)
            gaps[source].append(largest_gap(policy, response, len(tokenizer)))
            stale_gaps.append(largest_gap(policies[0], response, len(tokenizer)))
    print({source: f"{max(own):.1e}" for source, own in gaps.items()})
    assert all(max(gaps[source]) < 1e-4 for source in sources) and max(stale_gaps) > 1e-2

    for source in sources:  # a tool's result came back, and the next call joined the segment
        assert any(len(line["turn_numbers"]) > 1 and "[tool]" in line["text"] for line in lines_of[source]), source
    assert any(part["parent"] == 0 for line in lines_of["sdk"] for part in line["later_segments"])
    assert any("hello\\n" in line["text"] for line in lines_of["harness"])  # the harness really ran the command


@torch.no_grad()
def largest_gap(policy, response, vocab_size):
    expected, _ = reference.logprobs_and_entropy(policy, response, vocab_size)
    return float((torch.tensor(response.sampler_logprobs) - expected).abs().max())
