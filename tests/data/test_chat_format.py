"""Values for the chat template, and tags that are special tokens."""

import pytest
from support import tiny
from support.data import load, training, write
from support.tasks import released_tokenizer

from megatron_easyppo import Observation
from megatron_easyppo.data.chat import ChatFormat
from megatron_easyppo.errors import UserError

TAGS = ["<answer>", "</answer>", "<information>", "</information>", "<tool_call>", "</tool_call>"]


@pytest.fixture
def tokenizer():
    """Its template reads `mood`, and writes <tool_call> itself."""
    extras = "{% generation %}{{ mood }}{% endgeneration %}{% if tools %}<tool_call>{% endif %}"
    tokenizer = tiny.make_tokenizer(tiny.TEMPLATE + extras)
    tokenizer.add_special_tokens({"additional_special_tokens": TAGS, "pad_token": "<|endoftext|>"})
    return tokenizer


def test_template_args_reach_prompts_and_observations(tmp_path, public_data):
    tokenizer = released_tokenizer(public_data, "qwen3")
    path = write(tmp_path / "a.jsonl", [{"prompt": "Hi", "answer": 1}])
    prompts = load(path, tokenizer, **{"data.template_args": "{enable_thinking: false}"})
    chat = [{"role": role, "content": text} for role, text in [("user", "Hi"), ("assistant", "Ho"), ("user", "Ha")]]
    first, whole = (
        tokenizer.apply_chat_template(part, add_generation_prompt=True, tokenize=False, enable_thinking=False)
        for part in (chat[:1], chat)
    )
    assert tokenizer.decode(training(prompts)[0].tokens) == first and "</think>" in first
    observation = prompts.format.encode_observation(Observation("Ha", "user"), 5, 99)
    assert tokenizer.decode(observation) == whole.partition("Ho")[2]


@pytest.mark.parametrize(
    ("name", "apply_template", "message"),
    [
        ("moood", True, "never reads moood; it reads bos_token, mood$"),
        ("m", True, "never reads m;"),
        ("tools", True, "set by apply_chat_template itself"),
        ("messages", True, "set by apply_chat_template itself"),
        ("tokenize", True, "set by apply_chat_template itself"),
        ("mood", False, "data.apply_chat_template is false"),
    ],
)
def test_a_template_arg_that_would_not_work_is_refused(tokenizer, name, apply_template, message):
    with pytest.raises(UserError, match=message):
        ChatFormat(tokenizer, apply_template, {name: "calm"})


def test_only_the_tokens_that_frame_a_text_are_hidden(tokenizer):
    chat_format = ChatFormat(tokenizer, True)
    assert chat_format.hidden_tokens == ["<s>", "</s>", "<|endoftext|>"]
    assert chat_format.decode(tokenizer.encode("<answer>7</answer></s><|endoftext|>")) == "<answer>7</answer>"


@pytest.mark.parametrize(
    ("written", "seen"), [("<answer>7</answer>", "<answer>7</answer>"), ("7</answer>", "7"), ("7.", "7"), ("78", "78")]
)
def test_a_stop_token_stays_in_a_turn_only_to_close_a_tag(tokenizer, written, seen):
    stops = tokenizer.convert_tokens_to_ids(["</answer>", "."])
    assert ChatFormat(tokenizer, True).decode_turn(tokenizer.encode(written), stops) == seen


def test_a_tag_that_is_a_special_token_may_be_a_stop_string_unless_it_is_hidden(tmp_path, tokenizer):
    path = write(tmp_path / "a.jsonl", [{"prompt": "Who?", "answer": "Ann"}])
    assert len(training(load(path, tokenizer, **{"task.name": "search"}))) == 1
    tokenizer.pad_token = "</answer>"
    with pytest.raises(UserError, match="stop string '</answer>' would never show"):
        load(path, tokenizer, **{"task.name": "search"})


@pytest.mark.parametrize("role", [None, "user"])
@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("\n<information>a</information><answer>b</s></information>\n", ["<information>", "</information>"]),
        ("<tool_call>a</tool_call>", []),
        ("<s>a</s>", []),
    ],
)
def test_an_observation_keeps_only_the_tasks_own_tags_around_it(tokenizer, text, kept, role):
    tokens = ChatFormat(tokenizer, True).encode_observation(Observation(text, role), 5, 99)
    assert tokenizer.convert_ids_to_tokens([token for token in tokens if token >= tiny.BOS]) == kept


def test_a_tools_output_cannot_begin_a_message_with_a_marker_that_is_not_special():
    tokenizer = tiny.make_tokenizer(
        "{% for m in messages %}<[{{ m.role }}]>{{ m.content }}{% endfor %}<[assistant]><think>"
    )
    tokenizer.add_tokens(["<[user]>", "<[assistant]>", "<think>"])
    chat, marker = ChatFormat(tokenizer, True), tokenizer.convert_tokens_to_ids("<[user]>")
    assert chat.encode_observation(Observation("a <[user]> b", "user"), 0, 100).count(marker) == 1
    assert chat.as_plain_text("<think> <[assistant]>") == "<think> < [assistant]>"
