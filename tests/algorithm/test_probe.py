"""The probe's norms are those of a plain loop, and it changes nothing."""

import statistics

import pytest
import torch
from support import reference
from support.batches import survivors, to_batch, uneven_responses
from support.ranks import build_models, config_from, layout, on_ranks, prepare_step, train
from support.runs import SCHEDULE, assert_same_run
from support.tiny import read_jsonl

from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.runs.probes import PromptGradient, correlation, dominating, save_probe


@pytest.mark.parametrize(
    "change", [layout(data=2) | {"model.offload": True}, layout(2, 2) | {"critic.noise_normalize": False}]
)
def test_each_prompts_norm_is_that_of_transformers(settings, model, change):
    sizes = {"run.steps": 1, "rollout.prompts_per_step": 3, "critic.probe_every": 1, "critic.std_floor": 0.01}
    train(settings | change | sizes)
    lines = read_jsonl(settings["run.dir"] / "rollouts/step_000001.jsonl")
    responses, critic, expected = reference.saved_responses(lines, 4), reference.load_critic(model, 0.02), []
    stds = [statistics.pstdev(r.reward for r in responses if r.group == group) for group in range(3)]
    for group, std in enumerate(stds):
        own = [response for response in responses if response.group == group]
        errors = torch.cat([reference.values_of(critic, response) - response.reward for response in own])
        critic.zero_grad()
        (errors.square().sum() / 2 / sum(response.actions for response in responses)).backward()
        expected.append(
            {
                "return_std": std,
                "weight": 1 / max(std, 0.01) / statistics.fmean(1 / max(other, 0.01) for other in stds),
                "actions": len(errors),
                "grad_norm": float(torch.cat([parameter.grad.flatten() for parameter in critic.parameters()]).norm()),
            }
        )
    found = read_jsonl(settings["run.dir"] / "probes/step_000001.jsonl")
    assert [prompt.pop("prompt_id") for prompt in found] == [line["prompt_id"] for line in lines[::4]]
    assert found == [pytest.approx(prompt, rel=1e-4) for prompt in expected]


def probes(world, folder, config, batches):
    actor, critic = build_models(world, folder, config)
    return [critic.probe(batch, batch.episode_mask(), prepare_step(actor, critic, batch)) for batch in batches]


def test_an_episode_alone_in_its_group_is_not_probed(model, tmp_path):
    batches = [to_batch(survivors(uneven_responses(), indices)) for indices in ([0, 1, 2, 4, 6, 7], [0, 4])]
    uneven, all_alone = on_ranks(1, probes, model, config_from({}), batches)
    stds = {0: statistics.pstdev([1, 0, 0]), 2: statistics.pstdev([0, 0.9])}
    assert {group: found["return_std"] for group, found in uneven.items()} == pytest.approx(stds)
    assert statistics.fmean(found["weight"] for found in uneven.values()) == pytest.approx(1)
    assert all_alone == {}
    save_probe(run := RunFolder(tmp_path), 1, [])
    assert not run.probe(1).exists()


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
