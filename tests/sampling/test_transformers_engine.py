"""The built-in sampler against transformers' own forward pass."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import reference, tiny
from support.sampling import Group, generate
from support.tasks import assert_stops_at_special_token
from transformers import TopPLogitsWarper

from megatron_easyppo.errors import RunError, UserError
from megatron_easyppo.sampling.requests import SamplingParams
from megatron_easyppo.sampling.transformers_engine import TransformersEngine
from megatron_easyppo.weights.folder import AnyModelFolder, ModelFolder

GROUPS = [Group([5, 6, 7], [1, 2, 3, 4]), Group(list(range(40)), [5, 6, 7, 8]), Group([9], [9, 10, 11, 12])]


def engine_for(folder):
    return TransformersEngine(folder, torch.float32, torch.device("cpu"), ThreadPoolExecutor(1))


@pytest.fixture
def engine(model):
    engine = engine_for(ModelFolder(model))
    engine.load(load_file(model / "model.safetensors").items())
    return engine


def test_logprobs_match_a_plain_forward_pass(engine, model):
    reference.assert_sampled_from(model, GROUPS, generate(engine, GROUPS, SamplingParams(20, 0.7)), 0.7)


def test_left_padding_and_finished_rows_leave_no_trace_in_a_recurrent_state(tmp_path):
    folder = ModelFolder(tiny.make_model(tmp_path, "qwen3_5"))
    engine = engine_for(folder)
    engine.load(item for item in load_file(tmp_path / "model.safetensors").items() if ".visual." not in item[0])
    reference.assert_sampled_from(tmp_path, GROUPS, generate(engine, GROUPS, SamplingParams(20, 0.7)), 0.7)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gpt2", {}), ("gemma2", {"final_logit_softcapping": 0.5}), ("gemma2", {"sliding_window": 8})],
)
def test_a_model_that_cannot_be_trained_is_sampled_as_its_library_runs_it(tmp_path, family, changes):
    folder = AnyModelFolder(tiny.make_model(tmp_path, family, **changes))
    engine = engine_for(folder)
    reference.assert_sampled_from(tmp_path, GROUPS, generate(engine, GROUPS, SamplingParams(20, 0.7)), 0.7)

    save_file(dict(list(load_file(tmp_path / "model.safetensors").items())[1:]), tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks \d of the model's tensors"):
        engine_for(folder)


def test_a_sample_depends_on_its_seed_and_not_on_its_neighbours(engine):
    together = [sample.tokens for group in generate(engine, GROUPS, SamplingParams(20, 1.0)) for sample in group]
    singles = [[Group(group.prompt, [seed])] for group in GROUPS for seed in group.seeds]
    assert together == [generate(engine, single, SamplingParams(20, 1.0))[0][0].tokens for single in singles]
    assert len({tuple(tokens) for tokens in together}) == 12


def test_a_prompt_is_computed_once_and_finished_rows_are_dropped(engine):
    shapes = []

    def record(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            shapes.append(inputs[0].shape)

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        lengths = [
            len(sample.tokens) for group in generate(engine, GROUPS, SamplingParams(20, 1.0)) for sample in group
        ]
    assert len(set(lengths)) > 3
    assert shapes == [(3, 40)] + [(sum(length > done for length in lengths), 1) for done in range(1, max(lengths))]


@pytest.mark.parametrize("top_p", [1.0, 0.6])
def test_tokens_are_drawn_with_the_models_probabilities(engine, model, top_p):
    draws = 8000
    (samples,) = generate(engine, [Group([5, 6], list(range(draws)))], SamplingParams(1, 0.3, top_p))
    observed = torch.tensor([sample.tokens[0] for sample in samples]).bincount(minlength=tiny.TOKENS) / draws
    logits = reference.load_policy(model)(torch.tensor([[5, 6]])).logits[:, -1, : tiny.TOKENS].detach() / 0.3
    expected = TopPLogitsWarper(top_p)(None, logits).softmax(-1)[0]
    assert not observed[expected == 0].any()
    assert ((observed - expected).abs() < 4 * (expected / draws).sqrt() + 2 / draws).all()


def test_a_special_token_works_as_a_stop_string(engine):
    assert_stops_at_special_token(engine)


def test_temperature_zero_is_greedy(engine, model):
    ((first, second),) = generate(engine, [Group([5, 6], [1, 2])], SamplingParams(1, 0.0))
    best = reference.load_policy(model)(torch.tensor([[5, 6]])).logits[0, -1, : tiny.TOKENS].argmax()
    assert first.tokens == second.tokens == [best]


def test_it_refuses_to_sample_after_an_incomplete_load(engine, model):
    with pytest.raises(RunError, match="lacks 1 tensors"):
        engine.load(list(load_file(model / "model.safetensors").items())[1:])
    with pytest.raises(RunError, match="refusing to sample"):
        generate(engine, GROUPS, SamplingParams(1, 1.0))
