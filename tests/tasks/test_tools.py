"""The tools task: functions, the built-in tools and real MCP servers, called as a model would call them."""

import json
import socket
import subprocess
import sys
from contextlib import closing

import pytest
from support import tiny
from support.agents import TEMPLATE, call, make_model_with_tools, scripted_sampler, tool
from support.ranks import config_from, wait_for
from support.tasks import http_server, manual_example, released_tokenizer

from megatron_easyppo import Problem, ToolCall, Turn, event_loop
from megatron_easyppo.commands.check.command import check
from megatron_easyppo.config import flatten, load_config
from megatron_easyppo.config.task_section import TaskConfig
from megatron_easyppo.errors import UserError
from megatron_easyppo.runs.changes import find_changes
from megatron_easyppo.runs.sources import read_sources
from megatron_easyppo.tasks.catalog import Tasks
from megatron_easyppo.tasks.failures import Failure
from megatron_easyppo.tasks.prompts import Prompts
from megatron_easyppo.tasks.runner import TaskRunner

FUNCTIONS = '''
from __future__ import annotations
import time
from typing import Annotated
from pydantic import Field
from megatron_easyppo import Observation, Problem

def divide(a: Annotated[float, Field(description="The numerator.")], b: int = 1):
    """Divide a by b."""
    return {"quotient": a / b}

async def guess(number, row: Problem):
    return Observation("Right", reward=0.25) if number == row.answer else "Wrong"

def repeat(text: str = Field(description="Any."), times: int = Field(2)):
    return text * times

def broken():
    raise KeyError("API_URL")

def hangs():
    time.sleep(600)

def opaque(thing: time.struct_time): ...
'''
SERVER = '''
import os, sys
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test")

@server.tool(name=os.environ.get("TOOL_NAME", "shout"))
def shout(text: str) -> str:
    """Shout a text."""
    if text == "die once" and not os.path.exists(__file__ + ".died"):
        open(__file__ + ".died", "w").close()
        os._exit(1)
    if not text:
        raise ToolError("there is nothing to shout")
    return text.upper()

server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
'''


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    path = tmp_path_factory.mktemp("tools") / "functions.py"
    path.write_text(FUNCTIONS)
    return lambda *names: [f"{path}:{name}" for name in names]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model_with_tools(tmp_path_factory.mktemp("model"))


def runner_for(tools, **settings):
    return closing(TaskRunner(TaskConfig(name="tools", tools=tools, workers=1, **settings)))


def reply(runner, name, problem=None, **arguments):
    turn = Turn("", None, (ToolCall(name, arguments),))
    result = event_loop.run(runner.observe(problem or Problem("?", 7), [turn]))
    return result if isinstance(result, Failure) else result.text


def settings_for(folder, model, tools, rows):
    data = {"data.train": tiny.write_jsonl(folder / "rows.jsonl", rows), "rollout.max_response_tokens": 1000}
    return data | {"model.path": model, "task.name": "tools", "task.tools": json.dumps(tools)}


def test_a_functions_schema_comes_from_its_signature(functions):
    divide, guess = Tasks(TaskConfig(name="tools", tools=functions("divide", "guess"))).of("").tool_schemas(Problem(""))
    properties = {"a": {"type": "number", "description": "The numerator."}, "b": {"type": "integer"}}
    parameters = {"type": "object", "properties": properties, "required": ["a"]}
    assert divide["function"] == {"name": "divide", "description": "Divide a by b.", "parameters": parameters}
    assert guess["function"]["parameters"]["properties"] == {"number": {}}


