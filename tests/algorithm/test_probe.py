"""The probe's norms are those of a plain loop, and it changes nothing."""

import statistics

import pytest
import torch
from support import reference
from support.ranks import layout, train
from support.runs import SCHEDULE, assert_same_run
from support.tiny import read_jsonl

from megatron_easyppo.runs.probes import PromptGradient, correlation, dominating


@pytest.mark.parametrize(
    "change", [layout(data=2) | {"model.offload": True}, layout(2, 2) | {"critic.noise_normalize": False}]
)
def test_each_prompts_norm_is_that_of_transformers(settings, model, change):
    sizes = {"run.steps": 1, "rollout.prompts_per_step": 3, "critic.probe_every": 1, "critic.std_floor": 0.01}
    train(settings | change | sizes)
    lines = read_jsonl(settings["run.dir"] / "rollouts/step_000001.jsonl")
    responses, critic, expected = reference.saved_responses(lines, 4), reference.load_critic(model, 0.02), []
    spreads = [statistics.pstdev(r.reward for r in responses if r.group == group) for group in range(3)]
    for group, spread in enumerate(spreads):
        own = [response for response in responses if response.group == group]
        errors = torch.cat([reference.values_of(critic, response) - response.reward for response in own])
        critic.zero_grad()
        (errors.square().sum() / 2 / sum(response.actions for response in responses)).backward()
        expected.append(
            {
                "return_std": spread,
                "weight": 1 / max(spread, 0.01) / statistics.fmean(1 / max(other, 0.01) for other in spreads),
                "actions": len(errors),
                "grad_norm": float(torch.cat([parameter.grad.flatten() for parameter in critic.parameters()]).norm()),
            }
        )
    found = read_jsonl(settings["run.dir"] / "probes/step_000001.jsonl")
    assert [prompt.pop("prompt_id") for prompt in found] == [line["prompt_id"] for line in lines[::4]]
    assert found == [pytest.approx(prompt, rel=1e-4) for prompt in expected]


def test_a_probed_run_is_the_same_run(settings, unbroken):
    train(settings | SCHEDULE | {"critic.probe_every": 2})
    assert sorted(path.stem for path in settings["run.dir"].glob("probes/*")) == ["step_000002", "step_000004"]
    assert_same_run(settings["run.dir"], unbroken)


def test_the_weights_decide_which_prompt_dominates():
    prompts = [PromptGradient("calm", 0.1, 4.0, 9, 3.0), PromptGradient("noisy", 0.5, 0.5, 9, 4.0)]
    assert dominating(prompts, weighted=False) == [(prompts[1], 16 / 25), (prompts[0], 9 / 25)]
    assert dominating(prompts, weighted=True)[0] == (prompts[0], 144 / 148)
    assert [correlation(prompts, weighted) for weighted in (False, True)] == [1, -1]
    assert correlation(prompts[:1] * 2, weighted=False) is None
