"""A user's loss or estimator is found by its import path, and each mistake in it is named."""

import re
from pathlib import Path

import pytest
import torch
from support.batches import survivors, to_batch, uneven_responses
from support.ranks import config_from

from megatron_easyppo.errors import UserError
from megatron_easyppo.losses.advantages import compute_targets
from megatron_easyppo.losses.objectives import PolicyTargets, check_formulas, policy_objective


def use(settings):
    config, batch = config_from(settings), to_batch(uneven_responses())
    check_formulas(config)
    return compute_targets(batch, torch.zeros_like(batch.rewards) if config.critic.loss else None, config)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("path", ["own.py:f", "own:f", "own.f", "./own.py:f", "installed.inner:f", "installed.inner.f"])
def test_the_forms_of_an_import_path(path, tmp_path, monkeypatch):
    (tmp_path / "site/installed").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    for file in ("own.py", "site/installed/inner.py"):
        Path(file).write_text("def f(lengths, vapo_alpha, gamma=3): return lengths * vapo_alpha * gamma")
    targets = use({"overlay": "grpo", "advantage.estimator": path})
    assert targets.advantages[:6].tolist() == pytest.approx([5 * 0.05 * 3] * 5 + [12 * 0.05 * 3])


@pytest.mark.parametrize(
    ("key", "code", "message"),
    [
        ("actor.loss", "def g(): ...", "has no function f"),
        ("actor.loss", "import nothing_like_it", "importing it raised ModuleNotFoundError"),
        ("actor.loss", "def f(log_prob): ...", "takes log_prob, but is offered only logprobs, old_logprobs"),
        ("actor.loss", "def f(logprobs): return logprobs, {}", "each of the 5 actions, not a tuple"),
        ("actor.loss", "def f(logprobs): return logprobs.detach()", "differentiable in logprobs"),
        ("actor.loss", "def f(): return 1 / 0", "raised ZeroDivisionError"),
        ("critic.loss", "def f(values, returns): return values[:, None] - returns", "not shape (5, 5)"),
        ("critic.loss", "def f(returns): return returns", "differentiable in values"),
        ("advantage.estimator", "def f(scores): return scores[1:]", "the 8 responses or the 53 actions"),
        ("advantage.estimator", "def f(scores): return scores / 0", "not finite"),
    ],
)
def test_mistakes(key, code, message):
    Path("own.py").write_text(code)
    with pytest.raises(UserError, match=rf"{key} \(.*own.py:f\).*{re.escape(message)}"):
        use({key: "own.py:f"})


def test_a_policy_loss_may_drop_a_response():
    Path("own.py").write_text(
        "def f(logprobs, advantages): return -advantages * logprobs if advantages.sum() > 0 else 0 * advantages"
    )
    config, batch = config_from({"actor.loss": "own:f"}), to_batch(uneven_responses())
    check_formulas(config)
    actions = int(batch.episode_action_counts.sum())
    for advantage, slope in ((2.0, -2 / actions), (-2.0, 0)):
        targets = PolicyTargets(torch.full((actions,), advantage), torch.zeros(actions), None, None)
        outputs = torch.full((5, 2), -1.0, requires_grad=True)
        policy_objective(config, batch, batch.episode_mask(), targets)(outputs, 0)["loss"].backward()
        assert outputs.grad[:, 0].tolist() == pytest.approx([slope] * 5)


def test_a_method_without_a_critic_offers_no_values():
    Path("own.py").write_text("def f(values): return values")
    with pytest.raises(UserError, match="takes values, but is offered only"):
        use({"overlay": "grpo", "advantage.estimator": "own:f"})


def test_the_manuals_examples_work():
    manual = (Path(__file__).parents[2] / "docs/methods.md").read_text()
    Path("mine.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    settings = dict(re.findall(r"(\w+\.\w+)=(mine.py:\w+)", manual))
    assert len(settings) == 3
    leave_one_out = use(settings).raw_advantages
    assert leave_one_out[[0, 5]].tolist() == [1, -0.5]
    alone = to_batch(survivors(uneven_responses(), [0]))
    assert not compute_targets(alone, torch.zeros(5), config_from(settings)).raw_advantages.any()


def test_an_estimator_that_cannot_take_a_group_of_one_is_told_so():
    Path("own.py").write_text("def f(scores, groups): return scores / (groups.bincount()[groups] - 1)")
    config = config_from({"overlay": "grpo", "advantage.estimator": "own:f"})
    with pytest.raises(UserError, match="not finite: in this batch some groups have a single episode"):
        compute_targets(to_batch(survivors(uneven_responses(), [0, 3, 4])), None, config)