def test_the_models_mistakes_are_answered_and_the_tools_own_fail_the_episode(functions):
    with runner_for(functions("divide", "guess", "broken", "hangs", "repeat"), timeout_seconds=2.0) as runner:
        assert reply(runner, "divide", a="3", b=2) == '{"quotient": 1.5}'
        assert reply(runner, "repeat", text="a") == "aa" and "text: Field required" in reply(runner, "repeat")
        assert reply(runner, "divide", a=1, b=0) == "Error: float division by zero"
        wrong = reply(runner, "divide", b=0.5, c=1)
        assert all(part in wrong for part in ("a: Field required", "b: Input should be a valid integer", "c: Extra"))
        assert "row: Extra inputs" in reply(runner, "guess", number=1, row={"answer": 1})
        assert (
            reply(runner, "divid")
            == "Error: there is no tool named 'divid'. The tools are divide, guess, broken, hangs, repeat."
        )
        assert "no tool named 'guess'" in reply(runner, "guess", Problem("?", tools=[tool("divide")]), number=1)
        assert reply(runner, "broken").reason == "the tool broken failed: KeyError: 'API_URL'"
        assert "no result within task.timeout_seconds" in reply(runner, "hangs").reason


def test_an_episode_shows_each_result_as_a_message_and_is_judged_by_its_last_turn(tmp_path, model, functions):
    turns = [
        '<tool_call>{"name": "guess", }</tool_call>',
        call("guess", number=1) + call("guess", number=7),
        "It is 7.",
    ]
    settings = settings_for(tmp_path, model, functions("guess"), [{"prompt": "Guess.", "answer": 7}])
    with scripted_sampler(
        settings | {"task.reward_range": [0, 2], "task.max_turns": 3}, [*turns[:2], *turns[1:2], *turns[::2]]
    ) as sample:
        (unfinished,), (solved,) = sample(), sample()
    (segment,), decode = unfinished.segments, tiny.make_tokenizer().decode
    assert decode(segment.tokens[segment.action_mask]) == f"{turns[0]}</s>{turns[1]}</s>{turns[1]}</s>"
    assert decode(segment.tokens).startswith('[offer]{"name": "guess"')
    assert "[tool]Error: your tool call could not be read, as it is not valid JSON (" in decode(segment.tokens)
    assert "</s>[tool]Wrong</s>[tool]Right</s>[assistant]" in decode(segment.tokens)
    assert (unfinished.reward, solved.reward) == (0.25, 2)  # the 7 in a call is no answer


def test_python_and_search(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    passages = [{"title": "Lisbon", "text": "The capital of Portugal."}, {"title": "Oslo", "text": "In Norway."}]
    with runner_for(
        ["python", "search"], corpus=[str(tiny.write_jsonl(tmp_path / "c.jsonl", passages))], top_k=1
    ) as runner:
        assert reply(runner, "python", code="print(6 * 7)") == "42"
        assert reply(runner, "search", query="Portugal") == 'Doc 1(Title: "Lisbon") The capital of Portugal.'
        assert reply(runner, "search", query=" ") == "Error: the query is empty"


def test_search_through_a_retrieval_server():
    def answer(_route, body):
        return 200, {"result": [[{"document": {"contents": f'"T"\n{query}!'}}] for query in body["queries"]]}

    with http_server(answer) as url, runner_for(["search"], retriever_url=url) as runner:
        assert reply(runner, "search", query="Oslo") == 'Doc 1(Title: "T") Oslo!'
        assert "query: Field required" in reply(runner, "search")


def test_mcp_servers_by_command_by_file_and_by_url(tmp_path, monkeypatch):
    monkeypatch.setenv("ORIGIN", "file")
    (server := tmp_path / "server.py").write_text(SERVER)
    listed = {"one": {"command": sys.executable, "args": [str(server)], "env": {"TOOL_NAME": "from_${ORIGIN}"}}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": listed}), encoding="utf-8-sig")
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    tools = [f"mcp:{sys.executable} {server}", str(tmp_path / "mcp.json"), f"http://127.0.0.1:{port}/mcp"]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, server, str(port)], env={"TOOL_NAME": "by_url"}) as http:
        try:
            wait_for(listens, 60)
            with runner_for(tools, retries=1) as runner:
                assert runner.tool_names == ["shout", "from_file", "by_url"]
                assert [reply(runner, name, text="hi") for name in runner.tool_names] == ["HI"] * 3
                assert "nothing to shout" in reply(runner, "shout", text="")
                assert reply(runner, "shout", words=1).startswith("Error:")
                assert reply(runner, "shout", text="die once") == "DIE ONCE"
                http.kill()
                http.wait()
                assert reply(runner, "by_url", text="hi").is_transient
        finally:
            http.kill()


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (["divide", "divide"], "two tools named divide"),
        (["opaque"], r"task.tools \(.*:opaque\): its signature gives no JSON schema"),
        (["absent"], "has no function absent"),
        (["mcp:/no/such/server"], "does not list its tools: FileNotFoundError"),
        (["mcp:"], "it cannot be read"),
        (["/no/such/file.json"], "it cannot be read"),
    ],
)
def test_tools_that_cannot_work_are_refused_at_the_start(functions, tools, message):
    with pytest.raises(UserError, match=message):
        runner_for([functions(name)[0] if name.isalpha() else name for name in tools])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task.name": "tools"}, "needs task.tools"),
        ({"task.tools": "python"}, "set task.name=tools"),
        ({"task.name": "tools", "task.tools": "[tools.py]"}, "FILE.py:FUNCTION"),
    ],
)
def test_a_config_whose_tools_would_not_be_offered_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        config_from(settings)


