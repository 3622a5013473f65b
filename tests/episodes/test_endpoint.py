"""The chat completions API as the openai package meets it, and the tokens that its calls leave to train on."""

import asyncio
import json
import re

import aiohttp
import psutil
import pytest
from support import tiny
from support.agents import TEMPLATE, call, play, tool, user
from support.tasks import TEMPLATES, released_tokenizer

from megatron_easyppo import ChatError, Observation, ToolCall
from megatron_easyppo.data.chat import ChatFormat
from megatron_easyppo.errors import ServerFailed
from megatron_easyppo.tasks.scores import Score

openai = pytest.importorskip("openai")

ADD = [tool("add", a="integer", b="integer")]
THOUGHT_AND_CALL = '<think>Hm.</think>Well.<tool_call>{"name":"add","arguments":{"b":2,  "a":1}}</tool_call>'


def client_of(session, **options):
    return openai.AsyncOpenAI(**{"base_url": session.base_url, "api_key": session.api_key, "max_retries": 0} | options)


async def ask(session, messages, client=None, **options):
    options = {"model": session.model, "messages": messages} | options
    return await (client or client_of(session)).chat.completions.create(**options)


def result(text):
    return {"role": "tool", "tool_call_id": "any", "content": text}


def test_a_reply_has_its_reasoning_its_calls_and_its_usage_whether_streamed_or_not():
    async def agent(session):
        client, request = client_of(session), {"model": session.model, "messages": [user("1+2?")], "tools": ADD}
        assert [model.id async for model in client.models.list()] == [(await client.models.retrieve(session.model)).id]
        whole = await client.chat.completions.create(**request)
        async with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
            streamed = await stream.get_final_completion()
        for reply in (whole, streamed):
            (choice,), usage = reply.choices, reply.usage
            (made,) = choice.message.tool_calls
            assert (choice.message.content, choice.message.reasoning_content) == ("Well.", "Hm.")
            assert (made.function.name, json.loads(made.function.arguments)) == ("add", {"a": 1, "b": 2})
            assert (choice.finish_reason, usage.completion_tokens) == ("tool_calls", len(THOUGHT_AND_CALL) + 1)
            usages.append(usage.total_tokens)

    usages = []
    played = play(agent, [THOUGHT_AND_CALL] * 2)
    assert usages == [len(segment.tokens) for segment in played.segments]
    assert len({request.seed for request in played.script.requests}) == 2


def reformatted(message):
    (made,) = message["tool_calls"]
    return {"tool_calls": [made | {"id": "1", "function": {"name": "add", "arguments": '{\n "a": 1.0, "b": 2}'}}]}


@pytest.mark.parametrize(
    "change",
    [
        lambda message: {},
        lambda message: {"reasoning_content": None},
        lambda message: {"reasoning_content": None, "content": "<think>\nHm.\n</think>\n\nWell.\n"},
        lambda message: {"content": [{"type": "text", "text": "Well."}], "refusal": None, "annotations": []},
        lambda message: {"content": None, "reasoning_content": None},
        lambda message: {"content": THOUGHT_AND_CALL, "tool_calls": None},
        reformatted,
    ],
)
def test_a_turn_that_comes_back_in_another_form_keeps_its_sampled_tokens(change):
    async def agent(session):
        messages = [user("1+2?")]
        for _ in range(3):
            message = await session.chat(messages, ADD)
            messages += [message | change(message), result("3</s>")]

    played = play(agent, [THOUGHT_AND_CALL] * 3)
    turn = f"{THOUGHT_AND_CALL}</s>"
    assert played.trained == [turn * 3]
    assert played.texts[0].partition("[user]1+2?</s>")[2] == "[tool]3< /s></s>".join([f"[assistant]{turn}"] * 3)
    first, *_, last = played.transcript.turns
    assert (first.observation, last.observation) == (Observation("3</s>", "tool"), None)
    assert first.tool_calls == (ToolCall("add", {"a": 1, "b": 2}),)


