"""The loop, on real ranks with the transformers engine."""

import json
from functools import partial
from pathlib import Path
from statistics import fmean

import pytest
import torch
from support import reference, tiny
from support.batches import to_batch, uneven_responses
from support.ranks import RankFailed, build_models, config_from, layout, on_ranks, prepare_step, train
from support.runs import SCHEDULE, STEPS, assert_same_run
from support.tiny import read_jsonl
from support.updates import load_updates, save_updates
from support.whole_runs import swap_gate_and_up, tamper_with_the_sync
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_easyppo.errors import RunError

FIXED_METRICS = """reward/mean reward/finished_mean reward/errors response/truncated_fraction response/mean_tokens
actor/loss actor/grad_norm actor/entropy actor/kl actor/lr critic/loss critic/grad_norm critic/explained_variance
critic/lr rollout/logprob_gap eval/heldout/reward time/step time/rollout time/actor time/critic""".split()  # noqa: SIM905


def rollouts(settings, step):
    return read_jsonl(settings["run.dir"] / f"rollouts/step_{step:06}.jsonl")


@pytest.mark.parametrize("placement", ["colocated", "separate"])
def test_a_run_is_the_reference_algorithm_on_its_own_rollouts(settings, model, placement):
    """Each step must train on that step's batch alone, sampled from that step's weights."""
    settings |= {"run.steps": 4, "critic.only_steps": 2, "rollout.temperature": 0.8, "rollout.placement": placement}
    before, *rows = train(settings, save_updates)
    figures = ("reward", "errors", "truncated_fraction", "mean_tokens", "standard_error")
    assert before.keys() == {"step", *(f"eval/heldout/{figure}" for figure in figures)}
    assert [row["step"] for row in rows] == [1, 2, 3, 4] and rows[-1].keys() >= set(FIXED_METRICS)
    assert [("actor/loss" in row, "time/sync" in row) for row in rows] == [(False, False)] * 2 + [(True, True)] * 2

    trainer = reference.Trainer(model, config_from(settings), tiny.TOKENS, load_updates(settings["run.dir"]))
    for row in rows:
        lines = rollouts(settings, row["step"])
        responses = reference.saved_responses(lines, samples_per_prompt=4)
        sampled = torch.tensor([logprob for line in lines for logprob in line["logprobs"]])
        torch.testing.assert_close(sampled, trainer.outputs(responses)["logprobs"], atol=1e-4, rtol=0)
        expected = trainer.step(responses, train_actor=row["step"] > 2) | {
            "reward/mean": fmean(line["reward"] for line in lines),
            "reward/finished_mean": fmean(line["reward"] for line in lines if not line["truncated"]),
            "response/mean_tokens": fmean(len(line["response_tokens"]) for line in lines),
            "response/truncated_fraction": fmean(line["response_tokens"][-1] not in tiny.STOP_TOKENS for line in lines),
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-4, rel=1e-4)
    trainer.assert_same_updates()

    board = EventAccumulator(str(settings["run.dir"] / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("critic/loss")] == pytest.approx([r["critic/loss"] for r in rows])


def test_a_tiny_model_learns(settings):
    rows = train(settings | {"run.steps": 20, "eval.every": 20, "rollout.samples_per_prompt": 16, "actor.lr": 3e-3})
    assert rows[0]["eval/heldout/reward"] < 0.3 and rows[-1]["eval/heldout/reward"] > 0.7


def test_warm_up_counts_the_steps_in_which_each_model_trains(settings):
    rows = train(settings | {"run.steps": 5, "actor.lr_warmup_steps": 2, "critic.lr_warmup_steps": 4, "eval.every": 0})
    assert [row["critic/lr"] for row in rows] == pytest.approx([0, 2.5e-4, 5e-4, 7.5e-4, 1e-3])
    assert [row["actor/lr"] for row in rows[1:]] == pytest.approx([0, 5e-4, 1e-3, 1e-3])
    assert rows[2]["actor/kl"] < 1e-9 < rows[3]["actor/kl"]


def test_a_stop_token_in_the_last_slot_is_not_truncation(settings):
    one_token = {"rollout.max_response_tokens": 1, "rollout.samples_per_prompt": 32, "task.truncated_reward": 0.25}
    train(settings | one_token | {"run.steps": 1})
    outcomes = {
        (line["response_tokens"][0] in tiny.STOP_TOKENS, line["truncated"], line["reward"])
        for line in rollouts(settings, 1)
    }
    assert outcomes == {(True, False, 0), (False, True, 0.25)}


@pytest.mark.parametrize("joint", [False, True])
def test_a_batch_in_which_everything_is_truncated_skips_the_actor(tmp_path, joint):
    model = tiny.make_model(tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.EOS}))
    settings = tiny.run_settings(tmp_path, model) | layout(pipeline=2) | {"critic.filter_truncated": joint}
    row = train(settings | {"run.steps": 1, "critic.only_steps": 0, "rollout.max_response_tokens": 2})[-1]
    assert row["response/truncated_fraction"] == 1
    assert ("actor/loss" in row, "critic/loss" in row) == (False, not joint)


def test_reward_errors_are_counted_and_stop_the_run_when_they_are_the_rule(settings, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def compute_score(ground_truth, **_): return {'score': 1, 'odd': 1 / ground_truth}"
    )
    row = train(settings | {"run.steps": 1, "rollout.prompts_per_step": 5, "eval.every": 0})[-1]
    assert (row["reward/errors"], row["reward/mean"]) == (4, 1)  # the failures are not in the mean
    assert row["reward/extra/odd"] == pytest.approx(fmean([1, 1 / 2, 1 / 3, 1 / 4]))

    (tmp_path / "reward.py").write_text("def compute_score(**_): return 1 / 0")
    with pytest.raises(RankFailed, match=r"failed for 5 of 8 responses, more than .*; for train:\d: ZeroDivisionError"):
        train(settings | {"run.steps": 2, "run.accept_changes": "[task.reward]"})