def test_a_template_without_tools_and_a_row_with_an_unknown_tool_are_refused(tmp_path):
    rows = [{"prompt": "?", "answer": 1, "tools": [tool("browse")]}]
    config = config_from(settings_for(tmp_path, "unused", ["python"], rows))
    with pytest.raises(UserError, match="the tools task needs another model"):
        Prompts(config, tiny.make_tokenizer(), tiny.TOKENS, 10**5)
    with pytest.raises(UserError, match=r"offers the tool browse, but task\.tools has only python"):
        Prompts(config, tiny.make_tokenizer(TEMPLATE), tiny.TOKENS, 10**5)


def test_verls_tool_agent_rows_load_and_give_their_tool_what_the_model_must_not_see(tmp_path, public_data, caplog):
    tools = [f"{manual_example(tmp_path, 'gsm8k_tool.py')}:calc_gsm8k_reward"]
    data = {"data.train": public_data / "verl/gsm8k_test_tool_agent.parquet", "data.max_prompt_tokens": 4096}
    config, tokenizer = (
        config_from(settings_for(tmp_path, "unused", tools, []) | data),
        released_tokenizer(public_data, "qwen3"),
    )
    (file,) = Prompts(config, tokenizer, len(tokenizer), 10**5).train.values()
    problem = file[0].problem
    assert len(file) == 1319 and not caplog.records
    assert '"name": "calc_gsm8k_reward"' in problem.rendered_prompt and "ground_truth" not in problem.rendered_prompt
    with runner_for(tools) as runner:
        assert [reply(runner, "calc_gsm8k_reward", problem, answer=each) for each in (18, "19")] == ["Right.", "Wrong."]
        assert event_loop.run(runner.score(problem, [[Turn("So:\n#### 18")]]))[0].reward == 1


def test_check_calls_the_manuals_tools(tmp_path, model, sandbox, capsys):
    tools = ["python", f"{manual_example(tmp_path, 'my_tools.py')}:convert"]
    check(load_config(tiny.overrides(settings_for(tmp_path, model, tools, [{"prompt": "?", "answer": 3}])), "check"), 1)
    output = capsys.readouterr().out
    assert all(text in output for text in ("tools: python, convert", "[tool]1609.344", "earned 1", "no faults")), output


def test_a_resume_notices_an_edited_tool_but_not_a_server_that_has_moved(tmp_path):
    def config_with(url):
        return config_from({"task.name": "tools", "task.tools": json.dumps([f"{tmp_path}/t.py:f", url])})

    (tmp_path / "t.py").write_text("def f(): ...")
    settings = flatten(config_with("http://a/mcp"))
    manifest = {"config": settings, "sources": read_sources(settings)}
    assert [change.part for change in find_changes(manifest, config_with("http://b/mcp"))] == [None]
    (tmp_path / "t.py").write_text("def f(): return 1")
    assert [change.part for change in find_changes(manifest, config_with("http://a/mcp"))] == ["task"]