def test_sampled_tokens_come_back_even_where_the_tokenizer_would_choose_others():
    tokenizer = tiny.make_tokenizer(TEMPLATE)
    tokenizer.add_tokens(["hello"])

    async def agent(session):
        first = await session.chat("Hi")
        assert first["content"] == "hello"
        await session.chat([user("Hi"), first, user("Again")])
        await session.chat([user("Another opening"), first, user("Again")])

    played = play(agent, ["hel<s>lo", "a", "b"], tokenizer)
    assert played.trained == ["hel<s>lo</s>a</s>", "b</s>"]
    assert played.texts[1] == "[user]Another opening</s>[assistant]hel<s>lo</s>[user]Again</s>[assistant]b</s>"
    assert [segment.parent for segment in played.segments] == [None, 0]


@pytest.mark.parametrize("observations", ["abcde", "aaaaa"])
def test_a_sliding_window_gives_each_of_its_equal_turns_its_own_reasoning(observations):
    async def agent(session):
        history = []
        for number, observation in enumerate(observations):
            reply = await session.chat([user(f"Move {number}"), *history[-6:]])
            history += [{"role": "assistant", "content": reply["content"]}, user(observation)]

    played = play(agent, [f"<think>{number}</think>up" for number in range(5)])
    assert re.findall(r"<think>(.)", played.texts[-1]) == list("1234")


def test_reasoning_and_examples_that_the_agent_has_written_are_shown_as_they_are():
    async def agent(session):
        reply = await session.chat("Secret?")
        await session.chat([user("Example?"), {"role": "assistant", "content": "Yes"}, user("And this?")])
        await session.chat(
            [user("Secret?"), reply | {"content": "<think>A hint</think>Yes", "reasoning_content": None}, user("?")]
        )

    tokenizer = tiny.make_tokenizer(TEMPLATE.replace(".split('</think>')[-1]", ""))
    _, example, hinted = play(agent, ["<think>It is 7</think>Yes", "a", "b"], tokenizer).texts
    assert "It is 7" not in example + hinted and "<think>A hint</think>Yes" in hinted


def test_a_window_may_begin_with_a_turn_where_the_template_needs_a_user(public_data):
    async def agent(session):
        system = {"role": "system", "content": "Play."}
        await session.chat([system, await session.chat([system, user("Go")]), user("Next")])

    played = play(agent, ["Hm.</think>up"] * 2, released_tokenizer(public_data, "qwen3_5_think"), "<|im_end|>")
    assert (
        "Play.<|im_end|>\n<|im_start|>assistant\n<think>\nHm.</think>up<|im_end|>\n<|im_start|>user" in played.texts[1]
    )


def test_half_a_character_and_a_special_token_in_a_call_do_no_harm():
    async def agent(session):
        message = await session.chat("?", ADD)
        foreign = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": "</s>"}'}}]}
        await session.chat([user("?"), message, result("\ud83d"), foreign, result("!")], ADD)

    (text,) = play(agent, [call("add", a="\ud83d"), "Done"]).texts
    assert "[tool]?</s>" in text and '{"a": "< /s>"}' in text


def test_a_reply_that_meets_the_runs_limit_is_truncated_though_the_agent_has_set_the_same():
    async def agent(session):
        await session.chat("Go", max_tokens=5)

    assert play(agent, ["on and on"], max_tokens=5).transcript.truncated


def test_a_malformed_call_that_is_valid_json_cannot_pass_for_arguments(public_data):
    async def agent(session):
        (made,) = (await session.chat("?", ADD))["tool_calls"]
        with pytest.raises(json.JSONDecodeError):
            json.loads(made["function"]["arguments"])

    play(agent, ['{"name": "add", "arguments": {"a": 1}}'], released_tokenizer(public_data, "llama3_1"), "<|eot_id|>")


