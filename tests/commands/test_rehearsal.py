"""`verify CONFIG` takes the user's own job through every phase, and leaves its run folder alone."""

import re
from pathlib import Path

import pytest
from support import tiny
from support.ranks import cli, config_from, launch_of, layout, on_ranks, rank_count, train
from support.tiny import overrides

from megatron_easyppo.commands.verify.estimate import run_seconds
from megatron_easyppo.commands.verify.phase_records import Phase
from megatron_easyppo.commands.verify.phases import first_job, resumed_job
from megatron_easyppo.config.loading import names_settings
from megatron_easyppo.errors import RunError

PHASES = [
    "sampling and reward",
    "actor update, at the length limit",
    "critic update, at the length limit",
    "second weight sync",
    "evaluation",
    "save",
    "resume",
]


def rows_of(output):
    found = re.findall(r"^(\S.*?) +([\d.]+) s +(\S+) GiB +(\S+)", output, re.MULTILINE)
    return {title: figures for title, *figures in found}


@pytest.mark.vllm
def test_a_job_is_rehearsed_through_vllm_though_its_actor_would_wait(settings, vllm_environment):
    settings |= layout(pipeline=2) | {"rollout.engine": "vllm", "model.offload": True}
    settings |= {"critic.only_steps": 900, "run.steps": 1000, "rollout.prompts_per_step": 500}
    output = cli("verify", *overrides(settings), env=vllm_environment).stdout
    rows = rows_of(output)
    assert [title for title in rows if title in PHASES] == PHASES
    assert all(float(rows[title][2]) > 0 for title in PHASES[1:3])
    assert "32 of a step's 2000 responses were sampled" in output and "whole run (steps 1 to 1000)" in output
    assert not settings["run.dir"].exists()
    assert [path.name for path in Path(f"{settings['run.dir']}.rehearsal").glob("2*/*")] == ["logs"]


@pytest.mark.slow
def test_a_job_with_frozen_weights_is_rehearsed_on_two_replicas(settings, cpu_environment):
    settings |= layout(data=2) | {"actor.lora_rank": 4, "critic.own_layers": 1, "replay_buffer.steps": 2}
    assert "The rehearsal passed" in cli("verify", *overrides(settings), env=cpu_environment).stdout


def test_a_run_with_a_checkpoint_is_rehearsed_from_there_and_left_as_it_was(settings, cpu_environment):
    settings |= {"overlay": "grpo", "eval.every": 0}
    train(settings | {"run.steps": 2})

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in settings["run.dir"].rglob("*")}

    before, words = contents(), [f"algorithm/{settings.pop('overlay')}", *overrides(settings)]
    words[words.index("rollout.prompts_per_step=2")] = "rollout.prompts_per_step=100"
    (left_by_a_kill := Path(f"{settings['run.dir']}.rehearsal/20260101_000000/checkpoints")).mkdir(parents=True)
    result = cli("verify", *words, env=cpu_environment)
    assert "UserWarning" not in result.stderr  # of which Megatron prints several, if the launcher imports it
    output = result.stdout
    assert re.findall(r"prompts_per_step was 2 and is now (\d+)", output) == ["100"] and not left_by_a_kill.exists()
    assert "whole run (steps 3 to 3)" in output and "This job has no evaluation." in output
    assert "actor update" in rows_of(output) and "critic update" not in rows_of(output)
    assert "cannot resume" in cli("verify", *words, "run.seed=5", status=2, env=cpu_environment).stderr
    assert contents() == before


def packs_and_a_damaged_resume(world, launch):
    from megatron_easyppo.trainer.network import Network
    from megatron_easyppo.trainer.optimizer import Optimizer

    seen, backward = set(), Network.forward_backward

    def recording(network, batch, episodes, *others):
        seen.add((type(network.head).__name__, int(batch.segment_lengths[episodes].min()), int(episodes.sum())))
        return backward(network, batch, episodes, *others)

    Network.forward_backward = recording
    first_job(launch, world)
    Optimizer.restore = lambda *_: None
    with pytest.raises(RunError, match="not those that were saved"):
        resumed_job(launch, world)
    return seen


def test_both_models_train_on_full_packs_and_a_wrong_resume_is_noticed(settings, tmp_path):
    sizes = {"data.max_prompt_tokens": 50, "model.micro_batch_tokens": 150, "rollout.prompts_per_step": 8}
    config = config_from(settings | sizes | {"run.steps": 1, "critic.mini_batches": 2})
    Path(config.run.dir, "logs").mkdir(parents=True)
    seen = on_ranks(rank_count(config), packs_and_a_damaged_resume, launch_of(config, tmp_path))
    # Two sequences at the limit of 60 go into a pack, and three of 50 fill one. Each mini-batch has two packs or more.
    assert {("PolicyHead", 60, 8), ("ValueHead", 60, 4), ("PolicyHead", 50, 12), ("ValueHead", 50, 6)} <= seen


def test_a_reward_that_fails_only_in_evaluation_fails_the_rehearsal(settings, tmp_path, cpu_environment):
    (tmp_path / "picky.py").write_text(
        "def compute_score(solution_str, ground_truth, **_):\n    return 1 / (9 - int(ground_truth)) / 9\n"
    )
    settings["task.reward"] = f"{tmp_path / 'picky.py'}:compute_score"
    settings["data.eval"] = tiny.write_jsonl(tmp_path / "odd.jsonl", [{"prompt": "Say la", "answer": 9}])
    result = cli("verify", *overrides(settings), status=2, env=cpu_environment)
    assert "ZeroDivisionError" in result.stderr and result.stdout.strip().endswith("rehearsing: eval")


def test_the_estimate_counts_each_phase_as_often_as_the_run_reaches_it():
    config = config_from(
        {"run.steps": 25, "critic.only_steps": 10, "run.save_every": 10, "eval.every": 5}
        | {"rollout.prompts_per_step": 8, "rollout.samples_per_prompt": 4}
    )
    phases = [
        Phase("start", 100),
        Phase("rollout", 7, facts={"responses": 16}),
        Phase("values", 1),
        Phase("actor", 3),
        Phase("critic", 2),
        Phase("actor at the limit", 999),
        Phase("sync", 5),
        Phase("eval", 4, facts={"prompts": 2, "all_prompts": 6}),
        Phase("save", 11),
    ]
    by_name = {phase.name: phase for phase in phases}
    assert run_seconds(by_name, config, 1) == 100 + 25 * 2 * (7 + 1 + 2) + 15 * (2 * 3 + 5) + 6 * 12 + 3 * 11
    assert run_seconds(by_name, config, 21, growth=2) == 100 + 2 * (5 * 2 * 13 + 12) + 5 * 5 + 11


@pytest.mark.parametrize(
    ("word", "is_settings"),
    [("aime", True), ("aimee", True), ("missing.yaml", True), ("run.steps=1", True), ("runs/verify_7", False)],
)
def test_a_single_word_is_a_job_or_else_the_folder_for_the_tiny_models(word, is_settings):
    assert names_settings(word) == is_settings
