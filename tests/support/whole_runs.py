"""Checks of a whole run against the reference, and faults to put into one."""

import pytest
import torch

from megatron_easyppo.errors import Stopped
from megatron_easyppo.weights.convert import convert
from megatron_easyppo.weights.folder import ModelFolder
from support import reference, tiny
from support.ranks import cli, config_from, processes_of
from support.tiny import overrides, read_jsonl
from support.updates import load_updates


def tamper_with_the_sync(change, job):
    weights = job.actor.network.weights
    job.actor.network.weights = lambda: change(weights())


def request_a_shutdown(step, job):
    """The request arrives during that step's weight sync."""
    push = job.sampling.weight_sync.push

    def push_or_stop(weights, current_step):
        if current_step == step:
            raise Stopped("stopped on request")
        push(weights, current_step)

    job.sampling.weight_sync.push = push_or_stop


def swap_gate_and_up(weights):
    swapped = {"gate_proj": "up_proj", "up_proj": "gate_proj"}
    return [(".".join(swapped.get(part, part) for part in name.split(".")), tensor) for name, tensor in weights]


def batch_of(run, step):
    return read_jsonl(run / f"rollouts/step_{step:06}.jsonl")


def assert_trained_as_the_reference_does(settings, rows, on_policy=True):
    """Every job of the run must have called `save_updates`."""
    config = config_from(settings)
    trainer = reference.Trainer(settings["model.path"], config, tiny.TOKENS, load_updates(settings["run.dir"]))
    for row in rows:
        responses = reference.saved_responses(
            batch_of(settings["run.dir"], row["step"]), config.rollout.samples_per_prompt
        )
        if on_policy:
            sampled = torch.tensor([logprob for response in responses for logprob in response.sampler_logprobs])
            torch.testing.assert_close(sampled, trainer.outputs(responses)["logprobs"], atol=1e-4, rtol=0)
        expected = trainer.step(responses, train_actor=row["step"] > config.critic_only_steps)
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-4, rel=1e-4)
    trainer.assert_same_updates()


def assert_each_step_sampled_from_the_last_update(settings, environment, tolerance):
    settings |= {"rollout.engine": "vllm", "run.steps": 4, "run.save_every": 1, "run.keep_last": 4}
    cli("train", *overrides(settings | {"actor.lr": 3e-3, "rollout.sync_bucket_megabytes": 0.1}), env=environment)
    run = settings["run.dir"]
    assert not processes_of(run)
    assert all(row["rollout/logprob_gap"] < tolerance for row in read_jsonl(run / "metrics.jsonl")[1:])

    policies = [reference.load_policy(settings["model.path"])]
    for step in (1, 2, 3):
        convert(ModelFolder(run / f"checkpoints/step_{step:06}"), run / f"export_{step}")
        policies.append(reference.load_policy(run / f"export_{step}"))

    @torch.no_grad()
    def gap(step, policy):
        lines = read_jsonl(run / f"rollouts/step_{step:06}.jsonl")
        responses = reference.saved_responses(lines, 4)
        expected = torch.cat([reference.logprobs_and_entropy(policy, r, tiny.TOKENS)[0] for r in responses])
        return (torch.tensor([logprob for line in lines for logprob in line["logprobs"]]) - expected).abs().mean()

    assert all(gap(step, policies[step - 1]) < tolerance for step in (1, 2, 3, 4))
    assert all(gap(step, policies[step - 2]) > 0.1 for step in (3, 4))  # so stale weights could not have passed