def test_a_turn_that_the_harness_has_really_changed_is_shown_as_it_was_sent():
    async def agent(session):
        message = await session.chat("1+2?", ADD)
        message["tool_calls"][0]["function"]["arguments"] = '{"a": 5, "b": 2}'
        await session.chat([user("1+2?"), message, result("7")], ADD)

    played = play(agent, [THOUGHT_AND_CALL, "7"])
    assert played.trained == [f"{THOUGHT_AND_CALL}</s>", "7</s>"] and '{"a": 5, "b": 2}' in played.texts[1]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_conversation_with_tools_reads_as_the_released_template_writes_it(public_data, name):
    tokenizer = released_tokenizer(public_data, name)
    written = ChatFormat(tokenizer, True).render_tool_call(ToolCall("add", {"a": 1, "b": 2}))
    turn = "Hm.\n</think>\n\n" * (name == "qwen3_5_think") + written
    messages = [{"role": "system", "content": "Be brief."}, user("1+2?")]

    async def agent(session):
        message = await session.chat(messages, ADD)
        messages.extend([message, result("3"), result("or so")])
        await session.chat(messages, ADD)
        message["tool_calls"][0]["function"]["arguments"] = json.loads(
            message["tool_calls"][0]["function"]["arguments"]
        )

    end = "<|eot_id|>" if name == "llama3_1" else "<|im_end|>"
    played = play(agent, [turn, "3"], tokenizer, end, window=5000)
    expected = tokenizer.apply_chat_template(messages, tools=ADD, add_generation_prompt=True, tokenize=False)
    assert played.texts == [f"{expected}3{end}"] and played.trained == [f"{turn}{end}3{end}"]


def test_llamas_end_of_a_call_is_not_followed_by_a_second_end(public_data):
    async def agent(session):
        await session.chat([user("?"), await session.chat("?", ADD), result("3")], ADD)

    replies = ['{"name": "add", "parameters": {}}', "3"]
    (text,) = play(agent, replies, released_tokenizer(public_data, "llama3_1"), "<|eom_id|>").texts
    assert "{}}<|eom_id|><|start_header_id|>ipython" in text


def test_sub_agents_overlap_while_their_parent_waits_and_each_has_its_own_segment():
    arrived = asyncio.Barrier(3)

    async def reply(shown):
        if shown.startswith("[user]Part"):
            await arrived.wait()  # so no call can be answered before all three are under way
        return f"<think>{next(thoughts)}</think>Same."

    async def sub_agent(session):
        first = await session.chat("Part")
        await session.chat([user("Part"), {"role": "assistant", "content": first["content"]}, user("More")])

    async def agent(session):
        first = await session.chat("Whole")
        await asyncio.gather(*(sub_agent(session) for _ in range(3)))
        await asyncio.to_thread(session.reward, 0.25)
        await session.chat([user("Whole"), first, user("Done")])

    thoughts = iter(range(1, 9))
    played = play(agent, reply)
    assert [(len(own.turn_numbers), own.parent) for own in played.segments] == [(2, None), (2, 0), (2, 0), (2, 0)]
    assert sorted("".join(played.trained).replace("<think>", "").split("</think>Same.</s>")) == ["", *"12345678"]
    (paid,) = [segment for segment in played.segments if segment.rewards.any()]
    assert paid.turn_numbers[-1] == 6 and paid.rewards[-1] == 0.25


def test_two_calls_that_go_on_from_one_turn_train_it_once():
    async def agent(session):
        history = [user("Hi"), await session.chat("Hi")]
        await asyncio.gather(*(session.chat([*history, user(word)]) for word in ("left", "right")))

    played = play(agent, ["first", "a", "b"])
    assert played.trained == ["first</s>a</s>", "b</s>"] and "[assistant]first</s>[user]" in played.texts[1]


@pytest.mark.parametrize("marks_retries", [True, False])
def test_a_request_that_is_retried_after_a_timeout_is_sampled_and_trained_once(marks_retries):
    async def slowly(_shown):
        await asyncio.sleep(1)
        return "late"

    async def agent(session):
        if marks_retries:
            reply = await ask(session, [user("Hi")], client_of(session, timeout=0.2, max_retries=5))
        else:
            with pytest.raises(openai.APITimeoutError):
                await ask(session, [user("Hi")], client_of(session, timeout=0.2))
            await asyncio.sleep(0.2)
            reply = await ask(session, [user("Hi")])
        assert reply.choices[0].message.content == "late"

    played = play(agent, slowly)
    assert played.trained == ["late</s>"] and len(played.script.requests) == 1


