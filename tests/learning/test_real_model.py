"""SmolLM2-135M-Instruct, downloaded from the hub: the quick start, and GSM8K through vLLM."""

import pytest
import torch
import transformers
from support import reference
from support.batches import to_batch
from support.ranks import build_models, cli, config_from, layout, on_ranks, processes_of, started, wait_for
from support.tiny import overrides, read_jsonl, write_jsonl

from megatron_easyppo.runs.folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    "saving",
    [
        [],
        ["shared_trunk"],
        ["actor.lora_rank=16", "actor.lr=3e-4", "critic.lora_rank=16", "critic.lr=2e-4", "run.steps=9"],
    ],
    ids=["whole", "shared_trunk", "lora"],
)
def test_the_quick_start_learns(tmp_path, cpu_environment, saving):
    print(cli("train", "quickstart", *saving, cwd=tmp_path, env=cpu_environment, timeout=3000).stdout)
    rows = read_jsonl(tmp_path / "runs/quickstart/metrics.jsonl")
    assert rows[0]["eval/heldout/reward"] < 0.3 and rows[-1]["eval/heldout/reward"] > 0.8


def trainer_logprobs(world, checkpoint, config, responses):
    actor, _ = build_models(world, checkpoint, config)
    batch = to_batch(responses)
    return actor.network.forward(batch, batch.episode_mask())[:, 0]


@pytest.mark.vllm
def test_gsm8k_through_vllm_is_rehearsed_killed_resumed_and_exported(tmp_path, public_data, vllm_environment):
    run = tmp_path / "run"
    settings = layout(pipeline=2) | {
        "run.dir": run,
        "run.steps": 4,
        "run.save_every": 1,
        "run.save_rollouts": True,
        "model.path": MODEL,
        "model.micro_batch_tokens": 512,
        "data.train": public_data / "math/gsm8k_train_2000.jsonl",
        "data.eval": write_jsonl(tmp_path / "test.jsonl", read_jsonl(public_data / "math/gsm8k_test.jsonl")[:16]),
        "data.max_prompt_tokens": 320,
        "eval.every": 4,
        "eval.samples_per_prompt": 1,
        "rollout.engine": "vllm",
        "rollout.prompts_per_step": 8,
        "rollout.samples_per_prompt": 4,
        "rollout.max_response_tokens": 192,
        "actor.lr": 1e-5,
        "actor.lr_warmup_steps": 0,
        "critic.lr": 1e-5,
        "critic.lr_warmup_steps": 0,
        "critic.only_steps": 1,
    }
    print(rehearsal := cli("verify", *overrides(settings), env=vllm_environment, timeout=3000).stdout)
    assert "The rehearsal passed" in rehearsal and not run.exists()

    with started("train", *overrides(settings), env=vllm_environment) as launcher:
        wait_for(lambda: (run / "checkpoints/step_000002").exists() or launcher.poll() is not None, 2000)
        assert launcher.poll() is None, launcher.stderr.read()
        launcher.kill()
    wait_for(lambda: not processes_of(run) and not RunFolder(run).is_in_use(), 60)
    print(resumed := cli("train", *overrides(settings), env=vllm_environment, timeout=3000).stdout)
    assert f"resuming from {run}/checkpoints/step_000002" in resumed
    _, *rows = read_jsonl(run / "metrics.jsonl")
    assert [row["step"] for row in rows] == [1, 2, 3, 4]
    assert all(row["rollout/logprob_gap"] < 1e-4 and not row["reward/errors"] for row in rows)
    assert rows[-1]["actor/kl"] > 1e-4

    cli("convert", run, tmp_path / "export")
    export = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    responses = reference.saved_responses(read_jsonl(run / "rollouts/step_000004.jsonl"), 4)
    with torch.no_grad():
        exported = torch.cat([reference.logprobs_and_entropy(export, response, None)[0] for response in responses])
    trained = on_ranks(2, trainer_logprobs, run / "checkpoints/step_000004", config_from(settings), responses)
    difference = (exported - trained).abs()
    print(f"export against trainer, {len(trained)} tokens: mean {difference.mean():.1e}, max {difference.max():.1e}")
    assert difference.mean() < 2e-5 and difference.max() < 1e-3
