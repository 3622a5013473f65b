"""The page shows the numbers that the critic gave, on the tokens that it gave them to."""

import re

import numpy as np
import pytest
import torch
from support import reference
from support.curves import climbing
from support.ranks import layout, train
from support.reports import PHONE, made_up_run, opened, shown_numbers
from support.tiny import write_jsonl
from support.whole_runs import batch_of
from transformers import AutoTokenizer

from megatron_easyppo.commands.report.page import report
from megatron_easyppo.runs.inspections import segment_parts
from megatron_easyppo.weights.convert import convert
from megatron_easyppo.weights.folder import ModelFolder


def letters(tokens):
    """A random model also writes control characters and parts of characters, which the page spells otherwise."""
    return [text[-1] if re.fullmatch("\ufffd*[a-zA-Z]", text) else "" for text in tokens]


@pytest.mark.parametrize("ranks", [layout(), layout(pipeline=2, data=2)], ids=["one rank", "two replicas"])
def test_the_values_on_the_page_are_those_of_the_exported_critic(browser, settings, tmp_path, ranks):
    settings |= ranks | {"run.steps": 2, "run.save_every": 1, "eval.every": 0, "advantage.whiten": False}
    row, run = train(settings)[-1], settings["run.dir"]
    convert(ModelFolder(run / "checkpoints/step_000001", critic=True), tmp_path / "critic")
    critic, lines = reference.load_exported_critic(tmp_path / "critic"), batch_of(run, 2)
    with torch.no_grad():
        values = [reference.values_of(critic, own).numpy() for own in reference.saved_responses(lines, 4)]
    decode = AutoTokenizer.from_pretrained(settings["model.path"]).convert_ids_to_tokens

    report([run], None)
    with opened(browser, run / "report.html") as page:
        shown = []
        for episode in page.locator("#run1-step2 .episode").all():
            texts = episode.locator("pre.response i").all_text_contents()
            (index,) = (i for i, line in enumerate(lines) if letters(texts) == letters(decode(line["response_tokens"])))
            expected = np.stack([values[index], lines[index]["reward"] - values[index]], 1)  # GAE with a lambda of 1
            np.testing.assert_allclose(shown_numbers(episode), expected, rtol=1e-3, atol=1e-4)
            shown.append(lines[index])
        success, failure = shown
        assert success["prompt_id"] == failure["prompt_id"] and success["reward"] > failure["reward"]

    rewards = np.array([line["reward"] for line in lines])
    for position in (0, 50, 100):
        predictions = [own[position * (len(own) - 1) // 100] for own in values]
        assert row[f"critic/outcome_error/at_{position:03}"] == pytest.approx(
            np.mean((predictions - rewards) ** 2), 1e-3
        )
    others = [np.mean([rewards[j] for j in range(8) if j != i and j // 4 == i // 4]) for i in range(8)]
    assert row["critic/outcome_error/group_mean"] == pytest.approx(np.mean((others - rewards) ** 2), 1e-4)


def turn(values, word="word "):
    return {"tokens": [word] * len(values), "values": list(values), "advantages": [1 - value for value in values]}


def test_long_episodes_with_segments_are_marked_where_the_value_moves(browser, tmp_path):
    errors = {f"critic/outcome_error/at_{at:03}": 0.3 - at / 500 for at in range(0, 101, 10)}
    run = made_up_run(tmp_path, [row | errors | {"critic/outcome_error/group_mean": 0.21} for row in climbing(10)])
    first = [{"text": "prompt"}, turn([0.5] * 15_000), {"text": "<b>reply</b>"}, turn([0.9] * 4999 + [0.1])]
    first[3]["tokens"][-2] = "</i><script>oops"
    segments = [first, [{"text": "summary"}, turn([1.0] * 10_000)]]  # a new segment's jump is no token's doing
    episode = {"prompt_id": "p:1", "reward": 1, "truncated": False, "segments": segments}
    write_jsonl(run / "values/step_000010.jsonl", [episode, episode | {"reward": 0}])
    report([run], None)
    assert (run / "report.html").stat().st_size < 5e6
    with opened(browser, run / "report.html", PHONE) as page:
        shown = page.locator(".episode").first
        assert shown.locator("pre i").count() == 30_000 and shown.locator(".segment").count() == 2
        rise, fall = shown.locator(".moves li").all_inner_texts()
        assert rise.startswith("▲ +0.4 after") and rise.endswith("and the reply to it") and fall.startswith("▼ -0.8")
        assert shown.locator(".fall").text_content() == "</i><script>oops" and not page.locator("script, b").count()
        assert "better than the group's mean from 50% of a response on" in page.locator("#outcome-errors").inner_text()

        def shade():
            return shown.locator("pre i").last.evaluate("token => getComputedStyle(token).backgroundColor")

        assert shade() == "rgb(111, 177, 240)"  # the highest value
        page.locator(".by-advantage").check()
        assert shade() == "rgb(255, 255, 255)"  # an advantage of 0


def test_the_tokens_texts_add_up_to_the_response(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompt, response = (tokenizer.encode(text, add_special_tokens=False) for text in ("Say", " é 答案 😀 done"))
    mask, numbers = np.array([False] * len(prompt) + [True] * len(response)), np.zeros(len(response))
    _, part = segment_parts(tokenizer.decode, np.array(prompt + response), mask, numbers, numbers)
    assert "".join(part["tokens"]) == tokenizer.decode(response) and len(part["tokens"]) == len(response)