def drop_up(weights):
    return [(name, tensor) for name, tensor in weights if "up_proj" not in name]


@pytest.mark.parametrize(
    ("change", "message"),
    [(swap_gate_and_up, "log-probs differ from the trainer's"), (drop_up, "lacks 2 tensors, such as .*up_proj")],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_faulty_sync_stops_the_run_in_its_first_step(settings, change, message, dtype):
    with pytest.raises(RankFailed, match=message):
        train(settings | {"run.steps": 1, "model.dtype": dtype}, partial(tamper_with_the_sync, change))
    assert not (settings["run.dir"] / "checkpoints").exists()


def test_a_gradient_that_is_not_finite_is_never_saved(settings, tmp_path):
    (tmp_path / "reward.py").write_text("def compute_score(**_): return 1e38")
    with pytest.raises(RankFailed, match="the critic's gradient norm is"):
        train(settings | {"run.steps": 1, "task.reward_range": [0, 1e38]})
    assert not (settings["run.dir"] / "checkpoints").exists()


def step_on_poison(world, folder, config):
    """Only the last rank meets the NaN in the gradient; the infinite loss has a finite one."""
    _, critic = build_models(world, folder, config)
    batch, before = to_batch(uneven_responses()), dict(critic.network.weights())
    for poison, loss in [(torch.nan if world.rank == 3 else 1.0, 0.0), (1.0, torch.inf)]:
        critic.network.forward_backward(
            batch, batch.episode_mask(), lambda outputs, _, k=poison: {"loss": outputs.sum() * k}
        )
        with pytest.raises(RunError, match="the update was not applied"):
            critic.optimizer.step(loss)
        torch.testing.assert_close(dict(critic.network.weights()), before, atol=0, rtol=0)
        assert not any(share.state for share in critic.optimizer.shares.values())


def test_what_is_not_finite_on_one_rank_reaches_the_weights_of_none(model):
    on_ranks(4, step_on_poison, model, config_from(layout(pipeline=2, data=2)))


@pytest.mark.parametrize("parallel", [layout(), layout(pipeline=2, data=2)], ids=["one", "pp2-dp2"])
@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "bfloat16"])
def test_both_placements_give_the_same_training(settings, tmp_path, parallel, dtype):
    """Colocated with its offloading and a resume, against separate with its overlap."""
    settings |= SCHEDULE | parallel | {"critic.only_steps": 2, "model.dtype": dtype, "run.save_every": 1}
    train(settings | {"rollout.placement": "separate", "run.dir": tmp_path / "separate"})
    for steps in (3, STEPS):
        train(settings | {"rollout.placement": "colocated", "model.offload": True, "run.steps": steps})
    assert_same_run(settings["run.dir"], tmp_path / "separate")


def on_the_device(job):
    """Which kinds of tensor have memory."""
    kinds = {"reference": list(job.actor.reference.modules[0].parameters())}
    for name, optimizer in {"actor": job.actor.optimizer, "critic": job.critic.optimizer}.items():
        kinds[name] = list(optimizer.network.modules[0].parameters())
        kinds[f"{name} gradients"] = [parameter.main_grad for parameter in kinds[name]]
        kinds[f"{name} optimizer"] = [share.main for share in optimizer.shares.values()]
        kinds[f"{name} optimizer"] += [share.state["exp_avg"] for share in optimizer.shares.values() if share.state]
    return sorted(kind for kind, tensors in kinds.items() if any(t.untyped_storage().nbytes() for t in tensors))


def log_turns(job):
    def note(phase, *_):
        with Path(job.config.run.dir, "turns").open("a") as log:
            print(phase, *on_the_device(job), sep=", ", file=log)

    def watch(phase, owner, method):
        original = getattr(owner, method)

        def watched(*arguments):
            note(phase)
            return original(*arguments)

        setattr(owner, method, watched)

    watch("sampling", job.sampling.engine, "sampling")
    watch("saving", job.actor.optimizer, "snapshot")
    for name, network in {
        "actor": job.actor.network,
        "critic": job.critic.network,
        "reference": job.actor.reference,
    }.items():
        network.modules[0].register_forward_pre_hook(partial(note, f"{name} pass"))


def test_with_offloading_only_what_is_at_work_is_on_the_device(settings):
    train(settings | {"model.offload": True, "model.dtype": "bfloat16"}, log_turns)
    assert set((settings["run.dir"] / "turns").read_text().splitlines()) == {
        "sampling",
        "saving",
        "critic pass, critic",
        "critic pass, critic, critic gradients, critic optimizer",
        "reference pass, reference",
        "actor pass, actor",
        "actor pass, actor, actor gradients, actor optimizer",
    }


def gpu_bytes_between_turns(world, folder, config):
    actor, critic = build_models(world, folder, config)
    batch = to_batch(uneven_responses())
    prepared = prepare_step(actor, critic, batch)
    actor.update(batch, batch.episode_mask(), prepared)
    critic.update(batch, batch.episode_mask(), prepared)
    return torch.cuda.memory_allocated()


@pytest.mark.gpu
def test_offloading_frees_the_gpu(tmp_path):
    folder = tiny.make_model(tmp_path, hidden_size=1024, intermediate_size=8192)
    configs = [config_from({"model.dtype": "bfloat16", "model.offload": offload}) for offload in (False, True)]
    kept, offloaded = (on_ranks(1, gpu_bytes_between_turns, folder, config, gpus=True) for config in configs)
    assert offloaded < 0.1 * kept