def test_a_reply_that_was_lost_on_its_way_is_sent_again_and_one_that_nobody_waited_for_is_not_trained():
    async def reply(shown):
        await asyncio.sleep(0.5 * ("Never mind" in shown))
        return str(next(numbers))

    async def agent(session):
        for headers in ({"X-Stainless-Retry-Count": "1"}, {"Idempotency-Key": "k"}):
            first, again = [await ask(session, [user(str(headers))], extra_headers=headers) for _ in range(2)]
            assert first == again
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.chat("Never mind"), 0.1)
        await asyncio.sleep(0.6)

    numbers = iter(range(9))
    assert play(agent, reply).trained == ["0</s>", "1</s>"]


def test_a_stop_string_is_trained_on_but_not_returned():
    async def agent(session):
        reply = (await ask(session, [user("Go")], stop=["</code>", "never"])).choices[0]
        assert (reply.message.content, reply.finish_reason) == ("<code>1", "stop")
        mended = {"role": "assistant", "content": "<code>1</code>"}
        reply = (await ask(session, [user("Go"), mended, user("1")], max_completion_tokens=2)).choices[0]
        assert (reply.message.content, reply.finish_reason) == ("Go", "length")

    played = play(agent, ["<code>1</code> and on", "Good"])
    assert played.texts == ["[user]Go</s>[assistant]<code>1</code></s>[user]1</s>[assistant]Go"]
    assert played.trained == ["<code>1</code>Go"] and not played.transcript.truncated  # the limit was the agent's own


def test_a_malformed_call_reaches_the_harness_as_a_call_that_it_can_answer():
    malformed = '<tool_call>{"name": "add", "arguments": {"a": }}</tool_call>'

    async def agent(session):
        message = await session.chat("1+2?", ADD)
        assert message["tool_calls"][0]["function"] == {"name": "add", "arguments": f"malformed call: {malformed}"}
        nameless = await session.chat([user("1+2?"), message, result("Invalid JSON")], ADD)
        assert nameless == {"role": "assistant", "content": "<tool_call>?</tool_call>"}

    assert len(play(agent, [malformed, "<tool_call>?</tool_call>"]).segments) == 1


def test_tool_choice_none_and_a_single_call_are_honoured():
    async def agent(session):
        assert await session.chat("?", ADD, tool_choice="none") == {"role": "assistant", "content": call("add") * 2}
        assert len((await session.chat("?", ADD, parallel_tool_calls=False))["tool_calls"]) == 1

    play(agent, [call("add") * 2] * 2)


def test_sampling_parameters_are_the_runs_own():
    async def agent(session):
        await ask(session, [user("Hi")], temperature=1, top_p=1, presence_penalty=0, user="someone", store=False)
        await ask(session, [user("Hi")], temperature=0, top_p=0.5, seed=1, extra_body={"top_k": 3})

    played = play(agent, "ab")
    assert {(each.params.temperature, each.params.top_p) for each in played.script.requests} == {(1, 1)}
    (warning,) = played.warnings
    assert "sets top_k, seed, temperature, top_p, but" in warning


IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}
REFUSED = [
    ({"messages": [IMAGE]}, 400, "reads only text"),
    ({"response_format": {"type": "json_object"}}, 400, "forced format"),
    ({"tools": ADD, "tool_choice": "required"}, 400, "forced format"),
    ({"extra_body": {"guided_regex": "a"}}, 400, "guided_regex"),
    ({"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, 400, "data.template_args"),
    ({"n": 2}, 400, "several times"),
    ({"logprobs": True}, 400, "logprobs is not supported"),
    ({"max_tokens": 0}, 400, "at least 1"),
    ({"stop": ["a"] * 65}, 400, "at most 64"),
    ({"messages": []}, 400, "length >= 1"),
    ({"messages": [user("Hi"), {"role": "narrator", "content": "?"}]}, 400, r"narrator.*\[1\]\.role"),
    ({"messages": [{"role": "user", "content": 5}]}, 400, r"\[0\]\.content"),
    ({"messages": ["Hi"]}, 400, "Expected `object`"),
    ({"tools": [{"type": "web_search"}]}, 400, "Each tool must"),
    ({"model": "a-judge"}, 404, "session.model"),
    ({"messages": [user("x" * 2**24)]}, 413, "at most 16 MiB"),
]


def test_what_cannot_be_honoured_is_refused_in_the_apis_own_form():
    async def agent(session):
        client = client_of(session)
        for options, status, message in REFUSED:
            with pytest.raises(openai.APIStatusError, match=message) as refusal:
                await client.chat.completions.create(**{"model": session.model, "messages": [user("Hi")]} | options)
            assert (refusal.value.status_code, refusal.value.type) == (status, "invalid_request_error")
        with pytest.raises(openai.NotFoundError, match="use the chat completions API"):
            await client.responses.create(model=session.model, input="Hi")
        for body in (b'{"tools":' + b"[" * 100_000, b"\xff", b"[]"):
            headers = {"Authorization": f"Bearer {session.api_key}"}
            async with aiohttp.request("POST", f"{session.base_url}/chat/completions", data=body, headers=headers) as r:
                assert (r.status, (await r.json())["error"]["code"]) == (400, "invalid_json")

    played = play(agent, [])
    assert not played.script.requests and "its request was refused" in played.outcome.reason


def test_tools_are_refused_if_the_template_would_not_show_them():
    async def agent(session):
        with pytest.raises(ChatError, match="does not show tools"):
            await session.chat("Hi", ADD)

    assert not play(agent, [], tiny.make_tokenizer()).segments


@pytest.mark.parametrize("recovers", [True, False])
def test_a_full_context_is_reported_as_harnesses_expect(recovers):
    async def agent(session):
        history = [user("Hi"), await session.chat("Hi")]
        for size in (90, 10**7):
            with pytest.raises(openai.BadRequestError, match="maximum context length is 100 tokens") as refusal:
                await ask(session, [*history, user("x" * size)])
            assert refusal.value.code == "context_length_exceeded"
        if recovers:
            await session.chat("A summary")

    assert play(agent, "ab", window=100).transcript.truncated is not recovers


def test_a_key_opens_one_episode_on_loopback_and_cannot_pay_rewards():
    async def agent(session):
        await session.chat("Hi")
        listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
        assert [ip for ip, port in listening if f":{port}/" in session.base_url] == ["127.0.0.1"]
        with pytest.raises(openai.AuthenticationError):
            await ask(session, [user("Hi")], client_of(session, api_key=f"{session.api_key}0"))
        url, headers = session.base_url.replace("v1", "episode/reward"), {"Authorization": f"Bearer {session.api_key}"}
        async with aiohttp.request("POST", url, json=1.0, headers=headers) as response:
            assert response.status == 401

    assert not play(agent, "a").segments[0].rewards.any()


@pytest.mark.parametrize(
    ("limit", "named", "actions"),
    [({"max_calls": 3}, "task.max_calls", 18), ({"max_tokens": 27}, "rollout.max_response_tokens", 8)],
)
def test_an_agent_that_reaches_a_limit_is_told_and_may_still_return_its_reward(limit, named, actions):
    async def agent(session):
        messages = [user("Go")]
        with pytest.raises(openai.AuthenticationError, match=named):
            while True:
                messages += [(await ask(session, messages)).choices[0].message, user("!")]
        return 0.5

    played = play(agent, lambda _: "Going", **limit)
    assert played.outcome == Score(0.5) and played.transcript.truncated and len(played.segments[0].rewards) == actions


def test_overlapping_calls_share_the_episodes_tokens():
    async def agent(session):
        await asyncio.gather(*(session.chat("Go") for _ in range(4)), return_exceptions=True)

    async def reply(_shown):
        await asyncio.sleep(0.2)
        return "123456789"

    played = play(agent, reply, max_tokens=25)
    assert played.trained == ["123456789</s>", "123456789</s>", "12345"] and played.transcript.truncated


def test_waiting_for_the_model_does_not_use_up_an_episodes_time():
    async def reply(_shown):
        await asyncio.sleep(1.5)
        return "Yes"

    async def agent(session):
        await session.chat("Hi")
        return 1

    played = play(agent, reply, max_episode_seconds=1.0)
    assert played.outcome == Score(1) and not played.transcript.truncated


def test_a_lost_server_ends_the_job_even_if_the_agent_swallows_the_error():
    def reply(_shown):
        raise ServerFailed("it has died")

    async def agent(session):
        await asyncio.gather(session.chat("Hi"), return_exceptions=True)

    with pytest.raises(ServerFailed, match="it has died"):
        play(agent, reply)
